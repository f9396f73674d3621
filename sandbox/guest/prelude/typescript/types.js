// The grammar of types. What stands in brackets only has to balance, since it is all erased.

import { at, attempt, eat, erase, expect, fail, level, list, name, next, peek, skipGroup, token } from "./scanner.js";

const startsType = ({ kind, text }) => (kind === "mark" ? /^[([{<`-]/.test(text) : kind !== "end");
const isModifier = (...words) => at(...words) && startsType(peek()) && !peek().beginsLine;

export function type() {
  union();
  if (at("extends") && !token.beginsLine) attempt(conditional);
}

function conditional() {
  next();
  union();
  // The constraint of an `infer`.
  if (eat("extends")) union();
  expect("?");
  type();
  expect(":");
  type();
  return true;
}

function union() {
  if (at("|", "&")) next();
  do operand();
  while (eat("|") || eat("&"));
}

// In `(): (A | B) => x` the arrow is the function's own. As for TypeScript, the first parameter tells the two apart.
function startsParameters() {
  let found = false;
  attempt(() => {
    next();
    found = at(")", "...") || (pattern() && at(":", ",", "?", "=", ")"));
  });
  return found;
}

// A parameter's name, or the pattern in its place.
function pattern() {
  if (eat("[")) return list("]", () => at(",") || patternMember(false));
  if (eat("{")) return list("}", () => patternMember(true));
  return at("void", "null", "true", "false") ? fail() : name();
}

function patternMember(hasKey) {
  eat("...");
  // An index signature, as in `{[key: string]: T}`.
  if (hasKey && attempt(() => eat("[") && name() && at(":"))) fail();
  if (hasKey) skipGroup();
  if (!hasKey || eat(":")) pattern();
  if (eat("=")) while (!at(",", "]", "}")) skipGroup();
}

function operand() {
  while (isModifier("keyof", "typeof", "readonly", "unique", "infer", "abstract", "new", "asserts")) next();
  if (at("<")) typeParameters();
  if (at("(")) {
    const holdsParameters = (level === 1 || startsParameters()) && attempt(() => (skipGroup(), eat("=>")));
    if (holdsParameters) return type();
    skipGroup();
  } else if (at("[", "{", "`")) {
    skipGroup();
  } else if (token.kind === "name") {
    reference();
  } else {
    eat("-");
    if (next().kind === "mark") fail();
  }
  while (at("[") && !token.beginsLine) skipGroup();
}

function reference() {
  if (name().text === "import") skipGroup();
  while (eat(".")) name();
  if (token.beginsLine) return;
  if (at("<")) typeArguments();
  else if (eat("is")) type();
}

export function typeArguments() {
  expect("<");
  if (at(">")) fail();
  return list(">", type);
}

export function typeParameters() {
  expect("<");
  list(">", () => {
    while (at("const", "in", "out") && peek().kind === "name") next();
    name();
    if (eat("extends")) type();
    if (eat("=")) type();
  });
}

export function eraseTypeParameters() {
  const { start } = token;
  if (!at("<")) return;
  typeParameters();
  erase(start);
}

// As after a variable: `?: T`, `!: T`, `: T` or `?`.
export function eraseAnnotation() {
  const { start } = token;
  const isMarked = eat("?") || (!token.beginsLine && eat("!"));
  const isTyped = eat(":");
  if (isTyped) type();
  if (isMarked || isTyped) erase(start);
}
