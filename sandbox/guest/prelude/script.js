// From source text to a running script.

import { check, data, evaluate, launch, request, usesOf } from "native";
import { Slot } from "./host.js";

// The script starts on the wrapper's line, so that its line numbers stay true.
export const WRAPPER = "(async () => {";
const wrap = (code) => `${WRAPPER}${code}\n})`;

const OPTIONS = /^[ \t]*\/\/[ \t]*@options:(.*)$/gm;

function compiles(code) {
  try {
    check(wrap(code));
    return true;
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

// Only a parser can tell a comment from the same text in a template string: broken there, the code still compiles.
function refuseLateOptions(code) {
  if (!compiles(code.replace(OPTIONS, "@@$&")) && compiles(code)) {
    throw new SyntaxError("The @options line must be the script's first line");
  }
}

export async function start(source) {
  let code = source.replace(/^\uFEFF?(#!.*)?/, "");
  if (code.includes("@options:")) {
    const [first] = code.matchAll(OPTIONS);
    const leads = first && !code.slice(0, first.index).trim();
    if (leads) code = code.slice(0, first.index) + code.slice(first.index + first[0].length);
    refuseLateOptions(code);
    if (leads) await request("options", parseOptions(first[1]), "the @options line");
  }
  if (!code.trim()) throw new SyntaxError("The script is empty");
  launch(data(Slot.inspection) ? usesOf(wrap(code), "tools") : evaluate(wrap(code))());
}
