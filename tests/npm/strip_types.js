// Runs the prelude's type remover over installed packages. Their TypeScript must come out as Node makes it, and their
// JavaScript as it went in.

import { globSync, readFileSync } from "node:fs";
import { stripTypeScriptTypes } from "node:module";
import { join } from "node:path";
import { stripTypes } from "../../sandbox/guest/prelude/typescript/strip.js";

// A script has no modules.
const MODULE_LINES = /^(import|export)( type)?\s*(\w+,?\s*)?(\{[^}]*\}|\*( as \w+)?|\w+)?\s*(from\s*)?("[^"]+"|'[^']+'|(?<=\})(?=;|$));?|^#!.*/gm;
const essence = (code) => code.split("\n").map((line) => line.replace(/[\s;()]/g, "")).join("\n");

const report = { typescript: 0, javascript: 0, different: [] };
const modules = join(import.meta.dirname, "node_modules");
for (const path of globSync(["zod/src/**/*.ts", "{zod,express,hono,undici}/**/*.js"], { cwd: modules })) {
  const source = readFileSync(join(modules, path), "utf8").replace(MODULE_LINES, "");
  const isTyped = path.endsWith(".ts");
  let expected = source;
  try {
    if (isTyped) expected = stripTypeScriptTypes(source);
  } catch {
    continue; // Node refuses enums and parameter properties.
  }
  if (isTyped && /^\s*(export )?namespace /m.test(source)) continue;
  const { code, isWhole } = stripTypes(source);
  report[isTyped ? "typescript" : "javascript"]++;
  if (!isWhole || essence(code) !== essence(expected)) report.different.push(path);
}
console.log(JSON.stringify(report));
