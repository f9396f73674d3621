// `URLSearchParams`.

import { isPrimitive } from "../output.js";
import { decode, encodeForm } from "./percent.js";

const asText = (value) => `${value}`.toWellFormed();

function parse(query) {
  const sequences = query.replaceAll("+", " ").split("&").filter(Boolean);
  return sequences.map((sequence) => /^([^=]*)=?([^]*)/.exec(sequence).slice(1).map(decode));
}

function asPair(pair) {
  const parts = isPrimitive(pair) ? [] : Array.from(pair, asText);
  if (parts.length !== 2) throw new TypeError("URLSearchParams takes pairs of a name and a value");
  return parts;
}

// For `URL` alone: fills the parameters from a query, and has changes reported.
export let attach;

export class URLSearchParams {
  #pairs;
  #onChange;

  static {
    attach = (parameters, query, onChange) => {
      parameters.#pairs = parse(query ?? "");
      parameters.#onChange = onChange;
      return parameters;
    };
  }

  constructor(init = "") {
    if (isPrimitive(init)) this.#pairs = parse(asText(init ?? "").replace(/^\?/, ""));
    else this.#pairs = Array.from(init[Symbol.iterator] ? init : Object.entries(init), asPair);
  }

  #matcher(name, value) {
    const [wantedName, wantedValue] = [asText(name), value === undefined ? value : asText(value)];
    return (pair) => pair[0] === wantedName && (wantedValue === undefined || pair[1] === wantedValue);
  }

  get size() {
    return this.#pairs.length;
  }

  get(name) {
    return this.#pairs.find(this.#matcher(name))?.[1] ?? null;
  }

  getAll(name) {
    return this.#pairs.filter(this.#matcher(name)).map((pair) => pair[1]);
  }

  has(name, value) {
    return this.#pairs.some(this.#matcher(name, value));
  }

  append(name, value) {
    this.#pairs.push(asPair([name, value]));
    this.#onChange?.();
  }

  set(name, value) {
    const matches = this.#matcher(name);
    const first = this.#pairs.find(matches);
    if (!first) return this.append(name, value);
    first[1] = asText(value);
    this.#pairs = this.#pairs.filter((pair) => pair === first || !matches(pair));
    this.#onChange?.();
  }

  delete(name, value) {
    const matches = this.#matcher(name, value);
    this.#pairs = this.#pairs.filter((pair) => !matches(pair));
    this.#onChange?.();
  }

  sort() {
    this.#pairs.sort(([a], [b]) => (a > b) - (a < b));
    this.#onChange?.();
  }

  forEach(callback, self) {
    for (const [name, value] of this) callback.call(self, value, name, this);
  }

  *entries() {
    for (let index = 0; index < this.#pairs.length; index++) yield [...this.#pairs[index]];
  }

  keys() {
    return this.entries().map((pair) => pair[0]);
  }

  values() {
    return this.entries().map((pair) => pair[1]);
  }

  [Symbol.iterator]() {
    return this.entries();
  }

  // The standard has none, so the parameters would cross as `{}`.
  toJSON() {
    return `${this}`;
  }

  toString() {
    return this.#pairs.map((pair) => pair.map(encodeForm).join("=")).join("&");
  }
}
