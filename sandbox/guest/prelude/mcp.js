// `data` and `json()`, which an MCP tool's result has beside what its server sent.

import { parse } from "./json.js";
import { level } from "./levels.js";
import { notes } from "./output.js";
import { parsePythonLiteral } from "./python_literal.js";

const { isArray } = Array;
const { defineProperty, hasOwn, values } = Object;

const NOTHING = Symbol();
const FENCE = /^ {0,3}(`{3,16}|~{3,16})[ \t]{0,16}(\w{0,32})[^`\n]{0,200}\n([^]*?)(?:(^ {0,3}\1[`~]*[ \t\r]*$)|(?![^]))/gm;
const HEADING = /^#{1,6} .*/m;
const PROSE_NOTE = "`json()` gave only the data within a result's Markdown. The text around it is in `.data`.";
const DATA_LANGUAGES = ["", "json", "python", "py", "text"];

// Every spelling that finds an MCP tool begins so.
export const mayBeMcp = (path) => /^tools\.[\W_]*m[\W_]*c[\W_]*p/i.test(path);

function textsOf({ content }) {
  const texts = content.map((block) => block?.text ?? block?.resource?.text);
  return texts.filter((text) => typeof text === "string");
}

function dataOf(result) {
  const text = textsOf(result).join("\n");
  if (result.isError) throw new Error(text || "The server reported an error, and gave no message");
  const structure = result.structuredContent ?? text;
  const members = typeof structure === "object" ? values(structure) : [];
  const wrapsText = members.length === 1 && members[0] === text && !(isArray(structure) && level() > 1);
  return wrapsText ? text : structure;
}

function readWith(parser, text) {
  try {
    return parser(text);
  } catch (error) {
    if (error instanceof SyntaxError) return NOTHING;
    throw error;
  }
}

function literal(text) {
  const json = readWith(parse, text);
  return json === NOTHING ? readWith(parsePythonLiteral, text) : json;
}

// The Python SDK sends a list as one block for each item, and so an empty list as none.
function items(result, text) {
  const texts = textsOf(result);
  if (texts.length === 1 || texts.length !== result.content.length || texts.join("\n") !== text) return NOTHING;
  const found = texts.map(literal);
  return found.includes(NOTHING) ? NOTHING : found;
}

// A block that does not say that it is JSON could as well show a port or a word.
function inFence([, , language, body, closing]) {
  const value = closing ? literal(body) : NOTHING;
  return language.toLowerCase() === "json" || typeof value === "object" ? value : NOTHING;
}

// The data in Markdown is a fenced block, or all that stands under a heading. Of two, either could be meant.
function withinMarkdown(text) {
  const blocks = [...text.matchAll(FENCE)].filter((block) => DATA_LANGUAGES.includes(block[2].toLowerCase()));
  const sections = text.replace(FENCE, "```").split(HEADING).slice(1);
  const inSections = sections.map((section) => readWith(parse, section)).filter((value) => value !== NOTHING);
  const found = [...blocks.map(inFence), ...inSections];
  if (found.length !== 1 || found[0] === NOTHING) return NOTHING;
  if (blocks[0]?.[0].trim() !== text.trim() && !notes.includes(PROSE_NOTE)) notes.push(PROSE_NOTE);
  return found[0];
}

function jsonOf(result) {
  const data = dataOf(result);
  if (typeof data !== "string") return data;
  let value = readWith(parse, data);
  if (level() > 1) {
    if (value === NOTHING) value = items(result, data);
    if (value === NOTHING) value = readWith(parsePythonLiteral, data);
    if (value === NOTHING) value = withinMarkdown(data);
  }
  if (value !== NOTHING) return value;
  throw new SyntaxError(`The result is not JSON, so use .data. It begins: ${data.slice(0, 200)}`);
}

export function withData(result) {
  if (!isArray(result?.content) || hasOwn(result, "data") || hasOwn(result, "json")) return result;
  const set = (value) => defineProperty(result, "data", { value, writable: true, enumerable: true });
  defineProperty(result, "data", { get: () => dataOf(result), set, configurable: true });
  return defineProperty(result, "json", { value: () => jsonOf(result), writable: true, configurable: true });
}
