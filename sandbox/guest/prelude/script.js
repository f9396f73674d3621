// Starting a script, and finding the value of one that has no `return`.

import { data, encode, launch, request } from "native";
import { tools } from "./host.js";
import { inspect } from "./inspection.js";
import { undoAmendmentsAfter } from "./levels.js";
import { compileWithImports } from "./modules.js";
import { hasPrinted, notes } from "./output.js";
import { Slot } from "./slots.js";
import { compileEither, unwrap } from "./source.js";
import { grantTimers } from "./web/timers.js";

// A wrapper may expect to be handed what is global here.
function argumentsFor(entry) {
  const [, parameters = ""] = /^(?:async\b)?\s*(?:function\b[^(]*)?\(?((?:(?!=>)[^)])*)/.exec(`${entry}`);
  const { inputs } = globalThis;
  const byName = { __proto__: null, tools, inputs, input: inputs, args: inputs, params: inputs };
  if (parameters.trimStart().startsWith("{")) return [{ tools, inputs, ...inputs }];
  return parameters.split(",").map((name) => byName[name.trim()]);
}

const call = (entry) => (typeof entry === "function" ? entry(...argumentsFor(entry)) : entry);

// A last line may be there for its effect, so a value that cannot be sent fails nothing. A forgotten `await` does.
function lastValue(value) {
  if (hasPrinted) return undefined;
  try {
    encode(value, "the last expression");
    return value;
  } catch (error) {
    if (!(error instanceof TypeError) || error.message.includes("is a promise")) throw error;
    notes.push(error.message);
    return undefined;
  }
}

export async function start(source) {
  const olderLevel = data(Slot.level);
  if (olderLevel) undoAmendmentsAfter(olderLevel);
  const { code, options } = unwrap(source);
  if (options !== undefined) await request("options", options, "the @options line");
  if (!code.trim()) throw new SyntaxError("The script is empty");
  const [script, ending] = data(Slot.modules) ? compileWithImports(code) : compileEither(code);
  const mode = data(Slot.mode);
  if (mode === "inspection") return launch(inspect(script, code));
  if (mode === "timers") grantTimers();
  launch(ending === "return" ? script() : script().then(ending === "call" ? call : lastValue));
}
