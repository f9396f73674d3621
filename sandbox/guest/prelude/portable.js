// How an object that is neither plain nor an array crosses the bridge.

import { className } from "native";

// The encoder takes a symbol as a refusal, and puts its description after the value's path.
const refusal = Symbol;

function portableMap(map) {
  const object = { __proto__: null };
  for (const [key, value] of map) {
    // Keys that would be lost or merged as property names stay apart as pairs.
    if (Object(key) === key || typeof key === "symbol" || key in object) return [...map];
    object[key] = value;
  }
  return object;
}

function portableError(error) {
  return { name: error.name, message: error.message, ...error, cause: error.cause, errors: error.errors };
}

export function toPortable(value) {
  if (typeof value === "function") return refusal("is a function");
  const kind = className(value);
  switch (kind) {
    case "Promise":
      return refusal("is a promise. Use `await`, or `await Promise.all(...)` for a list");
    case "Set":
      return [...value];
    case "Map":
      return portableMap(value);
    case "Error":
    case "DOMException":
      return portableError(value);
    case "RegExp":
      return `${value}`;
    case "Uint8Array":
      return value.toBase64();
    case "ArrayBuffer":
    case "SharedArrayBuffer":
      return new Uint8Array(value).toBase64();
    case "DataView":
      return new Uint8Array(value.buffer, value.byteOffset, value.byteLength).toBase64();
    case "WeakMap":
    case "WeakSet":
      return refusal(`is a ${kind}, whose contents cannot be read`);
    default:
      if (/Iterator|Generator/.test(kind)) return refusal("is an iterator. Make it an array with `[...items]`");
      return ArrayBuffer.isView(value) || kind === "Arguments" ? Array.from(value) : value;
  }
}
