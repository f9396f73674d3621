// A locale's signs, compact suffixes and currencies. prelude/locale/number_format.js reads them.

const LETTERS = [..."ABCDEFGHIJKLMNOPQRSTUVWXYZ"];
const CODES = LETTERS.flatMap((first) => LETTERS.flatMap((second) => LETTERS.map((third) => first + second + third)));

export function numberFacts(locale) {
  const partsOf = (value, options) => new Intl.NumberFormat(locale, options).formatToParts(value);
  const part = (type, value, options) => partsOf(value, options).find((found) => found.type === type).value;
  const suffix = (value, options) => partsOf(value, options).slice(1);
  // For thousands up to trillions: what follows exactly one of them, and what follows any other number.
  const suffixes = (compactDisplay) =>
    [1e3, 1e6, 1e9, 1e12].map((unit) =>
      [1, 2].map((count) => suffix(count * unit, { notation: "compact", compactDisplay })),
    );
  const signs = {
    ...Object.fromEntries(["minusSign", "group", "decimal"].map((type) => [type, part(type, -1234.5)])),
    percent: suffix(1, { style: "percent" }),
    isCurrencyFirst: partsOf(1, { style: "currency", currency: "USD" })[0].type === "currency",
    hasBrackets: partsOf(-1, { style: "currency", currency: "USD", currencySign: "accounting" })[0].value === "(",
    short: suffixes("short"),
    long: suffixes("long"),
  };
  // [symbol, narrow symbol, fraction digits], unless they are the code, the code and 2.
  const currencies = CODES.flatMap((currency) => {
    const options = { style: "currency", currency };
    const symbols = ["symbol", "narrowSymbol"].map((currencyDisplay) =>
      part("currency", 1, { ...options, currencyDisplay }),
    );
    const digits = new Intl.NumberFormat(locale, options).resolvedOptions().maximumFractionDigits;
    return digits === 2 && symbols.every((symbol) => symbol === currency) ? [] : [[currency, [...symbols, digits]]];
  });
  return [
    [`signs/${locale}`, signs],
    [`currencies/${locale}`, Object.fromEntries(currencies)],
  ];
}
