// Reading what Python's `repr` writes of plain data, and what its `json` writes of numbers that are not finite.
// Some servers send these in place of JSON.

import { parse } from "./json.js";

const { defineProperty, hasOwn } = Object;

const ENDS_WORD = new Set([undefined, ...",:)]} \n\r\t'\""]);
const NOT_FINITE = { nan: NaN, inf: Infinity, "-inf": -Infinity, NaN, Infinity, "-Infinity": -Infinity };
const WORDS = { __proto__: null, True: true, False: false, None: null, ...NOT_FINITE };
const ESCAPE = /\\(?:x([\da-fA-F]{2})|u([\da-fA-F]{4})|U([\da-fA-F]{8})|([^]))/g;
const ESCAPED = { __proto__: null, n: "\n", r: "\r", t: "\t", b: "\b", f: "\f", "\\": "\\", "'": "'", '"': '"' };
const CLOSING = { __proto__: null, "[": "]", "(": ")", "{": "}" };

function fail() {
  throw new SyntaxError("not a Python literal");
}

function unescaped(_, byte, short, long, other) {
  if (other !== undefined) return ESCAPED[other] ?? fail();
  const code = parseInt(byte ?? short ?? long, 16);
  return code > 0x10ffff ? fail() : String.fromCodePoint(code);
}

// A tuple becomes an array, a key becomes text, and bytes become Base64, as when a Python tool returns them.
export function parsePythonLiteral(text) {
  let at = 0;

  function peek() {
    let next = text[at];
    while (next === " " || next === "\n" || next === "\r" || next === "\t") next = text[++at];
    return next;
  }

  function string(quote) {
    let end = at;
    for (let isEscaped = true; isEscaped; ) {
      if ((end = text.indexOf(quote, end + 1)) < 0) fail();
      isEscaped = false;
      for (let before = end - 1; text[before] === "\\"; before--) isEscaped = !isEscaped;
    }
    const raw = text.slice(at + 1, end);
    at = end + 1;
    return raw.includes("\\") ? raw.replace(ESCAPE, unescaped) : raw;
  }

  function word() {
    const start = at;
    while (!ENDS_WORD.has(text[at])) at++;
    const found = text.slice(start, at);
    if (found === "b" && (text[at] === "'" || text[at] === '"')) {
      const bytes = string(text[at]);
      return /[^\0-\xff]/.test(bytes) ? fail() : btoa(bytes);
    }
    return found in WORDS ? WORDS[found] : parse(found);
  }

  function addMember(object) {
    const given = value();
    if (peek() !== ":" || (typeof given === "object" && given !== null)) fail();
    at++;
    const key = `${given}`;
    // `1` and `'1'` are two keys in Python.
    if (hasOwn(object, key)) fail();
    if (key !== "__proto__") object[key] = value();
    else defineProperty(object, key, { value: value(), writable: true, enumerable: true, configurable: true });
  }

  function value() {
    const first = peek();
    if (first === "'" || first === '"') return string(first);
    const closing = CLOSING[first];
    if (!closing) return word();
    at++;
    const container = first === "{" ? {} : [];
    while (peek() !== closing) {
      if (first === "{") addMember(container);
      else container.push(value());
      // `(1)` is no tuple, and `repr` never writes it.
      if (peek() === ",") at++;
      else if (text[at] !== closing || (first === "(" && container.length === 1)) fail();
    }
    at++;
    return container;
  }

  const whole = value();
  return peek() === undefined ? whole : fail();
}
