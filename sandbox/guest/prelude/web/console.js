// `console`, with every method of the WHATWG standard.

import { isPrimitive, print } from "../output.js";
import { show } from "../showing.js";

const toNumber = (parse) => (value) => (typeof value === "bigint" ? `${value}` : `${parse(show(value))}`);
const FORMATS = { s: show, o: show, O: show, d: toNumber(Number), i: toNumber(parseInt), f: toNumber(parseFloat) };

const counts = new Map();
const timers = new Map();
let indent = "";

function format(values) {
  if (values.length > 1 && typeof values[0] === "string" && values[0].includes("%")) {
    let used = 1;
    const first = values[0].replace(/%([sdifoOc%])/g, (specifier, letter) => {
      if (letter === "%" || used === values.length) return letter === "%" ? "%" : specifier;
      const value = values[used++];
      return letter === "c" ? "" : FORMATS[letter](value);
    });
    return [first, ...values.slice(used).map(show)].join(" ");
  }
  return values.map(show).join(" ");
}

function log(...values) {
  const line = format(values);
  print("console", indent ? line.replace(/^/gm, indent) : line);
}

// As Markdown, which takes fewer tokens than a drawn box.
function table(rows, chosen) {
  if (isPrimitive(rows)) return log(rows);
  const entries = rows instanceof Map ? [...rows] : Object.entries(rows instanceof Set ? [...rows] : rows);
  const records = entries.map(([, row]) => (isPrimitive(row) ? { Values: row } : row));
  const columns = chosen ?? [...new Set(records.flatMap((record) => Object.keys(record)))];
  const cell = (value) => (value === undefined ? "" : show(value).replaceAll("|", "\\|").replaceAll("\n", "\\n"));
  const line = (cells) => `| ${cells.map(cell).join(" | ")} |`;
  const body = records.map((record, index) => line([entries[index][0], ...columns.map((column) => record[column])]));
  log([line(["(index)", ...columns]), line(["-", ...columns.map(() => "-")]), ...body].join("\n"));
}

function group(...values) {
  if (values.length) log(...values);
  indent += "  ";
}

function timeLog(label = "default", ...values) {
  if (timers.has(label)) log("%s: %dms", label, Date.now() - timers.get(label), ...values);
  else log(`There is no timer ${show(label)}`);
}

export const console = {
  log,
  info: log,
  warn: log,
  error: log,
  debug: log,
  dirxml: log,
  table,
  group,
  groupCollapsed: group,
  timeLog,
  dir: (value) => log(value),
  trace: (...values) => log(`Trace: ${format(values)}`),
  assert(condition, ...values) {
    if (!condition) log(values.length ? `Assertion failed: ${format(values)}` : "Assertion failed");
  },
  groupEnd() {
    indent = indent.slice(2);
  },
  clear() {
    indent = "";
  },
  count(label = "default") {
    counts.set(label, (counts.get(label) ?? 0) + 1);
    log("%s: %d", label, counts.get(label));
  },
  countReset(label = "default") {
    counts.delete(label);
  },
  time(label = "default") {
    if (!timers.has(label)) timers.set(label, Date.now());
  },
  timeEnd(label = "default") {
    timeLog(label);
    timers.delete(label);
  },
};
