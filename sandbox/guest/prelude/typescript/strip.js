// TypeScript to JavaScript, with every line where it was. It runs in the VM, under the script's own limits.

import { notArrows } from "./functions.js";
import { MISMATCH, edited, open, token } from "./scanner.js";
import { statement } from "./statements.js";

// Unless `isWhole`, types were removed only up to a syntax error.
export function stripTypes(source, level = Infinity) {
  notArrows.clear();
  open(source, level);
  try {
    while (token.kind !== "end") statement();
    return { code: edited(), isWhole: true };
  } catch (error) {
    if (error !== MISMATCH) throw error;
    return { code: edited(), isWhole: false };
  }
}
