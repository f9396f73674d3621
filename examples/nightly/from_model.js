// Refund the orders that are late
const outcomes = {};
for (const { order, amount } of await tools.late_orders({ days: inputs.days })) {
  outcomes[order] = await tools.refund({ order, amount }).catch((error) => error.message);
}
return outcomes;
