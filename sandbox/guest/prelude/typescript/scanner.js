// Tokens on demand, with backtracking, and the edits that the parser makes on its way.

const SPACE = /(?:\s|\/\/.*|\/\*[^]*?\*\/)*/y;
const LINE_BREAK = /[\n\r\u2028\u2029]/;
// `<` and `>` always stand alone, since only the parser knows a bracket from an operator.
const TOKEN = new RegExp(
  [
    /(#?(?:[\w$]|\\u\{\w+\}|\\u|[^\s\p{ASCII}])+)/u,
    /"(?:[^"\\\n]|\\\r\n|\\[^])*"|'(?:[^'\\\n]|\\\r\n|\\[^])*'/,
    /=>|\.\.\.|\?\.(?!\d)|\+\+|--|[!=]==?|&&|\|\||\?\?|[^]/,
  ]
    .map((part) => part.source)
    .join("|"),
  "uy",
);
const NUMBER = /0[box][\da-f_]+n?|(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:e[+-]?[\d_]+)?n?/iy;
const TEMPLATE_TEXT = /(?:[^`\\$]|\\[^]|\$(?!\{))*(`|\$\{)/y;
const CLOSERS = { __proto__: null, "(": ")", "[": "]", "{": "}" };

// What the parser throws where the source is not TypeScript.
export const MISMATCH = Symbol("mismatch");

export let source, token, edits;
// Where the token before this one ended.
export let previousEnd;
// The run's level. What an earlier release refused is refused again in its replay.
export let level;

export function open(text, runLevel) {
  source = text;
  level = runLevel;
  edits = [];
  moveTo(0);
}

export function matchAt(pattern, at) {
  pattern.lastIndex = at;
  return pattern.exec(source);
}

function scan(from) {
  const [space] = matchAt(SPACE, from);
  const start = from + space.length;
  const number = matchAt(NUMBER, start);
  const [text, name] = number ?? matchAt(TOKEN, start) ?? [""];
  const kind = number ? "number" : name ? "name" : /^["']./s.test(text) ? "string" : text ? "mark" : "end";
  return { kind, text, start, end: start + text.length, beginsLine: LINE_BREAK.test(space) };
}

export function moveTo(at) {
  previousEnd = at;
  token = scan(at);
}

export const peek = () => scan(token.end);
export const at = (...texts) => texts.includes(token.text);

export function fail() {
  throw MISMATCH;
}

export function next() {
  if (token.kind === "end") fail();
  const passed = token;
  moveTo(token.end);
  return passed;
}

export const eat = (text) => token.text === text && next();
export const expect = (text) => eat(text) || fail();
export const name = () => (token.kind === "name" ? next() : fail());

// Keeps what `parse` did only if it gives a true value.
export function attempt(parse) {
  const saved = [token, previousEnd, edits.length];
  try {
    const result = parse();
    if (result) return result;
  } catch (error) {
    if (error !== MISMATCH) throw error;
  }
  [token, previousEnd, edits.length] = saved;
  return false;
}

// Items with commas between them, up to and including `closer`.
export function list(closer, item) {
  while (!at(closer)) {
    item();
    if (!eat(",")) break;
  }
  return expect(closer);
}

export function template(substitution) {
  for (let from = token.end; ; from = token.end) {
    const [text, delimiter] = matchAt(TEMPLATE_TEXT, from) ?? fail();
    moveTo(from + text.length);
    if (delimiter === "`") return;
    substitution();
    if (!at("}")) fail();
  }
}

function skipUntil(closer) {
  while (!at(closer)) skipGroup();
}

// One token, or all that a bracket holds.
export function skipGroup() {
  if (at("`")) return template(() => skipUntil("}"));
  if (at(")", "]", "}")) fail();
  const closer = CLOSERS[next().text];
  if (!closer) return;
  skipUntil(closer);
  next();
}

// Spaces take the place of the text from `start` on, so that lines and columns stay.
export function erase(start, { first = "", last = "", end = previousEnd } = {}) {
  while (edits.at(-1)?.start >= start && edits.at(-1).end > start) edits.pop();
  const blank = source.slice(start, end).replace(/./g, " ");
  const kept = blank.slice(Math.min(first.length, blank.search(/[^ ]|$/)), blank.length - last.length);
  edits.push({ start, end, text: first + kept + last });
}

export function insert(position, text) {
  edits.push({ start: position, end: position, text });
}

export function edited() {
  let result = "";
  let from = 0;
  for (const { start, end, text } of edits.toSorted((a, b) => a.start - b.start || a.end - b.end)) {
    result += source.slice(from, start) + text;
    from = end;
  }
  return result + source.slice(from);
}
