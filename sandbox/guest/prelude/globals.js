// Globals that behave like the built-in ones: hidden from enumeration, and replaceable.

const { defineProperty } = Object;

export function defineGlobals(values) {
  for (const name in values) {
    defineProperty(globalThis, name, { value: values[name], writable: true, configurable: true });
  }
}

// The value is computed on first use, so a script that never asks pays nothing.
export function defineLazyGlobal(name, compute) {
  const set = (value) => defineGlobals({ __proto__: null, [name]: value });
  const get = () => {
    const value = compute();
    set(value);
    return value;
  };
  defineProperty(globalThis, name, { get, set, configurable: true });
}
