// A locale's names of months and days, and its pattern for each choice of options, for prelude/locale/patterns.js.

const WIDTHS = ["long", "short", "narrow"];
const NAMED = [null, ...WIDTHS];
const NUMBERED = [null, "numeric", "2-digit"];
const STYLES = [null, "full", "long", "medium", "short"];
const CYCLES = [null, "h11", "h12", "h23", "h24"];
const MONTHS = [...NUMBERED, ...WIDTHS];
// Here each width of a name differs from the others, and each number but the year has one digit.
const PROBE = Date.UTC(2026, 8, 2, 4, 5, 6);

const formatter = (locale, options) => {
  const given = Object.entries(options).filter(([, value]) => value !== null);
  return new Intl.DateTimeFormat(locale, { timeZone: "UTC", ...Object.fromEntries(given) });
};

function namesOf(locale) {
  const part = (type, options, time) =>
    formatter(locale, options)
      .formatToParts(time)
      .find((found) => found.type === type).value;
  const inEachWidth = (type, times, others) =>
    Object.fromEntries(
      WIDTHS.map((width) => [width, times.map((time) => part(type, { ...others, [type]: width }, time))]),
    );
  const months = Array.from({ length: 12 }, (_, month) => Date.UTC(2026, month));
  const week = Array.from({ length: 7 }, (_, day) => Date.UTC(2026, 2, 1 + day));
  return {
    month: inEachWidth("month", months, { day: "numeric" }),
    weekday: inEachWidth("weekday", week, { day: "numeric", month: "long" }),
    era: inEachWidth("era", [Date.UTC(-1), PROBE]),
    dayPeriod: [0, 12].map((hour) => part("dayPeriod", { hour: "numeric", hour12: true }, hour * 3600000)),
  };
}

// Such as "{month} {day}, {hour:2-digit}". A field names its form only where that is not the one asked for.
function patternOf(locale, names, options) {
  const formOf = (type, value) => {
    if (type === "timeZoneName") return options.timeZoneName ?? (value === "UTC" ? "short" : "long");
    if (type === "fractionalSecond" || type === "dayPeriod") return undefined;
    if (/^\d+$/.test(value)) return value.length === 2 ? "2-digit" : "numeric";
    const width = [options[type], ...WIDTHS].find((candidate) => names[type][candidate]?.includes(value));
    if (!width) throw new Error(`${locale} has another name, ${value}, for ${JSON.stringify(options)}`);
    return width;
  };
  const pieces = formatter(locale, options)
    .formatToParts(PROBE)
    .map(({ type, value }) => {
      if (type === "literal") return value;
      const form = formOf(type, value);
      return form === options[type] ? `{${type}}` : `{${type}:${form}}`;
    });
  // Where the locale has no pattern, Node tacks a field on, as in "2026 (day: 2)".
  return pieces.some((piece) => /[(├]/.test(piece)) ? null : pieces.join("");
}

// `choices` has a character for each combination of the axes' values, which is the place of its pattern after "#".
function grid(axes, patternFor) {
  const combinations = Object.entries(axes).reduce(
    (earlier, [name, values]) => earlier.flatMap((options) => values.map((value) => ({ ...options, [name]: value }))),
    [{}],
  );
  const all = combinations.map(patternFor);
  const patterns = [...new Set(all)];
  return {
    axes,
    patterns,
    choices: all.map((pattern) => String.fromCharCode(35 + patterns.indexOf(pattern))).join(""),
  };
}

export function dateFacts(locale) {
  const names = namesOf(locale);
  const pattern = (options) => patternOf(locale, names, options);
  const joint = (options) => {
    const [date, time] = [
      options.month ? { ...options, year: "numeric", day: "numeric" } : { ...options, day: "numeric" },
      { hour: "numeric", minute: "numeric" },
    ];
    return (
      pattern({ ...date, ...time })
        ?.replace(pattern(date), "{date}")
        .replace(pattern(time), "{time}") ?? null
    );
  };
  const time = {
    weekday: NAMED,
    timeZoneName: [null, "short", "long", "shortOffset", "longOffset"],
    hourCycle: CYCLES,
    hour: NUMBERED,
    minute: NUMBERED,
    second: NUMBERED,
    fractionalSecondDigits: [null, 3],
  };
  const { hourCycle } = formatter(locale, { hour: "numeric" }).resolvedOptions();
  // Without a field of its own, a zone would be given the usual date, where it should stand beside another.
  const isBare = ({ hourCycle: _cycle, timeZoneName: _zone, ...fields }) => !Object.values(fields).some(Boolean);
  return Object.entries({
    calendar: { ...names, hourCycle },
    datePatterns: grid({ weekday: NAMED, era: NAMED, year: NUMBERED, month: MONTHS, day: NUMBERED }, pattern),
    timePatterns: grid(time, (options) => (isBare(options) ? "{timeZoneName}" : pattern(options))),
    jointPatterns: grid({ weekday: NAMED, month: MONTHS }, joint),
    stylePatterns: grid({ dateStyle: STYLES, timeStyle: STYLES, hourCycle: CYCLES }, pattern),
  }).map(([name, value]) => [`${name}/${locale}`, value]);
}
