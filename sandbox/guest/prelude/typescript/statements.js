// Statements, and the declarations that are only types.

import { classRest, enumeration } from "./classes.js";
import { assignment, expression } from "./expressions.js";
import { binding, functionRest } from "./functions.js";
import { at, attempt, eat, erase, expect, fail, level, name, next, peek, skipGroup, token } from "./scanner.js";
import { type, typeParameters } from "./types.js";

const isBefore = (word, test) => at(word) && !peek().beginsLine && test(peek());
const isName = ({ kind }) => kind === "name";
const isTypeName = (following) => isName(following) && !/^(in|instanceof|as)$/.test(following.text);

export function block() {
  expect("{");
  while (!eat("}")) statement();
}

const atEnd = () => at(";", "}", "") || token.beginsLine;

export function endStatement() {
  if (!atEnd()) fail();
  eat(";");
}

// A semicolon stays in the place of a declaration, or the statements around it could join.
export function statement() {
  const { start } = token;
  const isExported = eat("export");
  if (isExported) eat("default");
  if (typeDeclaration(isExported)) return erase(start, { first: ";" });
  if (isBefore("abstract", ({ text }) => text === "class")) erase(next().start);
  if (isBefore("async", ({ text }) => text === "function")) next();
  if (eat("function")) return functionRest() || erase(start, { first: ";" });
  if (eat("class")) return classRest();
  if (isBefore("const", ({ text }) => text === "enum")) next();
  if (at("enum")) return enumeration(start);
  if (at("{") && !isExported) return block();
  if (eat(";") || control()) return;
  if (!variables()) expression();
  endStatement();
}

function typeDeclaration(isExported) {
  if (isBefore("declare", isTypeName)) {
    next();
    if (variables()) return true;
    if (eat("function")) return !functionRest();
    return typeDeclaration(false) || skipThroughBlock();
  }
  if (isBefore("interface", isTypeName)) return skipThroughBlock();
  const importsTypes = isBefore("import", ({ text }) => text === "type");
  if (importsTypes) {
    while (token.kind !== "string") skipGroup();
    return next();
  }
  if (isExported && isBefore("type", ({ text }) => text === "{")) return skipThroughBlock();
  if (!isBefore("type", isTypeName)) return false;
  next();
  name();
  if (at("<")) typeParameters();
  expect("=");
  type();
  endStatement();
  return true;
}

function skipThroughBlock() {
  while (!at("{")) {
    if (at("<")) typeParameters();
    else if (eat("extends") || eat("implements") || eat(",")) type();
    else next();
  }
  skipGroup();
  return true;
}

function variables() {
  const startsBinding = (following) => isTypeName(following) || following.text === "{" || following.text === "[";
  if (level > 1 && at("await")) attempt(() => next() && !token.beginsLine && isBefore("using", isTypeName));
  if (!(at("const", "var") || (at("let") && startsBinding(peek())) || isBefore("using", isTypeName))) return false;
  next();
  do binding();
  while (eat(","));
  return true;
}

// What stands in the brackets after `if`, `for` and their like.
function head() {
  expect("(");
  while (!eat(")")) if (!(eat(";") || eat("of") || eat("in") || variables())) expression();
}

// `else`, `catch`, `case` and the rest are taken as statements of their own. QuickJS checks where they stand.
function control() {
  if (at("if", "for", "while", "switch", "with")) {
    next();
    eat("await");
    head();
  } else if (eat("catch")) {
    if (eat("(")) {
      binding();
      expect(")");
    }
  } else if (eat("case")) {
    assignment(true);
    expect(":");
  } else if (at("return", "throw", "break", "continue")) {
    next();
    if (!atEnd()) expression();
    endStatement();
  } else if (token.kind === "name" && peek().text === ":") {
    next();
    next();
  } else {
    return at("else", "do", "try", "finally") && next();
  }
  return true;
}
