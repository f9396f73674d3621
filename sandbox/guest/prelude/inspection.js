// What `toolweave check` learns of a compiled script, which does not run.

import { callsOf, usesOf } from "native";
import { isToolPath } from "./host.js";

// Each of these could lead to `tools`.
const WAYS_AROUND = ["globalThis", "eval", "Function", "require"];

// Whether code that cannot be followed may put something else in the place of `tools`.
const mayReplaceTools = (script) =>
  usesOf(script, "globalThis").some((use) => use.length === 1) ||
  ["eval", "Function"].some((name) => usesOf(script, name).length > 0);

// Gives each use of `tools` as [line, ...names], and each call as [use, sketch of its arguments].
export function inspect(script, code) {
  const indirect = WAYS_AROUND.flatMap((name) => usesOf(script, name)).map(([line]) => [line]);
  // An object that a spread gives a `toJSON` is sent as whatever that returns.
  const spreadsArePlain = !code.includes("toJSON") && !/\b(?:import|require)\b/.test(code);
  const calls = mayReplaceTools(script) ? [] : callsOf(script, "tools", spreadsArePlain);
  return {
    uses: [...usesOf(script, "tools"), ...indirect],
    calls: calls.filter(([use]) => isToolPath(use.slice(1))),
  };
}
