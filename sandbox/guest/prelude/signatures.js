// Gives the built-ins that we add or replace the `name` and `length` that they have in Node, and makes them no
// constructors. Libraries read these, to tell a built-in from a broken stand-in or to count a callback's arguments.

import { amend } from "./levels.js";

const { apply, defineProperty, getPrototypeOf } = Reflect;

function setLength(callable, length) {
  amend(2, callable, { length });
  defineProperty(callable, "length", { writable: false });
}

// What `function` declares is a constructor for good, so a method has to take its place.
function makeMethod(object, name, length) {
  const callable = object[name];
  const method = {
    [name](...values) {
      return apply(callable, this, values);
    },
  };
  if (length) defineProperty(method[name], "length", { value: length });
  amend(2, object, method);
}

// Call once all the globals are in place.
export function matchSignatures() {
  for (const name in console) if (console[name].prototype || console[name].length) makeMethod(console, name, 0);
  makeMethod(globalThis, "structuredClone", 2);
  amend(2, URLSearchParams.prototype, { [Symbol.iterator]: URLSearchParams.prototype.entries });

  // This one is called too often for a wrapper, so it is the earlier release's form that gets one.
  const method = JSON.stringify;
  JSON.stringify = function stringify(value, replacer, space) {
    return method(value, replacer, space);
  };
  amend(2, JSON, { stringify: method });

  const { has, delete: remove, forEach } = URLSearchParams.prototype;
  const takingOne = [URL, URL.canParse, URL.parse, has, remove, forEach, "".localeCompare];
  for (const callable of takingOne) setLength(callable, 1);
  for (const { prototype } of [Array, getPrototypeOf(Uint8Array), BigInt, Date, Number, String]) {
    const names = Object.getOwnPropertyNames(prototype).filter((name) => name.startsWith("toLocale"));
    for (const name of names) setLength(prototype[name], 0);
  }
}
