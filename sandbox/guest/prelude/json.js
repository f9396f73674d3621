// `JSON.parse` and `JSON.stringify` over our codec, in which an integer too large for a double is a BigInt.

import * as native from "native";

const { isArray } = Array;

export const { parse } = native;

const kindOf = (value) => (typeof value === "object" && value ? native.className(value).toLowerCase() : typeof value);

function listedKeys(replacer) {
  const keys = new Set();
  for (let index = 0, { length } = replacer; index < length; index++) {
    const key = replacer[index];
    if (kindOf(key) === "string" || kindOf(key) === "number") keys.add(`${key}`);
  }
  return [...keys];
}

function gapOf(space) {
  if (kindOf(space) === "number") return " ".repeat(Math.max(0, Math.min(10, +space || 0)));
  return kindOf(space) === "string" ? `${space}`.slice(0, 10) : undefined;
}

// A method, so that it is no constructor.
export const { stringify } = {
  stringify(value, replacer, space) {
    return native.stringify(
      { "": value },
      typeof replacer === "function" ? replacer : undefined,
      isArray(replacer) ? listedKeys(replacer) : undefined,
      space === undefined ? undefined : gapOf(space),
    );
  },
};
