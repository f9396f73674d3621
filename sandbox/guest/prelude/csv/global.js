// The global `CSV`.

import { parse } from "./parse.js";
import { stringify } from "./stringify.js";

// Like those of `JSON`, these are no constructors.
export const CSV = {
  parse: (text, options) => parse(text, options),
  stringify: (rows, options) => stringify(rows, options),
};
