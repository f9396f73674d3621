// `require` and `import`, of the modules that the host grants and no others.

import { data, loadModule } from "native";
import { defineGlobals } from "./globals.js";
import { Slot } from "./slots.js";
import { compileEither } from "./source.js";

const SHOWN_EXPORTS = 40;
// An `import` statement, with its clause, its quote and the module's name.
const IMPORT = /\bimport\b(?![.(])\s*(?:((?:[\w$\s,*]|\{[^{}]{0,4000}\}){1,200}?)\bfrom\s*)?(["'])([^"'\n]*)\2(?:[ \t]*;)?/g;

// What the script has loaded, by name.
const loaded = { __proto__: null };

const grantedNames = () => data(Slot.modules) ?? [];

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

function require(specifier) {
  const name = `${specifier}`;
  if (name in loaded) return loaded[name].exports;
  const granted = grantedNames();
  if (!granted.includes(name)) {
    const what = granted.length ? `the only modules here are ${granted.join(", ")}` : "scripts have no modules";
    throw new ReferenceError(`Cannot import ${name.slice(0, 100)}: ${what}. Use \`tools\` to reach the outside`);
  }
  // Known before it is evaluated, in case two modules require each other.
  const module = (loaded[name] = { exports: {} });
  try {
    evaluate(`module ${granted.indexOf(name)}`, `${name} (module)`, module);
  } catch (error) {
    delete loaded[name];
    if (!(error instanceof Error) || error instanceof InternalError) throw error;
    const line = error.stack?.match(/\(module\):(\d+)/)?.[1];
    throw new Error(`The module ${name} failed to load${line ? ` at its line ${line}` : ""}: ${error}`, { cause: error });
  }
  return module.exports;
}

// What `import` sees. A module with no default export is its own, since a model cannot know which build it has.
export function membersOf(name) {
  const exports = require(name);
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
  const names = Object.keys(members).filter((key) => key !== "default");
  const shown = names.length ? names.slice(0, SHOWN_EXPORTS).join(", ") : "only a default one";
  throw new SyntaxError(`The module ${name} has no export ${missing}. It has ${shown}`);
};

// `a, {b as c}` gives `const {default: a, b: c} = …`. What imports only types gives nothing.
function asDeclaration(clause, name) {
  const bare = clause.replace(/\/\/.*|\/\*.*?\*\//g, "").trim();
  if (/^type\s+[\w${*]/.test(bare)) return "";
  const [, first, whole, listed = ""] = /^([\w$]+)?[\s,]*(?:\*\s*as\s+([\w$]+)|\{(.*)\})?/s.exec(bare);
  const specifiers = listed.split(",").map((one) => one.trim());
  const pairs = specifiers.filter((one) => one && !/^type\s+(?!as\s+[\w$]+$)/.test(one)).map((one) => one.split(/\s+as\s+/));
  if (first) pairs.push(["default", first]);
  const members = `globalThis.require.members(${JSON.stringify(name)}, ${JSON.stringify(pairs.map(([key]) => key))})`;
  const pattern = pairs.map(([key, alias = key]) => `${key}: ${alias}`).join(", ");
  return whole ? `const ${whole} = ${members}, {${pattern}} = ${whole};` : `const {${pattern}} = ${members};`;
}

const lineBreaksIn = (text) => text.replace(/[^\n]/g, "");

// Gives the code with the `import` statement that is on this line made a declaration, or nothing if there is none.
function withoutImportAt(code, line) {
  for (const { 0: statement, 1: clause = "", 3: name, index } of code.matchAll(IMPORT)) {
    const first = lineBreaksIn(code.slice(0, index)).length + 1;
    if (first > line) return undefined;
    if (first + lineBreaksIn(statement).length < line) continue;
    const declaration = asDeclaration(clause, name) + lineBreaksIn(statement);
    return code.slice(0, index) + declaration + code.slice(index + statement.length);
  }
}

// Compiles a script that may import, and defines `require` if there is anything to import. A script is a function's
// body, so an `import` statement is a syntax error. That tells it from the same words in a string.
export function compileWithImports(source) {
  if (!grantedNames().length) return compileEither(source);
  defineGlobals({ require });
  for (let code = source; ; ) {
    try {
      return compileEither(code);
    } catch (error) {
      const line = error instanceof SyntaxError && /codemode\.js:(\d+)/.exec(error.stack)?.[1];
      code = line && withoutImportAt(code, Number(line));
      if (!code) throw error;
    }
  }
}
