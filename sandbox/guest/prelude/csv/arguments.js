// Checking what a script gives `CSV.parse` and `CSV.stringify`.

import { className } from "native";
import { isPrimitive } from "../output.js";
import { show } from "../showing.js";

const NO_NAMES = "The first row names the columns. For arrays, pass {header: false}";
const AS_TEXT = "Every cell stays text. Convert one with Number(cell)";
const AS_OBJECTS = "Objects give a header of their keys, and arrays give none";

// What to do without an option of papaparse or csv-parse, by how its name begins.
const INSTEAD = {
  parse: [
    [/^(columns|headers)/, NO_NAMES],
    [/^(dynamicTyping|cast)/, AS_TEXT],
    [/^(skip_?empty|bom)/i, "Empty rows and a byte order mark are always passed over"],
    [/^(skip|from|comment)/, "To pass over the first lines, use {skip: COUNT}"],
    [/^relax/, "For rows of any length, pass {header: false}"],
  ],
  stringify: [[/^(columns|header|fields)/, AS_OBJECTS]],
};

export function kindOf(value) {
  if (isPrimitive(value)) return value === undefined || value === null ? `${value}` : `a ${typeof value}`;
  const kind = className(value);
  if (kind === "Promise") return "a promise. Use `await`";
  return kind === "Object" || kind === "Array" ? `an ${kind.toLowerCase()}` : `an object of the class ${kind}`;
}

export function checkText(text) {
  if (typeof text === "string") return;
  let advice = "";
  if (ArrayBuffer.isView(text) || text instanceof ArrayBuffer) advice = ". Use new TextDecoder().decode(bytes)";
  else if (Array.isArray(text?.content)) advice = ". The text of an MCP result is its `.data`";
  else if (Array.isArray(text)) advice = '. Join lines with .join("\\n"), or write rows with CSV.stringify()';
  else if (kindOf(text) === "an object") advice = `. Pass one of its members: ${Object.keys(text).slice(0, 10).join(", ")}`;
  throw new TypeError(`CSV.parse() takes text, not ${kindOf(text)}${advice}`);
}

const isBoolean = (value) => typeof value === "boolean";

// Each option's test, and what passes it.
const OPTIONS = {
  delimiter: [(value) => typeof value === "string" && /^[^"\r\n]$/.test(value), 'one character, such as ";" or "\\t"'],
  header: [isBoolean, `true or false. ${NO_NAMES}`],
  skip: [(value) => Number.isInteger(value) && value >= 0, "a count of lines"],
  escapeFormulas: [isBoolean, "true or false"],
};

export function checkOptions(method, options, known) {
  const form = `{${known.join(", ")}}`;
  if (kindOf(options) !== "an object") throw new TypeError(`CSV.${method}() takes ${form}, not ${kindOf(options)}`);
  const given = Object.entries(options).filter(([, value]) => value !== undefined);
  const unknown = given.map(([name]) => name).filter((name) => !known.includes(name));
  if (unknown.length) {
    const advice = INSTEAD[method].filter((entry) => unknown.some((name) => entry === adviceFor(method, name)));
    const fault = `CSV.${method}() has no option ${unknown.join(" or ")}. It takes ${form}, and gives its result directly`;
    throw new TypeError([fault, ...advice.map(([, text]) => text)].join(". "));
  }
  for (const [name, value] of given) {
    const [passes, wanted] = OPTIONS[name];
    if (!passes(value)) throw new TypeError(`CSV.${method}() got ${name}: ${excerpt(value)}, which must be ${wanted}`);
  }
}

const adviceFor = (method, name) => INSTEAD[method].find(([pattern]) => pattern.test(name));

export function excerpt(value) {
  const text = typeof value === "string" ? JSON.stringify(value.slice(0, 61)) : show(value);
  return text.length > 62 ? `${text.slice(0, 60).toWellFormed()}…` : text;
}
