// `structuredClone`.

import { className } from "native";
import { isPrimitive } from "../output.js";

const ERRORS = { __proto__: null, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError };
const { defineProperty, keys } = Object;

const refusal = (what) => new DOMException(`${what} cannot be cloned`, "DataCloneError");

// The copy, still without the members that could lead back to it.
function shell(value, kind, clone) {
  switch (kind) {
    case "Object":
      return {};
    case "Array":
      return Object.assign([], { length: value.length });
    case "Map":
    case "Set":
      return new globalThis[kind]();
    case "Date":
    case "RegExp":
      return new globalThis[kind](value);
    case "Boolean":
    case "Number":
    case "String":
    case "BigInt":
      return Object(value.valueOf());
    case "ArrayBuffer":
      return value.slice(0);
    case "Error":
      return new (ERRORS[value.name] ?? Error)(value.message);
    default:
      if (!ArrayBuffer.isView(value)) throw refusal(typeof value === "function" ? "A function" : `A ${kind}`);
      return new globalThis[kind](clone(value.buffer), value.byteOffset, value.length ?? value.byteLength);
  }
}

function define(target, key, value, enumerable) {
  defineProperty(target, key, { value, enumerable, writable: true, configurable: true });
}

export function structuredClone(root, { transfer = [] } = {}) {
  const copies = new Map();
  const clone = (value) => {
    if (typeof value === "symbol") throw refusal("A symbol");
    if (isPrimitive(value)) return value;
    if (!copies.has(value)) copies.set(value, shell(value, className(value), clone));
    return copies.get(value);
  };
  const result = clone(root);
  // A map's iterator also visits what is added meanwhile, so depth takes no stack.
  for (const [value, copy] of copies) {
    const kind = className(value);
    if (kind === "Map") for (const [key, member] of value) copy.set(clone(key), clone(member));
    if (kind === "Set") for (const member of value) copy.add(clone(member));
    if (kind === "Object" || kind === "Array") for (const key of keys(value)) define(copy, key, clone(value[key]), true);
    if (kind === "Error") for (const key of ["stack", "cause"]) if (key in value) define(copy, key, clone(value[key]));
  }
  for (const buffer of transfer) buffer.transfer();
  return result;
}
