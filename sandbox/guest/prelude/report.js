// What the host is told when a script ends.

import { withWrittenColumns } from "./modules.js";
import { notes } from "./output.js";
import { show } from "./showing.js";
import { withWrites } from "./store.js";

const MAX_MESSAGE = 16 * 1024;

const scriptFrames = (stack) => stack.match(/^.*codemode\.js:.*/gm)?.join("\n") ?? "";

function describe(thrown) {
  try {
    const stack = typeof thrown?.stack === "string" ? scriptFrames(thrown.stack).slice(0, MAX_MESSAGE) : "";
    return { message: show(thrown).slice(0, MAX_MESSAGE), stack: withWrittenColumns(stack) };
  } catch {
    return { message: "The script threw a value that cannot be read", stack: "" };
  }
}

export function conclude(failed, error, rejections) {
  const unhandled = [];
  for (let index = 0; index < rejections.length; index++) unhandled[index] = describe(rejections[index]);
  return failed ? { error: describe(error), unhandled, notes } : withWrites({ unhandled, notes });
}
