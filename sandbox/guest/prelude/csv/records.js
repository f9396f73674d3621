// Single records of a CSV text, and the lines on which they stand. A dialect is `{delimiter, isPadded}`.

import { csvRecord } from "native";
import { excerpt } from "./arguments.js";

// c/csv.c has the same numbers.
const UNCLOSED_QUOTE = 1;
// Enough to tell a table from its title. The rest of the text is only checked against what these showed.
const [SAMPLE_RECORDS, SAMPLE_CHARACTERS] = [200, 1 << 16];

// Gives the next record that is not empty, if there is one. With a `fault`, its `end` is the broken cell's quote.
export function recordAt(text, position, { delimiter, isPadded }) {
  const [cells, start, end, fault] = csvRecord(text, position, delimiter.charCodeAt(0), isPadded);
  if (fault) cells.push("");
  return cells.length ? { cells, start, end, fault } : undefined;
}

export function sample(text, position, dialect) {
  const records = [];
  for (let at = position, record; (record = recordAt(text, at, dialect)); at = record.end) {
    records.push(record);
    const isLong = records.length > 10 && record.end - position > SAMPLE_CHARACTERS;
    if (record.fault || isLong || records.length === SAMPLE_RECORDS) break;
  }
  return records;
}

export function lineOf(text, position) {
  const before = text.slice(0, position).replaceAll("\r\n", "\n");
  return 1 + before.length - before.replaceAll("\n", "").replaceAll("\r", "").length;
}

export function startAfterLines(text, count) {
  const lineBreak = /\r\n?|\n/g;
  for (let passed = 0; passed < count; passed++) if (!lineBreak.test(text)) return text.length;
  return lineBreak.lastIndex;
}

// The error for the text at a position. It shows the rest of that line.
export function faultAt(text, position, fault, ...advice) {
  const [shown] = /^[^\r\n]*/.exec(text.slice(position, position + 100));
  const place = `CSV line ${lineOf(text, position)} (${excerpt(shown)})`;
  return new SyntaxError([`${place} ${fault}`, ...advice.filter(Boolean)].join(". "));
}

export function quoteFault(text, { end, fault }, { delimiter }, titleAdvice) {
  return faultAt(
    text,
    end,
    fault === UNCLOSED_QUOTE ? "opens a quote that never closes" : "has a quoted cell with text after its closing quote",
    titleAdvice,
    'Within quotes, a quote must be doubled (""), so mend the text or check that it was not cut',
    `If quotes mean nothing in this file, split each line at ${JSON.stringify(delimiter)} yourself`,
  );
}
