// Finding a text's delimiter, and the header beneath a title. Where two readings are likely, neither is chosen.

import { faultAt, lineOf, sample } from "./records.js";

export const DELIMITERS = [",", ";", "\t", "|"];

export const option = (delimiter) => `{delimiter: ${JSON.stringify(delimiter)}}`;
const isSplit = ({ cells }) => cells.length > 1;
const countOf = (items, test) => items.filter(test).length;
const filledCells = ({ cells }) => countOf(cells, (cell) => cell.trim());

// How the first records look with one delimiter. `table` has those that it splits into the most common number of cells.
function reading(text, start, delimiter) {
  const records = sample(text, start, { delimiter });
  const byWidth = Map.groupBy(records.filter(isSplit), ({ cells }) => cells.length);
  const table = [...byWidth.values()].reduce((most, group) => (group.length >= most.length ? group : most), []);
  return { delimiter, records, table };
}

function readings(text, start, delimiters = DELIMITERS) {
  return delimiters.map((delimiter) => reading(text, start, delimiter)).filter(({ table }) => table.length);
}

// The wrong delimiter leaves in its cells the quotes that the right one takes off.
function quotesLeft({ records }) {
  if (records.at(-1).fault) return Infinity;
  return records.flatMap(({ cells }) => cells).join("").split('"').length;
}

function narrow(candidates, test) {
  const passing = candidates.filter(test);
  return passing.length ? passing : candidates;
}

function likeliest(candidates, hasHeader) {
  if (candidates.length < 2) return candidates;
  let left = narrow(candidates, ({ records }) => countOf(records, isSplit) > records.length / 2);
  left = narrow(left, ({ table, records }) => table.length > records.length / 2);
  const fewestQuotes = Math.min(...left.map(quotesLeft));
  left = narrow(left, (candidate) => quotesLeft(candidate) === fewestQuotes);
  // Under a header, the right delimiter may be the one that shows a ragged row.
  return hasHeader ? left : narrow(left, ({ table, records }) => table.length === records.length);
}

// Tells how to pass over a title, if a later line looks more like the header than the first does.
export function titleAdvice(text, start, delimiter) {
  const candidates = readings(text, start, delimiter && [delimiter]);
  const [best] = candidates.sort((a, b) => b.table.length - a.table.length);
  if (!best) return undefined;
  const { records, table } = best;
  const most = Math.max(2, ...table.map(filledCells));
  const lacksFirstName = (record) => most > 2 && !record.cells[0].trim() && filledCells(record) === most - 1;
  const header = records.find((record) => filledCells(record) === most || lacksFirstName(record));
  if (!header || header === records[0]) return undefined;
  // Rows may also stop short of their header.
  const isShortRow = filledCells(records[0]) > most && header.cells.some((cell) => /^\d/.test(cell));
  return isShortRow ? undefined : skipAdvice(text, header);
}

export function skipAdvice(text, header) {
  const line = lineOf(text, header.start);
  return `If the header is line ${line}, pass {skip: ${line - 1}}`;
}

// Tells how to read each line as one cell.
export function oneColumnAdvice(text) {
  const absent = [...DELIMITERS, "\0"].find((delimiter) => !text.includes(delimiter));
  return absent && `If there is only one column, pass ${option(absent)}`;
}

function chooseDelimiter(text, start, hasHeader) {
  const all = readings(text, start);
  const candidates = likeliest(hasHeader ? all.filter(({ records }) => isSplit(records[0])) : all, hasHeader);
  if (candidates.length > 1) {
    const advice = `Pass ${candidates.map(({ delimiter }) => option(delimiter)).join(" or ")}`;
    const first = candidates[0].records[0].start;
    throw faultAt(text, first, "could be split at more than one delimiter", advice, titleAdvice(text, start));
  }
  const [chosen] = candidates;
  if (chosen && (hasHeader || chosen.delimiter === "," || isSplit(chosen.records[0]))) return chosen.delimiter;
  if (chosen && countOf(chosen.records, isSplit) >= chosen.records.length / 2) return chosen.delimiter;
  // The first line is one cell. One later line with a semicolon is prose, but more may be a table.
  const rival = chosen ?? all.find(({ records, table }) => table.length > 1 || records.length < 3);
  if (!rival) return ",";
  const fault = `has one cell, but line ${lineOf(text, rival.table[0].start)} has ${rival.table[0].cells.length}`;
  const advice = hasHeader ? titleAdvice(text, start) : `To split it, pass ${option(rival.delimiter)}`;
  throw faultAt(text, rival.records[0].start, fault, advice, oneColumnAdvice(text));
}

// As in `id, name`: in the first records, a space leads each later cell that has no quotes.
function isPadded(text, start, delimiter) {
  const records = sample(text, start, { delimiter });
  const unquoted = text.slice(start, records.at(-1)?.end ?? start).replace(/"[^"]*"/g, '"');
  const afterDelimiters = unquoted.split(delimiter).slice(1);
  return afterDelimiters.some((rest) => rest[0] === " ") && !afterDelimiters.some((rest) => /^[^ "\r\n]/.test(rest));
}

export function findDialect(text, start, hasHeader) {
  const delimiter = chooseDelimiter(text, start, hasHeader);
  return { delimiter, isPadded: isPadded(text, start, delimiter) };
}

// Throws if a delimiter that was given leaves the header whole, and another one makes a table.
export function checkDelimiter(text, header, delimiter) {
  if (isSplit(header)) return;
  const other = readings(text, header.start).find(({ records, table }) => table.length === records.length);
  if (!other) return;
  const advice = `Pass ${option(other.delimiter)}, or {header: false} to keep each line whole`;
  throw faultAt(text, header.start, `has no ${JSON.stringify(delimiter)}`, advice);
}
