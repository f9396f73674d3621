// `require` and `import`, of the modules that the host grants and no others.

import { data, fromUtf8, loadModule, toUtf8 } from "native";
import { defineGlobals } from "./globals.js";
import { Slot } from "./slots.js";
import { compileEither } from "./source.js";

const SHOWN_EXPORTS = 40;
// An `import` statement, with its clause, its quote and the module's name.
const IMPORT = /^import\b\s*(?:((?:[\w$\s,*]|\{[^{}]*\}){1,200}?)\bfrom\s*)?(["'])([^"'\n]*)\2(?:[ \t]*;)?/;

// What the script has loaded, by name.
const loaded = { __proto__: null };
// How many modules are being evaluated.
let loading = 0;
// Each `import` statement that became a declaration of another length, the latest first.
const replacements = [];

// Only a parser can tell the two kinds apart.
function evaluate(blob, file, module) {
  let body;
  try {
    body = loadModule(blob, file, false);
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    module.exports = loadModule(blob, file, true);
    return;
  }
  const empty = module.exports;
  body.call(empty, empty, require, module);
  if (module.exports === empty && !Reflect.ownKeys(empty).length) {
    throw new TypeError("it exports nothing. Grant its ES or UMD build, and not one that sets a global");
  }
}

function exportsOf(name) {
  if (name in loaded) return loaded[name].exports;
  const granted = data(Slot.modules) ?? [];
  if (!granted.includes(name)) {
    const what = granted.length ? `the only modules here are ${granted.join(", ")}` : "scripts have no modules";
    const advice = loading ? "A granted module must be one self-contained bundle" : "Use `tools` to reach the outside";
    throw new ReferenceError(`Cannot import ${name.slice(0, 100)}: ${what}. ${advice}`);
  }
  // Known before it is evaluated, in case two modules require each other.
  const module = (loaded[name] = { exports: {} });
  try {
    loading++;
    evaluate(`module ${granted.indexOf(name)}`, `${name} (module)`, module);
  } catch (error) {
    delete loaded[name];
    if (!(error instanceof Error) || error instanceof InternalError) throw error;
    const line = error.stack?.match(/\(module\):(\d+)/)?.[1];
    throw new Error(`The module ${name} failed to load${line ? ` at its line ${line}` : ""}: ${error}`);
  } finally {
    loading--;
  }
  return module.exports;
}

// An ES module's default export stands for the whole, with the other exports as its members, as in a UMD build.
function require(specifier) {
  const name = `${specifier}`;
  const exports = exportsOf(name);
  if (exports?.[Symbol.toStringTag] !== "Module" || Object(exports.default) !== exports.default) return exports;
  const get = (main, key) => (typeof key === "string" && key in exports ? exports[key] : main[key]);
  return (loaded[name].whole ??= new Proxy(exports.default, { get }));
}

// What `import` sees. A module with no default export is its own, since a model cannot know which build it has.
export function membersOf(name) {
  const exports = exportsOf(name);
  const isEs = exports?.[Symbol.toStringTag] === "Module" || exports?.__esModule;
  const members = { __proto__: null, ...(Object(exports) === exports && exports) };
  if (!(isEs && "default" in exports)) members.default = exports;
  return members;
}

// What an `import` statement becomes a call of.
require.members = (name, wanted) => {
  const members = membersOf(name);
  const missing = wanted.find((key) => !(key in members));
  if (missing === undefined) return members;
  // Plain functions come before classes and constants.
  const rank = (key) => Number(typeof members[key] !== "function") + Number(!/^[a-z]/.test(key));
  const names = Object.keys(members).filter((key) => key !== "default");
  names.sort((first, second) => rank(first) - rank(second));
  const more = names.length > SHOWN_EXPORTS ? ` and ${names.length - SHOWN_EXPORTS} more` : "";
  const shown = names.slice(0, SHOWN_EXPORTS).join(", ") || "only a default one";
  throw new SyntaxError(`The module ${name} has no export ${missing}. It has ${shown}${more}`);
};

// `a, {b as c}` gives `const {default: a, b: c} = …`. What imports only types gives nothing.
function asDeclaration(clause, name) {
  const bare = clause.replace(/\/\/.*|\/\*.*?\*\//g, "").trim();
  if (/^type\s+[\w${*]/.test(bare)) return "";
  const [, first, whole, listed = ""] = /^([\w$]+)?[\s,]*(?:\*\s*as\s+([\w$]+)|\{(.*)\})?/s.exec(bare);
  const specifiers = listed.split(",").map((one) => one.trim());
  const values = specifiers.filter((one) => one && !/^type\s+(?!as\s+[\w$]+$)/.test(one));
  const pairs = values.map((one) => one.split(/\s+as\s+/));
  if (first) pairs.push(["default", first]);
  const members = `globalThis.require.members(${JSON.stringify(name)},${JSON.stringify(pairs.map(([key]) => key))})`;
  const pattern = pairs.map(([key, alias = key]) => `${key}: ${alias}`).join(", ");
  return whole ? `const ${whole} = ${members}, {${pattern}} = ${whole};` : `const {${pattern}} = ${members};`;
}

// Gives the code with the `import` statement at which an error lies made a declaration, or nothing if there is none.
function withoutImportAt(code, error) {
  const [, line, column] = /codemode\.js:(\d+):(\d+)/.exec(error.stack) ?? [];
  if (!line) return undefined;
  const lines = code.split("\n", line);
  // QuickJS counts columns in bytes.
  const [before] = fromUtf8(toUtf8(lines.pop()).subarray(0, column - 1), true);
  const at = lines.reduce((sum, earlier) => sum + earlier.length + 1, before.length);
  const start = [...code.matchAll(/\bimport\b/g)].findLast(({ index }) => index <= at)?.index ?? code.length;
  const [statement, clause = "", , name] = IMPORT.exec(code.slice(start)) ?? [];
  if (!statement || start + statement.length <= at) return undefined;
  const [firstLine] = statement.split("\n", 1);
  const declaration = asDeclaration(clause, name);
  const earlier = code.slice(0, start).split("\n");
  const [from, was, is] = [earlier.at(-1), firstLine, declaration].map((text) => toUtf8(text).length);
  replacements.unshift({ line: earlier.length, from: from + 1, was, is });
  const blankLines = statement.slice(firstLine.length).replace(/[^\n]/g, " ");
  return code.slice(0, start) + declaration + blankLines + code.slice(start + statement.length);
}

// Gives a stack with the columns of the script as it was written.
export const withWrittenColumns = (stack) =>
  stack.replace(/(?<=codemode\.js:)(\d+):(\d+)/g, (_, number, digits) => {
    let column = Number(digits);
    for (const { line, from, was, is } of replacements) {
      if (line === Number(number) && column > from) column = column < from + is ? from : column - is + was;
    }
    return `${number}:${column}`;
  });

// Compiles a script that may import, and defines `require`. A script is a function's body, so an `import` statement is
// a syntax error. That tells it from the same words in a string.
export function compileWithImports(source) {
  defineGlobals({ require });
  for (let code = source; ; ) {
    try {
      return compileEither(code);
    } catch (error) {
      code = error instanceof SyntaxError && withoutImportAt(code, error);
      if (!code) throw error;
    }
  }
}
