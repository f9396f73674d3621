// Fills each [template, typed] pair on standard input with Pi's own code.

import { readFileSync } from "node:fs";
import {
  parseCommandArgs,
  substituteArgs,
} from "./node_modules/@earendil-works/pi-coding-agent/dist/core/prompt-templates.js";

const pairs = JSON.parse(readFileSync(0, "utf-8"));
console.log(JSON.stringify(pairs.map(([template, typed]) => substituteArgs(template, parseCommandArgs(typed)))));
