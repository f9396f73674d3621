// `CSV.parse`. A file that could be misread throws, with its line and the option that settles it.

import { csvRows } from "native";
import { checkOptions, checkText, excerpt } from "./arguments.js";
import { checkDelimiter, findDialect, oneColumnAdvice, titleAdvice } from "./dialect.js";
import { MISREAD_MARK, checkDecoding, checkFormat } from "./foreign.js";
import { checkNoTitle, noteTotal } from "./layout.js";
import { faultAt, lineOf, quoteFault, recordAt, startAfterLines } from "./records.js";

const AS_ARRAYS = "To get every row as an array, pass {header: false}";
// Excel reads the delimiter from such a first line.
const DELIMITER_LINE = /^("?)sep=([^"\r\n])\1\2*(?:\r\n?|\n|$)/i;

// Gives the rows, and the record at which reading stopped short, if it did.
function readRows(text, start, dialect, ...header) {
  const [rows, stop] = csvRows(text, start, dialect.delimiter.charCodeAt(0), dialect.isPadded, ...header);
  return [rows, recordAt(text, stop, dialect)];
}

function readArrays(text, start, dialect) {
  const [rows, stopped] = readRows(text, start, dialect);
  if (stopped) throw quoteFault(text, stopped, dialect);
  return rows;
}

// Says why a record does not fit the header.
function misfit(text, record, header, names) {
  const { cells } = record;
  const headerLine = `the header on line ${lineOf(text, header.start)}`;
  if (cells.length !== names.length) {
    return `has ${cells.length} ${cells.length === 1 ? "cell" : "cells"}, but ${headerLine} has ${names.length}`;
  }
  const unnamed = cells.findIndex((cell, column) => names[column] === undefined && /[^ \t]/.test(cell));
  return unnamed < 0 ? `repeats ${headerLine}` : `has a value in column ${unnamed + 1}, which ${headerLine} does not name`;
}

function footerAdvice(text, record, dialect) {
  let [left, next] = [5, record];
  while (next && left--) next = recordAt(text, next.end, dialect);
  return !next && `If a footer begins there, parse text.slice(0, ${record.start})`;
}

function readObjects(text, start, dialect, options) {
  const header = recordAt(text, start, dialect);
  if (!header) return [];
  const title = () => titleAdvice(text, start, options.delimiter);
  if (header.fault) throw quoteFault(text, header, dialect, `If it is a title, pass {skip: ${lineOf(text, header.end)}}`);
  if (options.delimiter) checkDelimiter(text, header, options.delimiter);

  // A column with no name is left out, and must be empty.
  const names = header.cells.map((cell) => cell.trim() || undefined);
  const seen = new Set();
  const repeated = names.find((name) => name && seen.size === seen.add(name).size);
  if (repeated) throw faultAt(text, header.start, `names the column ${excerpt(repeated)} twice`, title(), AS_ARRAYS);
  const first = recordAt(text, header.end, dialect);

  // Rows may end with more delimiters than the header only if all do. In one row, that is a cell that was split.
  const hasMore = first?.cells.length > names.length;
  const widths = hasMore ? [first.cells.length, first.cells.length] : [1, names.length];
  // In a single column, a value may well equal the name.
  const read = () => readRows(text, header.end, dialect, names, ...widths, header.start, seen.size > 1 ? header.end : 0);
  let [rows, stopped] = read();
  // pandas and R give the column of row labels no name.
  if (stopped && !names[0] && stopped.cells[0].trim()) {
    names[0] = "";
    [rows, stopped] = read();
  }
  if (stopped?.fault) throw quoteFault(text, stopped, dialect);
  if (stopped) {
    const culprit = hasMore && stopped.cells.length === names.length ? first : stopped;
    const advice = title() ?? (culprit.start > first.start && footerAdvice(text, culprit, dialect));
    const fault = misfit(text, culprit, header, names);
    throw faultAt(text, culprit.start, fault, advice, names.length === 1 && oneColumnAdvice(text), AS_ARRAYS);
  }
  if (options.skip === undefined) checkNoTitle(text, header, dialect);
  noteTotal(rows);
  return rows;
}

export function parse(given, options = {}) {
  checkText(given);
  checkOptions("parse", options, ["delimiter", "header", "skip"]);
  const { header = true, skip = 0 } = options;
  // DOS ends a file with Ctrl-Z.
  const text = given.endsWith("\x1A") ? given.slice(0, -1) : given;
  const afterMark = text.startsWith(MISREAD_MARK) ? MISREAD_MARK.length : /^\uFEFF*/.exec(text)[0].length;
  const [delimiterLine = "", , named] = DELIMITER_LINE.exec(text.slice(afterMark, afterMark + 1000)) ?? [];
  const start = Math.max(afterMark + delimiterLine.length, startAfterLines(text, skip));
  checkDecoding(text, start);
  const delimiter = options.delimiter ?? named;
  if (!delimiter) checkFormat(text, start);
  const dialect = delimiter ? { delimiter, isPadded: false } : findDialect(text, start, header);
  return header ? readObjects(text, start, dialect, { ...options, delimiter }) : readArrays(text, start, dialect);
}
