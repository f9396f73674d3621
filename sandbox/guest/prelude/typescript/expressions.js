// Expressions. Precedence moves no type, so operands and operators simply alternate.

import { classRest } from "./classes.js";
import { arrow, functionRest } from "./functions.js";
import { at, attempt, eat, erase, expect, fail, level, list, matchAt, moveTo, name, next, peek } from "./scanner.js";
import { template, token } from "./scanner.js";
import { type, typeArguments } from "./types.js";

const OPERATOR = /(?:>>>?|<<|\*\*|&&|\|\||\?\?|[-+*/%&|^<>])=?|[!=]==?|=(?!>)|in(?:stanceof)?(?![\w$])/y;
const REGEXP = /\/(?:[^\\/[\n]|\\.|\[(?:[^\\\]\n]|\\.)*\])+\/\w*/y;
const PREFIXES = ["!", "~", "+", "-", "++", "--", "...", "typeof", "void", "delete", "await"];

export function expression() {
  do assignment();
  while (eat(","));
}

// Between `?` and `:`, the text `(a) : b => c` is an arrow only if another colon follows.
export function assignment(isBeforeColon = false) {
  for (;;) {
    if (eat("yield")) {
      if (token.beginsLine || at(")", "]", "}", ",", ";", ":", "")) return;
      eat("*");
    }
    if (arrow(isBeforeColon)) return;
    unary();
    if (eraseAssertions()) return;
    const operator = matchAt(OPERATOR, token.start);
    if (operator) {
      moveTo(token.start + operator[0].length);
    } else if (eat("?")) {
      assignment(true);
      expect(":");
    } else {
      return;
    }
  }
}

// Gives true where the type also ended its statement, which the next line would now continue.
function eraseAssertions() {
  while (at("as", "satisfies") && !token.beginsLine) {
    const { start } = next();
    type();
    const endsStatement = token.beginsLine && at("(", "[", "`");
    erase(start, { first: endsStatement ? ";" : "" });
    if (endsStatement) return true;
  }
  return false;
}

function unary() {
  for (;;) {
    const { start } = token;
    if (at(...PREFIXES) || (at("new") && peek().text !== ".")) next();
    else if (at("<") && typeArguments()) erase(start);
    else break;
  }
  primary();
  suffixes();
}

export function primary() {
  if (at("/")) return moveTo(token.start + (matchAt(REGEXP, token.start) ?? fail())[0].length);
  if (at("`")) return template(expression);
  if (at("async") && peek().text === "function") next();
  const { kind, text } = next();
  if (text === "function") functionRest();
  else if (text === "class") classRest();
  else if (text === "(") list(")", assignment);
  else if (text === "[") list("]", () => at(",") || assignment());
  else if (text === "{") list("}", property);
  else if (kind === "mark") fail();
}

export function suffixes() {
  for (;;) {
    const { start, beginsLine } = token;
    if (eat(".")) name();
    else if (eat("?.")) eatName();
    else if (eat("(")) list(")", assignment);
    else if (eat("[")) list("]", assignment);
    else if (at("`")) template(expression);
    else if (!beginsLine && at("++", "--")) next();
    else if ((!beginsLine && eat("!")) || (at("<") && attempt(callTypeArguments))) erase(start);
    else return;
  }
}

const eatName = () => token.kind === "name" && next();

// `a < b > c` compares, and `a<b>(c)` calls.
function callTypeArguments() {
  typeArguments();
  if (level > 1 && at("??", "||", "&&", "?.", ":")) return true;
  return at("(", "`", ")", ",", ";", "]", "}", "") || (token.beginsLine && !at(">", "="));
}

export function propertyName() {
  if (eat("[")) list("]", assignment);
  else if (next().kind === "mark") fail();
}

export const startsName = ({ kind, text }) => (kind === "mark" ? text === "[" || text === "*" : kind !== "end");

function property() {
  if (at("...")) return assignment();
  if (at("async", "get", "set") && startsName(peek())) next();
  eat("*");
  propertyName();
  if (at("(", "<")) functionRest();
  else if (eat(":") || eat("=")) assignment();
}
