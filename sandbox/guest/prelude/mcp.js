// `data` and `json()`, which an MCP tool's result has beside what its server sent.

import { parse } from "./json.js";

const { defineProperties, hasOwn, values } = Object;

// Every spelling that finds an MCP tool begins so.
export const mayBeMcp = (path) => /^tools\.[\W_]*m[\W_]*c[\W_]*p/i.test(path);

function textOf({ content }) {
  const texts = content.map((block) => block?.text ?? block?.resource?.text);
  return texts.filter((text) => typeof text === "string").join("\n");
}

function dataOf(result) {
  const text = textOf(result);
  if (result.isError) throw new Error(text || "The server reported an error, and gave no message");
  const structure = result.structuredContent ?? text;
  const members = typeof structure === "object" ? values(structure) : [];
  return members.length === 1 && members[0] === text ? text : structure;
}

function jsonOf(result) {
  const data = dataOf(result);
  if (typeof data !== "string") return data;
  try {
    return parse(data);
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    throw new SyntaxError(`The result is not JSON, so use .data. It begins: ${data.slice(0, 200)}`);
  }
}

export function withData(result) {
  if (!Array.isArray(result?.content) || hasOwn(result, "data") || hasOwn(result, "json")) return result;
  const set = (value) => defineProperties(result, { data: { value, writable: true, enumerable: true } });
  return defineProperties(result, {
    data: { get: () => dataOf(result), set, configurable: true },
    json: { value: () => jsonOf(result), writable: true, configurable: true },
  });
}
