// From what a model sent to compiled code. What is removed leaves its lines, so that line numbers stay true.

import { compile as compileNatively, usesOf } from "native";
import { level } from "./levels.js";
import { notes } from "./output.js";
import { stripTypes } from "./typescript/strip.js";

const OPTIONS = /^[ \t]*\/\/[ \t]*@options:(.*)$/gm;
const OPENING_FENCE = /^(\s*)(```+|~~~+)(?:[ \t]*[\w.+#-]+(?: +\w+=\S+)*(?=[ \t]*[\r\n])|(?:js|javascript|ts|typescript) )?/;
// `new Set<string>(items)` is also two comparisons.
const TYPE_ARGUMENTS = /[\w$]<([^\n;()]{1,200})>\(/g;
const MEANT_AS_TYPE = /\b(?:new |tools\.)[\w$]+<[^\n;()]{1,200}>\(/;

// QuickJS takes a bare `return` only before a line break, a semicolon or a brace.
const compile = (code) => compileNatively(`${code}\n`);

const blank = (text) => text.replace(/./g, " ");

function withoutFence(code) {
  const [opening, , fence] = OPENING_FENCE.exec(code) ?? [];
  if (!fence) return code;
  const body = code.slice(opening.length).trimEnd();
  if (!body.endsWith(fence)) throw new SyntaxError("The Markdown fence must close at the end. Send only the code");
  return blank(opening) + body.slice(0, -fence.length);
}

function compiles(code) {
  try {
    return Boolean(compileEither(code));
  } catch {
    return false;
  }
}

function parseOptions(json) {
  try {
    return JSON.parse(json);
  } catch (error) {
    throw new SyntaxError(`The @options line is not JSON: ${error.message}`);
  }
}

// Gives the bare code, and its options if it has any.
export function unwrap(source) {
  let code = source.replace(/^\uFEFF?(#!.*)?/, "");
  if (code.includes("```") || code.includes("~~~")) code = withoutFence(code).replace(/^(\s*)#!.*/, "$1");
  if (!code.includes("@options:")) return { code };
  const [first] = code.matchAll(OPTIONS);
  const leads = first && !code.slice(0, first.index).trim();
  if (leads) code = withoutFence(code.slice(0, first.index) + code.slice(first.index + first[0].length));
  // Only a parser can tell a comment from the same text in a template string: broken there, the code still compiles.
  if (code.includes("@options:") && !compiles(code.replace(OPTIONS, "@@$&")) && compiles(code)) {
    throw new SyntaxError("The @options line must be the script's first line");
  }
  return { code, options: leads ? parseOptions(first[1]) : undefined };
}

// As JavaScript, such code could only throw a ReferenceError.
function comparesWithAType(code, [script]) {
  const isUnbound = (name) => !(name in globalThis) && usesOf(script, name).length > 0;
  if (!code.includes(">(")) return false;
  const names = [...code.matchAll(TYPE_ARGUMENTS)].flatMap(([, types]) => types.match(/[\w$]+/g) ?? []);
  if ([...new Set(names)].some(isUnbound)) return true;
  const [suspect] = MEANT_AS_TYPE.exec(code) ?? [];
  if (suspect && stripTypes(code, level()).code !== code) {
    notes.push(`JavaScript read ${suspect} as comparisons. Drop the type.`);
  }
  return false;
}

// Gives the script's function, and how it ends. Types are looked for only where it cannot be JavaScript.
export function compileEither(code) {
  let compiled, fault;
  try {
    compiled = compile(code);
    if (!comparesWithAType(code, compiled)) return compiled;
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    fault = error;
  }
  const stripped = stripTypes(code, level());
  if (compiled && !stripped.isWhole) return compiled;
  // Even if types went only in part, this finds the real fault and not the first type.
  const fromTypeScript = compile(stripped.code);
  if (stripped.isWhole) return fromTypeScript;
  throw fault;
}
