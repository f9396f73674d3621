// `text` and `console`.

import { emit, encode } from "native";

const isPrimitive = (value) => Object(value) !== value;

function print(type, content) {
  emit({ type, text: content }, content.length);
}

export function text(value) {
  print("text", isPrimitive(value) ? String(value) : (encode(value, "the value given to text()") ?? "undefined"));
}

// Logging never throws, whatever it is given.
export function show(value) {
  try {
    return isPrimitive(value) || Error.isError(value) ? String(value) : (encode(value, "") ?? "undefined");
  } catch {
    return Object.prototype.toString.call(value);
  }
}

const log = (...values) => print("console", values.map(show).join(" "));

export const console = { log, info: log, warn: log, error: log, debug: log };
