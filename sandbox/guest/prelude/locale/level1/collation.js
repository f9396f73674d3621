// English order for Latin text: letters first, then accents, then case.

import { checkOptions } from "./options.js";

// The order of the Unicode collation algorithm.
const BASES = "\t\n\r _-–—,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$0123456789abcdefghijklmnopqrstuvwxyz";
const ACCENTS = "\u0301\u0300\u0306\u0302\u030C\u030A\u0308\u030B\u0303\u0307\u0327\u0328\u0304";
const LEVELS = { base: [0], accent: [0, 1], case: [0, 2], variant: [0, 1, 2] };
const KNOWN = { numeric: [true, false], sensitivity: Object.keys(LEVELS), usage: ["sort"] };
const ADVICE = "Compare with < and >, or pass no locale";

// The weights of the text at each level.
function weigh(text, isNumeric) {
  const [bases, accents, cases] = [[], [], []];
  for (const piece of text.normalize("NFD").replace(/[‘’]/g, "'").match(isNumeric ? /\d+|[^]/gu : /[^]/gu) ?? []) {
    const lower = piece.toLowerCase();
    if (ACCENTS.includes(piece)) {
      accents.push(1 + ACCENTS.indexOf(piece));
      continue;
    }
    if (isNumeric && /\d/.test(piece)) bases.push(BASES.indexOf("0"), BigInt(piece));
    else if (BASES.includes(lower)) bases.push(BASES.indexOf(lower));
    else throw new RangeError(`localeCompare() cannot order "${piece}" by a locale here. ${ADVICE}`);
    accents.push(0);
    cases.push(Number(lower !== piece));
  }
  return [bases, accents, cases];
}

function compare(left, right) {
  const at = left.findIndex((weight, index) => weight !== right[index]);
  if (at < 0) return left.length < right.length ? -1 : 0;
  return left[at] < right[at] ? -1 : 1;
}

export function collate(left, right, options) {
  checkOptions("localeCompare", options, KNOWN, ADVICE);
  const [a, b] = [weigh(left, options.numeric), weigh(right, options.numeric)];
  return LEVELS[options.sensitivity ?? "variant"].reduce((order, level) => order || compare(a[level], b[level]), 0);
}
