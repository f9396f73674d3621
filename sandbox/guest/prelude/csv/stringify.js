// `CSV.stringify`, after RFC 4180.

import { className, encode } from "native";
import { isPrimitive } from "../output.js";
import { checkOptions, kindOf } from "./arguments.js";
import { DELIMITERS } from "./dialect.js";

const { isArray } = Array;
const { hasOwn, keys } = Object;

const SIGNS = "-+=@－＋＝＠";
// A spreadsheet reads a signed number as a number, and a sign alone as text.
const FORMULA = /^(?![-+](?:\d[\d.,]*|\.\d+)?(?:(?<=\d)e[-+]?\d+)?%?$)(?:[\t\r]|\s*[-+=@－＋＝＠])/i;

// A value is written as it would leave the script, so a date is ISO text and an object is JSON.
function textOf(value, row) {
  if (isPrimitive(value)) return String(value ?? "");
  const json = encode(value, `a cell of row ${row}`) ?? "null";
  return json.startsWith('"') || json === "null" ? (JSON.parse(json) ?? "") : json;
}

// Gives what matches a cell that needs quotes.
function quoteTest(delimiters) {
  const escaped = delimiters.map((delimiter) => `\\u${delimiter.charCodeAt(0).toString(16).padStart(4, "0")}`);
  return new RegExp(`["\\r\\n${escaped.join("")}]`);
}

function checkRows(rows) {
  if (!isArray(rows)) throw new TypeError(`CSV.stringify() takes an array of rows, not ${kindOf(rows)}`);
  const kind = isArray(rows[0]) ? "Array" : "Object";
  const odd = rows.findIndex((row) => isPrimitive(row) || (isArray(row) ? "Array" : className(row)) !== kind);
  if (odd < 0) return;
  const fault = `row ${odd} is ${kindOf(rows[odd])}`;
  throw new TypeError(`CSV.stringify() takes rows that are all objects or all arrays, but ${fault}`);
}

export function stringify(rows, options = {}) {
  checkRows(rows);
  checkOptions("stringify", options, ["delimiter", "escapeFormulas"]);
  const { delimiter = ",", escapeFormulas = true } = options;
  const [usual, strict] = [quoteTest([delimiter]), quoteTest([delimiter, ...DELIMITERS])];
  const lines = [];

  function write(values, row) {
    // A reader finds the delimiter in the first line, and in a single column could take any for one.
    const needsQuotes = lines.length && values.length > 1 ? usual : strict;
    let isEmpty = values.length > 0;
    const cells = Array.from(values, (value) => {
      let text = typeof value === "string" ? value : textOf(value, row);
      const mayBeFormula = typeof value !== "number" && (text.trim() !== text || SIGNS.includes(text[0]));
      if (escapeFormulas && mayBeFormula && FORMULA.test(text)) text = `'${text}`;
      if (text) isEmpty = false;
      // Readers take off spaces that stand outside quotes.
      return text.trim() !== text || needsQuotes.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
    });
    // A reader would pass over the row otherwise.
    if (isEmpty) cells[0] = '""';
    lines.push(`${cells.join(delimiter)}\r\n`);
  }

  if (isArray(rows[0])) {
    rows.forEach(write);
  } else {
    const names = new Set();
    for (const row of rows) for (const name of keys(row)) names.add(name);
    const header = [...names];
    if (!header.length) return "";
    write(header);
    rows.forEach((row, index) => write(header.map((name) => (hasOwn(row, name) ? row[name] : "")), index));
  }
  return lines.join("");
}
