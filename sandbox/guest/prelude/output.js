// A script's output.

import { emit, encode } from "native";

export let hasPrinted = false;
// For the model, beside the result.
export const notes = [];

export const isPrimitive = (value) => Object(value) !== value;

export function add(item, characters, bytes) {
  emit(item, characters, bytes);
  hasPrinted = true;
}

export const print = (type, content) => add({ type, text: content }, content.length);

export function text(value) {
  print("text", isPrimitive(value) ? String(value) : (encode(value, "the value given to text()") ?? "undefined"));
}
