// Numbers as text, for `Intl.NumberFormat` and `toLocaleString`.

import { rounded, shifted, spelled, toDecimal } from "./decimals.js";
import { between, fact, oneOf, readLocale, readOptions, refusal, unavailable, withoutUndefined } from "./options.js";

function readGrouping(value, name) {
  if (value === true || !value) return value === true && "always";
  return value === "true" || value === "false" ? undefined : oneOf("auto", "always", "min2")(value, name);
}

function readCurrency(value, name) {
  if (/^[a-z]{3}$/i.test(value)) return `${value}`.toUpperCase();
  throw refusal(name, value, 'Use a code of three letters, such as "USD"');
}

function readers() {
  const halves = ["halfCeil", "halfFloor", "halfExpand", "halfTrunc", "halfEven"];
  return {
    numberingSystem: oneOf("latn"),
    style: oneOf("decimal", "percent", "currency"),
    currency: readCurrency,
    currencyDisplay: oneOf("symbol", "narrowSymbol", "code"),
    currencySign: oneOf("standard", "accounting"),
    unit: unavailable("Write the unit after the number yourself"),
    notation: oneOf("standard", "compact"),
    minimumIntegerDigits: between(1, 21),
    minimumFractionDigits: between(0, 100),
    maximumFractionDigits: between(0, 100),
    minimumSignificantDigits: between(1, 21),
    maximumSignificantDigits: between(1, 21),
    roundingIncrement: between(1, 1),
    roundingMode: oneOf("ceil", "floor", "expand", "trunc", ...halves),
    roundingPriority: oneOf("auto"),
    trailingZeroDisplay: oneOf("auto", "stripIfInteger"),
    compactDisplay: oneOf("short", "long"),
    useGrouping: readGrouping,
    signDisplay: oneOf("auto", "never", "always", "exceptZero", "negative"),
  };
}

// The options that say which digits are shown.
function resolveDigits(options, usualLeast, usualMost) {
  const range = (kind, least, most) => {
    if (least > most) throw new RangeError(`maximum${kind}Digits is less than minimum${kind}Digits`);
    return { [`minimum${kind}Digits`]: least, [`maximum${kind}Digits`]: most };
  };
  const {
    minimumFractionDigits: least,
    maximumFractionDigits: most,
    minimumSignificantDigits,
    maximumSignificantDigits,
  } = options;
  if (minimumSignificantDigits || maximumSignificantDigits) {
    return range("Significant", minimumSignificantDigits ?? 1, maximumSignificantDigits ?? 21);
  }
  if (options.notation === "compact" && (least ?? most) === undefined) {
    return { ...range("Fraction", 0, 0), ...range("Significant", 1, 2) };
  }
  return range("Fraction", least ?? Math.min(usualLeast, most ?? usualLeast), most ?? Math.max(usualMost, least ?? 0));
}

// What `resolvedOptions()` gives.
function resolve(tag, locale, options) {
  const {
    style = "decimal",
    currency,
    currencyDisplay = "symbol",
    notation = "standard",
    signDisplay = "auto",
  } = options;
  const currencySign = (signDisplay !== "never" && options.currencySign) || "standard";
  const [isMoney, isCompact] = [style === "currency", notation === "compact"];
  if (isMoney && !currency) throw new TypeError("The style currency needs a `currency`");
  if (isCompact && style === "percent")
    throw refusal("notation", notation, "It is honoured for decimals and currencies");
  if (isCompact && isMoney && currencySign === "accounting") {
    throw refusal("currencySign", currencySign, 'It is honoured with notation: "standard"');
  }
  const cents = isMoney && (fact(`currencies/${locale}`)[currency]?.[2] ?? 2);
  const digits = resolveDigits(options, ...(isMoney && !isCompact ? [cents, cents] : [0, style === "percent" ? 0 : 3]));
  const { trailingZeroDisplay = "auto" } = options;
  // Node reports this priority only while zeros are kept.
  const isMorePrecise =
    "minimumFractionDigits" in digits && "minimumSignificantDigits" in digits && trailingZeroDisplay === "auto";
  return withoutUndefined({
    locale: tag.replace(/-u-ca-gregory$|-ca-gregory/, ""),
    numberingSystem: "latn",
    style,
    ...(isMoney && { currency, currencyDisplay, currencySign }),
    minimumIntegerDigits: options.minimumIntegerDigits ?? 1,
    ...digits,
    useGrouping: options.useGrouping ?? (isCompact ? "min2" : "auto"),
    notation,
    compactDisplay: isCompact ? (options.compactDisplay ?? "short") : undefined,
    signDisplay,
    roundingIncrement: 1,
    roundingMode: options.roundingMode ?? "halfExpand",
    roundingPriority: isMorePrecise ? "morePrecision" : "auto",
    trailingZeroDisplay,
  });
}

// Gives a number, or text that is exact where a number may not be.
function numericValue(value) {
  if (typeof value === "number") return value;
  const primitive = typeof value === "object" && typeof value?.valueOf?.() === "bigint" ? value.valueOf() : value;
  if (typeof primitive === "bigint") return `${primitive}`;
  const number = Number(primitive);
  const isDecimal = typeof primitive === "string" && number && Number.isFinite(number) && !/[box]/i.test(primitive);
  return isDecimal ? primitive.trim().toLowerCase() : number;
}

function round(
  decimal,
  isNegative,
  { maximumFractionDigits = -Infinity, maximumSignificantDigits = -Infinity, roundingMode },
) {
  const places = Math.max(maximumFractionDigits, maximumSignificantDigits - decimal.point);
  return rounded(decimal, places, roundingMode, isNegative);
}

// Gives [the rounded decimal, how many times it was divided by a thousand].
function scale(decimal, isNegative, settings) {
  if (settings.notation !== "compact") return [round(decimal, isNegative, settings), 0];
  const thousandsIn = (point) => Math.min(Math.max(Math.floor((point - 1) / 3), 0), 4);
  const shown = (thousands) => round(shifted(decimal, -3 * thousands), isNegative, settings);
  // 999,999 rounds to 1000K, which is 1M.
  const first = thousandsIn(decimal.point);
  const thousands = Math.max(first, thousandsIn(shown(first).point + 3 * first));
  return [shown(thousands), thousands];
}

function putDigits(put, decimal, thousands, settings, signs) {
  const { minimumFractionDigits, minimumSignificantDigits, useGrouping } = settings;
  const isStripped = settings.trailingZeroDisplay === "stripIfInteger" && decimal.digits.length <= decimal.point;
  const leastFraction = isStripped ? 0 : (minimumFractionDigits ?? minimumSignificantDigits - decimal.point);
  const [whole, fraction] = spelled(decimal, settings.minimumIntegerDigits, leastFraction);
  const isSparing = useGrouping === "min2" || (useGrouping === "auto" && settings.notation === "compact");
  let at = useGrouping && whole.length > (isSparing ? 4 : 3) ? whole.length % 3 || 3 : whole.length;
  put("integer", whole.slice(0, at));
  for (; at < whole.length; at += 3) {
    put("group", signs.group);
    put("integer", whole.slice(at, at + 3));
  }
  if (fraction) {
    put("decimal", signs.decimal);
    put("fraction", fraction);
  }
  if (!thousands) return;
  const [one, other] = signs[settings.currency ? "short" : settings.compactDisplay][thousands - 1];
  for (const { type, value } of Number(whole) === 1 && !fraction ? one : other) put(type, value);
}

// Gives "-", "+" or nothing.
function signOf(isNegative, isZero, display) {
  if (display === "never" || (isZero && (display === "exceptZero" || display === "negative"))) return "";
  if (isNegative) return "-";
  return display === "always" || display === "exceptZero" ? "+" : "";
}

// Gives {text, parts, resolved}.
export function numberFormatter(locales, given) {
  const [tag, locale] = readLocale(locales);
  const settings = resolve(tag, locale, readOptions(given, readers()));
  const { style, currency, currencyDisplay } = settings;
  const signs = fact(`signs/${locale}`);
  const symbols = currency && currencyDisplay !== "code" && fact(`currencies/${locale}`)[currency];
  const symbol = symbols ? symbols[Number(currencyDisplay === "narrowSymbol")] : currency;
  const isSpaced = currency && !/\p{S}$/u.test(symbol);

  // Calls `put` with the type and the text of each part.
  function write(input, put) {
    const value = numericValue(input);
    const isFinite = typeof value === "string" || Number.isFinite(value);
    const isNegative = value < 0 || Object.is(value, -0);
    const exact = isFinite && shifted(toDecimal(`${value}`), style === "percent" ? 2 : 0);
    const [decimal, thousands] = isFinite ? scale(exact, isNegative, settings) : [];
    const sign = signOf(isNegative, isFinite ? !decimal.digits : Number.isNaN(value), settings.signDisplay);
    const hasBrackets = sign === "-" && settings.currencySign === "accounting" && signs.hasBrackets;
    if (hasBrackets) put("literal", "(");
    else if (sign) put(sign === "-" ? "minusSign" : "plusSign", sign === "-" ? signs.minusSign : sign);
    if (currency && signs.isCurrencyFirst) {
      put("currency", symbol);
      if (isSpaced && isFinite) put("literal", "\xa0");
    }
    if (isFinite) putDigits(put, decimal, thousands, settings, signs);
    else if (Number.isNaN(value)) put("nan", "NaN");
    else put("infinity", "∞");
    if (style === "percent") for (const part of signs.percent) put(part.type, part.value);
    if (currency && !signs.isCurrencyFirst) {
      put("literal", "\xa0");
      put("currency", symbol);
    }
    if (hasBrackets) put("literal", ")");
  }

  return {
    text(value) {
      let text = "";
      write(value, (_, piece) => (text += piece));
      return text;
    },
    parts(value) {
      const parts = [];
      write(value, (type, piece) => parts.push({ type, value: piece }));
      return parts;
    },
    resolved: () => ({ ...settings }),
  };
}
