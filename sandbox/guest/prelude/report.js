// What the host is told when a script ends.

import { show } from "./output.js";
import { WRAPPER } from "./script.js";
import { writes } from "./store.js";

const MAX_MESSAGE = 16 * 1024;

// Keeps the script's own frames, with columns as in its source.
function scriptFrames(stack) {
  return stack
    .split("\n")
    .filter((frame) => frame.includes("codemode.js:"))
    .map((frame) => frame.replace(/(codemode\.js:1:)(\d+)/, (_, at, n) => at + Math.max(1, n - WRAPPER.length)))
    .join("\n");
}

function describe(thrown) {
  try {
    const stack = typeof thrown?.stack === "string" ? scriptFrames(thrown.stack) : "";
    return { message: show(thrown).slice(0, MAX_MESSAGE), stack: stack.slice(0, MAX_MESSAGE) };
  } catch {
    return { message: "The script threw a value that cannot be read", stack: "" };
  }
}

export function conclude(failed, error, rejections) {
  const unhandled = [];
  for (let index = 0; index < rejections.length; index++) unhandled[index] = describe(rejections[index]);
  return failed ? { error: describe(error), unhandled } : { writes, unhandled };
}
