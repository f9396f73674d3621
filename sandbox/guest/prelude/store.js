// `store` and `load`. Values are kept as JSON text, so each load is a copy and sizes are known.

import { data, encode, parse } from "native";
import { Slot } from "./slots.js";

// The store is copied into every later run and kept in the session, so both would grow without these.
const MAX_VALUE = 256 * 1024;
const MAX_TOTAL = 1024 * 1024;

// JSON text by key, or null for a deletion.
export const writes = { __proto__: null };

let values;
let total = 0;

const sizeOf = (key, json) => (json === undefined ? 0 : key.length + json.length);

function open(key, caller) {
  if (typeof key !== "string") throw new TypeError(`${caller}() takes a string as its key`);
  if (!values) {
    values = Object.setPrototypeOf(data(Slot.store) ?? {}, null);
    for (const name in values) total += sizeOf(name, values[name]);
  }
  return key.toWellFormed();
}

export function load(name) {
  const key = open(name, "load");
  return key in values ? parse(values[key]) : undefined;
}

export function store(name, value) {
  const key = open(name, "store");
  const json = encode(value, "the value given to store()");
  const growth = sizeOf(key, json) - sizeOf(key, values[key]);
  if (json?.length > MAX_VALUE) {
    throw new RangeError(`This value takes ${json.length} characters as JSON, and store() keeps ${MAX_VALUE} a key`);
  }
  if (growth > 0 && total + growth > MAX_TOTAL) {
    throw new RangeError(`The store keeps ${MAX_TOTAL} characters in all. Delete a key with store(key, undefined)`);
  }
  total += growth;
  if (json !== undefined) {
    values[key] = writes[key] = json;
  } else if (key in values) {
    delete values[key];
    writes[key] = null;
  }
}
