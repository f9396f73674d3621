// Choosing the pattern for a date's options, such as "{month} {day}, {year}". packaging/locales/dates.mjs lists them.

import { fact, refusal } from "./options.js";

const HAS_GAP = "These parts of a date cannot be shown together. Add those that lie between them";

function choose(table, locale, options) {
  const { axes, patterns, choices } = fact(`${table}Patterns/${locale}`);
  let place = 0;
  for (const [name, values] of Object.entries(axes))
    place = place * values.length + values.indexOf(options[name] ?? null);
  const pattern = patterns[choices.charCodeAt(place) - 35];
  if (pattern) return pattern;
  throw new RangeError(HAS_GAP);
}

function patternFor(locale, options) {
  if (options.dateStyle || options.timeStyle) return choose("style", locale, options);
  const { era, year, month, day, hour, minute, second, fractionalSecondDigits, timeZoneName } = options;
  if (era && !year) throw refusal("era", era, "It is honoured together with year");
  if (fractionalSecondDigits && !minute) {
    throw refusal("fractionalSecondDigits", fractionalSecondDigits, "It is honoured together with minute and second");
  }
  // The count of digits changes no pattern.
  const clock = { ...options, fractionalSecondDigits: fractionalSecondDigits && 3 };
  if (!(hour || minute || second || fractionalSecondDigits || timeZoneName)) return choose("date", locale, options);
  if (!(era || year || month || day)) return choose("time", locale, clock);
  if (!hour && (minute || second)) throw new RangeError(HAS_GAP);
  return choose("joint", locale, options)
    .replace("{date}", choose("date", locale, options))
    .replace("{time}", choose("time", locale, { ...clock, weekday: null }));
}

// The pattern's pieces, each as [type of the part, its form]. The form of a literal is its text.
export function piecesFor(locale, options) {
  return Array.from(patternFor(locale, options).matchAll(/\{(\w+):?([^}]*)\}|[^{]+/g), ([text, type, form]) =>
    type ? [type, form || options[type]] : ["literal", text],
  );
}
