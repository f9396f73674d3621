// Functions, arrows and their parameters.

import { assignment, primary } from "./expressions.js";
import { at, attempt, eat, erase, expect, list, name, next, peek, token } from "./scanner.js";
import { block } from "./statements.js";
import { eraseAnnotation, eraseTypeParameters, type, typeParameters } from "./types.js";

// Where an arrow was looked for in vain. Trying again would take time exponential in the nesting.
export const notArrows = new Set();

// A pattern reads as an object or array literal.
export function binding() {
  if (at("{", "[")) primary();
  else name();
  eraseAnnotation();
  if (eat("=")) assignment();
}

// Adds to `fields` the parameters that also declare one. Gives the closing bracket.
export function parameters(fields = []) {
  expect("(");
  const { start } = token;
  if (eat("this")) {
    eraseAnnotation();
    eat(",");
    erase(start);
  }
  return list(")", () => {
    const first = token;
    while (at("public", "private", "protected", "readonly", "override") && peek().kind === "name") next();
    if (token !== first) {
      erase(first.start);
      fields.push(token.text);
    }
    eat("...");
    binding();
  });
}

export function signature(fields) {
  eraseTypeParameters();
  parameters(fields);
  eraseAnnotation();
}

// After `function`, or a method's name. Gives false for an overload, which has no body.
export function functionRest() {
  eat("*");
  if (token.kind === "name") next();
  signature();
  if (!at("{")) return false;
  block();
  return true;
}

// The brackets move over the types, because no line may break after `async` or before `=>`.
function arrowHead() {
  if (at("async") && !peek().beginsLine && peek().text !== "=>") next();
  if (token.kind === "name") return next() && eat("=>") && "untyped";
  const { start } = token;
  if (at("<")) {
    typeParameters();
    erase(start, { first: "(", end: token.end });
  }
  const closer = parameters();
  if (!eat(":")) return eat("=>") && "untyped";
  type();
  erase(closer.start, { last: ")" });
  return eat("=>") && "typed";
}

function arrowBody(isBeforeColon) {
  if (at("{")) block();
  else assignment(isBeforeColon);
  return true;
}

export function arrow(isBeforeColon) {
  const { start, kind } = token;
  const mayBe = at("(", "<", "async") || (kind === "name" && peek().text === "=>");
  if (!mayBe || notArrows.has(start)) return false;
  let isWhole = false;
  const head = attempt(() => {
    const found = arrowHead();
    isWhole = found === "typed" && isBeforeColon;
    return isWhole ? arrowBody(true) && at(":") : found;
  });
  if (!head) notArrows.add(start);
  return head && (isWhole || arrowBody(isBeforeColon));
}
