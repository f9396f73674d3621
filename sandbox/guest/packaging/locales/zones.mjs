// What each zone is called, and what its times were called when. prelude/locale/zones.js reads them.

const DAY = 86400;
// Names change only within these years. Most of them end with 9999.
const SPANS = [
  [1900, 2040],
  [9999, 10002],
].map((years) => years.map((year) => Date.UTC(year, 0) / 1000));

// The seconds at which `describe` begins to give something else.
function* changesOf(describe, [first, last]) {
  yield first;
  for (let at = first, current = describe(at); at < last;) {
    let next = at + 6 * DAY;
    if (describe(next) !== current) {
      while (next - at > 1) {
        const middle = Math.floor((at + next) / 2);
        if (describe(middle) === current) at = middle;
        else next = middle;
      }
      current = describe(next);
      yield next;
    }
    at = next;
  }
}

// Each period is [its first second, {offset: number of the names}]. An offset that has no name is left out.
function periodsOf(timeZone, locales, numberOf) {
  const namer = (locale, timeZoneName) => {
    const { format } = new Intl.DateTimeFormat(locale, { timeZone, timeZoneName, year: "numeric" });
    return (second) => format(second * 1000).replace(/^\d+,? /, "");
  };
  const [offsetAt, longAt] = [namer("en", "longOffset"), namer("en", "long")];
  const namers = locales.flatMap((locale) => [namer(locale, "short"), namer(locale, "long")]);
  const periods = [[null, {}]];
  for (const second of SPANS.flatMap((span) => [...changesOf((at) => offsetAt(at) + longAt(at), span)])) {
    const [, sign, hours, minutes, seconds = 0] = /([+-])(\d+):(\d+)(?::(\d+))?/.exec(offsetAt(second));
    const offset = (sign === "-" ? -1 : 1) * (hours * 3600 + minutes * 60 + Number(seconds));
    const names = namers.map((name) => name(second)).map((name) => (/^GMT[+−-]/.test(name) ? "" : name));
    const number = names.some(Boolean) ? numberOf(names) : undefined;
    const [, latest] = periods.at(-1);
    if (offset in latest && latest[offset] !== number) periods.push([second, {}]);
    periods.at(-1)[1][offset] = number;
  }
  return periods;
}

export function zoneFacts(zones, locales) {
  const resolved = (timeZone) => {
    const formatter = new Intl.DateTimeFormat("en", { timeZone, timeZoneName: "short" });
    const zone = formatter.resolvedOptions().timeZone;
    // Node gives a few zones the name UTC, and yet calls their time GMT.
    return zone === "UTC" && formatter.format(0).endsWith("GMT") ? "Etc/Greenwich" : zone;
  };
  // "Factory" stands for a zone that nobody has set.
  const links = zones
    .filter((zone) => zone !== "Factory")
    .sort()
    .map((zone) => [zone, resolved(zone)]);
  const numbers = new Map();
  const numberOf = (names) => numbers.get(names.join("|")) ?? numbers.set(names.join("|"), numbers.size).size - 1;
  const periods = [...new Set(links.map(([, zone]) => zone)), "+00:00"].map((zone) => [
    `zonePeriods/${zone}`,
    periodsOf(zone, locales, numberOf),
  ]);
  const namesIn = (names) => {
    const all = names.split("|");
    return Object.fromEntries(locales.map((locale, at) => [locale, all.slice(2 * at, 2 * at + 2)]));
  };
  return [
    ["zoneLinks", Object.fromEntries(links.filter(([name, zone]) => name !== zone))],
    ...periods,
    ...Array.from(numbers, ([names, number]) => [`zoneNames/${number}`, namesIn(names)]),
  ];
}
