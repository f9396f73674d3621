// Numbers in American English.

import { checkOptions } from "./options.js";

const DIGITS = Array.from({ length: 21 }, (_, count) => count);
const SYMBOLS = { USD: "$", EUR: "€", GBP: "£" };
const KNOWN = {
  style: ["decimal", "percent", "currency"],
  currency: Object.keys(SYMBOLS),
  useGrouping: [true, false],
  minimumFractionDigits: DIGITS,
  maximumFractionDigits: DIGITS,
};

// The digits of the value times 10 ** shift. Its shortest decimal form is rounded, so 1.005 gives 1.01.
function scaled(value, shift) {
  const [, whole, fraction = "", exponent = 0] = /(\d+)(?:\.(\d+))?(?:e(.+))?/.exec(`${value}`);
  const power = shift + Number(exponent) - fraction.length;
  const [digits, unit] = [BigInt(whole + fraction), 10n ** BigInt(Math.abs(power))];
  return `${power < 0 ? (digits + unit / 2n) / unit : digits * unit}`;
}

export function formatNumber(number, options) {
  checkOptions("toLocaleString", options, KNOWN, "Use toFixed()");
  const value = number.valueOf();
  const { style = "decimal", currency, useGrouping = true } = options;
  if (style === "currency" && !currency) throw new TypeError("The style currency needs a `currency`");
  const [usualLeast, usualMost] = { decimal: [0, 3], percent: [0, 0], currency: [2, 2] }[style];
  const least = options.minimumFractionDigits ?? Math.min(usualLeast, options.maximumFractionDigits ?? usualLeast);
  const most = options.maximumFractionDigits ?? Math.max(usualMost, least);
  if (least > most) throw new RangeError("maximumFractionDigits is less than minimumFractionDigits");
  let text = Number.isNaN(value) ? "NaN" : "∞";
  if (typeof value === "bigint" || Number.isFinite(value)) {
    const digits = scaled(value, most + (style === "percent" ? 2 : 0)).padStart(most + 1, "0");
    const whole = digits.slice(0, digits.length - most);
    const fraction = digits.slice(whole.length).replace(/0+$/, "").padEnd(least, "0");
    text = (useGrouping ? whole.replace(/\B(?=(\d{3})+$)/g, ",") : whole) + (fraction && `.${fraction}`);
  }
  const sign = value < 0 || Object.is(value, -0) ? "-" : "";
  return `${sign}${style === "currency" ? SYMBOLS[currency] : ""}${text}${style === "percent" ? "%" : ""}`;
}
