// Classes and enums.

import { assignment, primary, propertyName, startsName, suffixes } from "./expressions.js";
import { signature } from "./functions.js";
import { at, attempt, eat, erase, expect, insert, name, next, peek, previousEnd, skipGroup, token } from "./scanner.js";
import { block, endStatement, statement } from "./statements.js";
import { eraseAnnotation, eraseTypeParameters, type, typeArguments } from "./types.js";

const TYPE_MODIFIERS = ["public", "private", "protected", "readonly", "override", "abstract", "declare"];
const RESERVED = new Set(
  `await break case catch class const continue debugger default delete do else enum export extends false finally for
  function if import in instanceof let new null return super switch this throw true try typeof var void while with
  yield`.split(/\s+/),
);

// After `class`.
export function classRest() {
  if (token.kind === "name" && !at("extends", "implements")) next();
  eraseTypeParameters();
  const isDerived = eat("extends");
  if (isDerived) {
    primary();
    suffixes();
  }
  const { start } = token;
  if (at("<")) typeArguments();
  if (eat("implements")) {
    do type();
    while (eat(","));
  }
  if (token.start > start) erase(start);
  expect("{");
  while (!eat("}")) if (!eat(";")) member(isDerived);
}

function member(isDerived) {
  const { start } = token;
  if (at("static") && peek().text === "{") return next() && block();
  let isOnlyType = false;
  while (at("static", "async", "get", "set", ...TYPE_MODIFIERS) && startsName(peek()) && !peek().beginsLine) {
    const modifier = next();
    isOnlyType ||= modifier.text === "abstract" || modifier.text === "declare";
    if (TYPE_MODIFIERS.includes(modifier.text)) erase(modifier.start, { first: modifier.start === start ? ";" : "" });
  }
  eat("*");
  if (at("[") && attempt(() => next() && name() && at(":") && isIndexSignature())) isOnlyType = true;
  else propertyName();
  if (at("?") && /^[(<]/.test(peek().text)) erase(next().start);
  if (!(at("(", "<") ? method(isDerived) : field()) || isOnlyType) erase(start, { first: ";" });
}

function isIndexSignature() {
  while (!eat("]")) skipGroup();
  return true;
}

function field() {
  eraseAnnotation();
  if (eat("=")) assignment();
  // The next line might otherwise continue it.
  else if (!at(";")) insert(previousEnd, ";");
  endStatement();
  return true;
}

// Gives false for an overload.
function method(isDerived) {
  const fields = [];
  signature(fields);
  if (!eat("{")) return false;
  const assignments = fields.map((field) => `;this.${field} = ${field};`).join("");
  if (assignments && !isDerived) insert(previousEnd, assignments);
  while (!eat("}")) {
    const callsSuper = at("super") && peek().text === "(";
    statement();
    if (assignments && callsSuper) insert(previousEnd, assignments);
  }
  return true;
}

// From `enum` on. Each member becomes a call that defines it, on the line where it stood.
export function enumeration(start) {
  next();
  const title = name().text;
  expect("{");
  const define = `(key, value = $last + 1) => {
    if (typeof value === "number") ${title}[value] = key;
    return ($last = ${title}[key] = value);
  }`.replace(/\s+/g, " ");
  erase(start, { first: `var ${title} = ((${title}, $last = -1, $define = ${define}) => {` });
  while (!at("}")) {
    const { kind, text, start: from } = next();
    const binds = kind === "name" && !RESERVED.has(text) && text !== title ? `const ${text} = ` : "";
    const hasValue = eat("=");
    erase(from, { first: `${binds}$define(${kind === "name" ? `"${text}"` : text},` });
    if (hasValue) assignment();
    insert(previousEnd, ");");
    if (!at("}")) erase(expect(",").start);
  }
  erase(next().start, { first: `return ${title}})(${title} ?? {});` });
}
