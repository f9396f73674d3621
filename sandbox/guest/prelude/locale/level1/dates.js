// Dates in American English and UTC.

import { checkOptions } from "./options.js";

const MONTHS = "January February March April May June July August September October November December".split(" ");
const DAYS = "Sunday Monday Tuesday Wednesday Thursday Friday Saturday".split(" ");
const [NAMED, NUMBERED] = [["long", "short"], ["numeric", "2-digit"]];
const ZONE = { timeZone: ["UTC", "utc", "Etc/UTC", "GMT"] };
const DATE_PARTS = { ...ZONE, weekday: NAMED, year: ["numeric"], month: [...NAMED, ...NUMBERED], day: NUMBERED };
const ADVICE = "The time zone is UTC. Use toISOString(), or getUTCHours() and its like";

const numbered = (value, form) => (form === "2-digit" ? `${value}`.padStart(2, "0") : `${value}`);
const named = (name, form) => (form === "short" ? name.slice(0, 3) : name);

function dateText(date, { weekday, year, month, day }) {
  if (!(weekday || year || month || day)) year = month = day = "numeric";
  if (month ? weekday && !day : day ? weekday || year : weekday && year) {
    throw new RangeError(`These parts of a date cannot be shown together here. ${ADVICE}`);
  }
  const [dayText, yearText] = [day && numbered(date.getUTCDate(), day), year && `${date.getUTCFullYear()}`];
  const text = NAMED.includes(month)
    ? [named(MONTHS[date.getUTCMonth()], month), dayText && dayText + (year ? "," : ""), yearText]
    : [[month && numbered(date.getUTCMonth() + 1, month), dayText, yearText].filter(Boolean).join("/")];
  const rest = text.filter(Boolean).join(" ");
  return [weekday && named(DAYS[date.getUTCDay()], weekday), rest].filter(Boolean).join(", ");
}

function timeText(date) {
  const hours = date.getUTCHours();
  const rest = [date.getUTCMinutes(), date.getUTCSeconds()].map((part) => numbered(part, "2-digit"));
  return `${hours % 12 || 12}:${rest.join(":")} ${hours < 12 ? "AM" : "PM"}`;
}

export function formatDate(method, date, options) {
  checkOptions(method, options, method === "toLocaleTimeString" ? ZONE : DATE_PARTS, ADVICE);
  if (Number.isNaN(date.getTime())) return "Invalid Date";
  if (method === "toLocaleTimeString") return timeText(date);
  const hasTime = method === "toLocaleString" && !(options.weekday || options.year || options.month || options.day);
  return hasTime ? `${dateText(date, options)}, ${timeText(date)}` : dateText(date, options);
}
