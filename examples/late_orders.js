// Pages through every order, and refunds a tenth of each that is over a week late.
const late = [];
for (let page = 0; ; page++) {
  const orders = await tools.orders({ page });
  if (!orders.length) break;
  late.push(...orders.filter((order) => order.days_late > 7));
}

const refunds = await Promise.all(late.map(({ id, cents }) => tools.refund({ id, cents: Math.round(cents / 10) })));
return { orders: late.map(({ id }) => id), cents: refunds.reduce((sum, cents) => sum + cents, 0) };
