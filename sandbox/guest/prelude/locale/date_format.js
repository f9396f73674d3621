// Dates as text, for `Intl.DateTimeFormat` and the `toLocale…` methods of a date.

import { between, fact, oneOf, readLocale, readOptions, unavailable, withoutUndefined } from "./options.js";
import { piecesFor } from "./patterns.js";
import { CYCLE, findZone, timeName, twoDigits } from "./zones.js";

const BuiltInDate = Date;
// Beyond this, an instant plus its offset may be more than a Date holds.
const FAR = 8e15;

function readers() {
  const [named, numbered] = [
    ["long", "short", "narrow"],
    ["numeric", "2-digit"],
  ];
  const [name, number, style] = [oneOf(...named), oneOf(...numbered), oneOf("full", "long", "medium", "short")];
  return {
    calendar: oneOf("gregory"),
    numberingSystem: oneOf("latn"),
    formatMatcher: oneOf("best fit", "basic"),
    hour12: Boolean,
    hourCycle: oneOf("h11", "h12", "h23", "h24"),
    timeZone: findZone,
    weekday: name,
    era: name,
    year: number,
    month: oneOf(...numbered, ...named),
    day: number,
    dayPeriod: unavailable("Use hour12: true, which gives AM and PM"),
    hour: number,
    minute: number,
    second: number,
    fractionalSecondDigits: between(1, 3),
    timeZoneName: oneOf("short", "long", "shortOffset", "longOffset"),
    dateStyle: style,
    timeStyle: style,
  };
}

// `needed` is the kind of field without which the `usual` ones are added. Each is "date", "time" or "both".
function addUsualFields(options, needed, usual) {
  const hasDate = options.weekday || options.year || options.month || options.day;
  const hasTime = options.hour || options.minute || options.second || options.fractionalSecondDigits;
  if (options.dateStyle || options.timeStyle) {
    if (hasDate || hasTime || options.era || options.timeZoneName) {
      throw new TypeError("dateStyle and timeStyle cannot be used with options such as year, hour or timeZoneName");
    }
    const other = { date: "timeStyle", time: "dateStyle" }[needed];
    if (options[other]) throw new TypeError(`This method takes no ${other}. Use toLocaleString()`);
  } else if (!{ date: hasDate, time: hasTime, both: hasDate || hasTime }[needed]) {
    if (usual !== "time") options.year = options.month = options.day = "numeric";
    if (usual === "date") return;
    options.hour = options.minute = options.second = "numeric";
    // Node heeds h11 and h24 only for an hour that was asked for.
    options.hourCycle &&= options.hourCycle < "h2" ? "h12" : "h23";
  }
}

// Gives the function that writes one piece. It takes the wall clock as a Date in UTC, the year, and the instant.
function writerOf([type, form], { locale, zone, hourCycle, fractionalSecondDigits }) {
  const names = fact(`calendar/${locale}`);
  const words = names[type]?.[form];
  const digits = form === "2-digit" ? twoDigits : String;
  switch (type) {
    case "era":
      return (_, year) => words[Number(year > 0)];
    case "year":
      return (_, year) => digits((year > 0 ? year : 1 - year) % (form === "2-digit" ? 100 : Infinity));
    case "month":
      return words ? (wall) => words[wall.getUTCMonth()] : (wall) => digits(wall.getUTCMonth() + 1);
    case "day":
      return (wall) => digits(wall.getUTCDate());
    case "weekday":
      return (wall) => words[wall.getUTCDay()];
    case "dayPeriod":
      return (wall) => names.dayPeriod[Number(wall.getUTCHours() >= 12)];
    case "hour": {
      const [count, first] = { h11: [12, 0], h12: [12, 12], h23: [24, 0], h24: [24, 24] }[hourCycle];
      return (wall) => digits(wall.getUTCHours() % count || first);
    }
    case "minute":
      return (wall) => digits(wall.getUTCMinutes());
    case "second":
      return (wall) => digits(wall.getUTCSeconds());
    case "fractionalSecond":
      return (wall) => `${1000 + wall.getUTCMilliseconds()}`.slice(1, 1 + fractionalSecondDigits);
    case "timeZoneName":
      return (_wall, _year, instant) => timeName(zone, instant, form, locale);
    default:
      return () => form;
  }
}

// Gives {text, parts, resolved}. The first two take milliseconds since 1970.
export function dateFormatter(locales, given, needed, usual) {
  const [tag, locale] = readLocale(locales);
  const options = readOptions(given, readers());
  addUsualFields(options, needed, usual);
  if (options.hour12 !== undefined) options.hourCycle = options.hour12 ? "h12" : "h23";
  const { dateStyle, timeStyle, fractionalSecondDigits, timeZone: zone = findZone("UTC") } = options;
  const hourCycle = options.hourCycle ?? fact(`calendar/${locale}`).hourCycle;
  const pieces = piecesFor(locale, options);
  const writers = pieces.map((piece) => writerOf(piece, { locale, zone, hourCycle, fractionalSecondDigits }));
  // Node keeps the narrow space before AM in the parts, and makes it a plain one in the text.
  const textWriters = pieces.map(([type, form], at) =>
    type === "literal" ? form.replaceAll("\u202f", " ") : writers[at],
  );

  function write(time, steps) {
    const instant = Math.floor(time / 1000);
    const cycles = time > FAR ? 1 : time < -FAR ? -1 : 0;
    const wall = new BuiltInDate(time + (zone.offsetAt(instant) - cycles * CYCLE) * 1000);
    const year = wall.getUTCFullYear() + 400 * cycles;
    const values = [];
    for (let at = 0; at < steps.length; at++) {
      const step = steps[at];
      values[at] = typeof step === "string" ? step : step(wall, year, instant);
    }
    return values;
  }

  function resolved() {
    const forms = dateStyle || timeStyle ? {} : Object.fromEntries(pieces);
    // Node takes the k of the Swedish "kl." for a field.
    if (forms.hour && hourCycle === "h11" && textWriters.includes(" kl. ")) forms.hour = "numeric";
    const { weekday, era, year, month, day, hour, minute, second, timeZoneName } = forms;
    const clock = (options.hour || timeStyle) && { hourCycle, hour12: hourCycle < "h2" };
    const system = { locale: tag, calendar: "gregory", numberingSystem: "latn", timeZone: zone.name };
    const fields = { weekday, era, year, month, day, hour, minute, second, fractionalSecondDigits, timeZoneName };
    return withoutUndefined({ ...system, ...clock, ...fields, dateStyle, timeStyle });
  }

  return {
    text: (time) => write(time, textWriters).join(""),
    parts: (time) => write(time, writers).map((value, at) => ({ type: pieces[at][0], value })),
    resolved,
  };
}
