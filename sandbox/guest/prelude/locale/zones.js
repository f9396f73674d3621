// Time zones: the offset from UTC at an instant, and what that time is called. Instants and offsets are in seconds.

import { lookUp } from "native";
import { show } from "../showing.js";
import { fact } from "./options.js";

const { UTC } = Date;
const DAY = 86400;
const YEAR = 365.2425 * DAY;
// After 400 years the calendar repeats, weekdays included.
export const CYCLE = 146097 * DAY;

export const twoDigits = (number) => (number < 10 ? `0${number}` : `${number}`);

// How many of the sorted instants are at or before this one.
function countUpTo(instants, instant) {
  let low = 0;
  let high = instants.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (instants[middle] <= instant) low = middle + 1;
    else high = middle;
  }
  return low;
}

// [instant, new offset] for a change such as "the second Sunday of March". Week 5 is the last.
function changeIn(year, [month, week, weekday, second, offset]) {
  const earliest = (week === 5 ? UTC(year, month, -6) : UTC(year, month - 1, 7 * week - 6)) / 1000 / DAY;
  // Day 0 was a Thursday.
  const wait = (((weekday - 4 - earliest) % 7) + 7) % 7;
  return [(earliest + wait) * DAY + second, offset];
}

function loadOffsets(key) {
  const { offsets, gaps, choices, rule } = lookUp(`zoneOffsets/${key}`);
  let total = 0;
  const instants = gaps.map((gap) => (total += gap));
  const after = [offsets[0], ...Array.from(choices, (choice) => offsets[choice.charCodeAt(0) - 35])];
  // The rule holds from the last listed change. Its own changes are added as far as they are needed.
  const ruleStart = total;
  let nextYear = 1969 + Math.floor(total / YEAR);
  return (instant) => {
    if (rule && instant >= total) {
      if (instant > ruleStart + 2 * CYCLE) instant -= Math.floor((instant - ruleStart) / CYCLE - 1) * CYCLE;
      while (instant >= total) {
        const changes = rule.map((change) => changeIn(nextYear, change)).sort(([a], [b]) => a - b);
        for (const [at, offset] of changes.filter(([start]) => start > ruleStart)) {
          instants.push((total = at));
          after.push(offset);
        }
        nextYear++;
      }
    }
    return after[countUpTo(instants, instant)];
  };
}

function fixedZone(text) {
  const [, sign, hours, minutes = "00"] = /^([-+−])([01]\d|2[0-3])(?::?([0-5]\d))?$/.exec(text) ?? [];
  if (!sign) return undefined;
  const size = hours * 3600 + minutes * 60;
  const offset = sign === "+" || !size ? size : -size;
  const name = `${offset < 0 ? "-" : "+"}${hours}:${minutes}`;
  return { key: name, name, offsetAt: () => offset };
}

let loaded;

// Gives {key, name, offsetAt}: its key in the tables, and the name that Node gives it. A link has those of its zone.
export function findZone(given) {
  const text = `${given}`;
  const key = /^[ -~]+$/.test(text) && lookUp(`zone/${text.toLowerCase()}`);
  loaded ??= new Map();
  if (key && !loaded.has(key)) {
    loaded.set(key, { key, name: key === "Etc/Greenwich" ? "UTC" : key, offsetAt: loadOffsets(key) });
  }
  const zone = key ? loaded.get(key) : fixedZone(text);
  if (zone) return zone;
  throw new RangeError(
    `Unknown time zone "${show(given)}". Use an IANA name such as "America/New_York", or an offset such as "+05:30"`,
  );
}

// Such as GMT-5 and GMT+5:30, or if it is long GMT-05:00.
function offsetName(offset, isLong, locale) {
  const size = Math.abs(offset);
  const [hours, minutes, seconds] = [Math.floor(size / 3600), Math.floor(size / 60) % 60, size % 60];
  const sign = offset < 0 ? fact(`signs/${locale}`).minusSign : "+";
  const rest =
    (isLong || minutes || seconds ? `:${twoDigits(minutes)}` : "") + (seconds ? `:${twoDigits(seconds)}` : "");
  return `GMT${sign}${isLong ? twoDigits(hours) : hours}${rest}`;
}

// `form` is a value of the option `timeZoneName`.
export function timeName(zone, instant, form, locale) {
  const [offset, isLong] = [zone.offsetAt(instant), form.startsWith("long")];
  if (form.endsWith("Offset")) return offsetName(offset, isLong, locale);
  const [, numbers] = fact(`zonePeriods/${zone.key}`)?.findLast(([start]) => start === null || start <= instant) ?? [];
  return fact(`zoneNames/${numbers?.[offset]}`)?.[locale][Number(isLong)] || offsetName(offset, isLong, locale);
}
