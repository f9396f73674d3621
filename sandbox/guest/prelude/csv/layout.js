// Rows that have as many cells as the others, and yet are no data: a title, a row of units, a total.

import { notes } from "../output.js";
import { excerpt } from "./arguments.js";
import { skipAdvice } from "./dialect.js";
import { faultAt, lineOf, sample } from "./records.js";

const NUMBER = /^\s*[-+]?\d[\d.,]*\s*$/;
const NO_VALUE = /^\s*(n\/?a|nan|null|none|nil|unknown|missing|inf|infinity|\?|\.|\\N)?\s*$/i;
const TOTAL = /^\s*((grand |sub)?totals?|sum|summe|gesamt)\s*:?\s*$/i;

// Tells the model of a doubt that is too slight to stop the script. A loop over many files tells of a few.
export function noteDoubt(doubt) {
  const note = `CSV.parse: ${doubt}.`;
  if (!notes.includes(note) && notes.filter((other) => other.startsWith("CSV.parse: ")).length < 3) notes.push(note);
}

const isName = (cell) => /^\s*[A-Za-z\u00C0-\uFFFF]/.test(cell) && !NO_VALUE.test(cell);

function standsAboveNumbers({ cells }, rest) {
  const isLabel = (cell) => !/\d/.test(cell) && !NO_VALUE.test(cell);
  return cells.some((cell, column) => isLabel(cell) && rest.every((record) => NUMBER.test(record.cells[column])));
}

// Throws if the first row looks like the header, and so the line above it like a title.
export function checkNoTitle(text, header, dialect) {
  const records = sample(text, header.end, dialect);
  const [first, ...rest] = records;
  if (!rest.length) return;
  const breaksBetween = (a, b) => lineOf(text, b.start) - lineOf(text, a.end);
  const standsApart = breaksBetween(header, first) > breaksBetween(first, rest[0]);
  const isOneColumn = header.cells.length === 1;
  const labelsNumbers = (standsApart || rest.length > 2) && standsAboveNumbers(first, rest);
  const isComment = ({ cells }) => isOneColumn && cells[0].startsWith("# ");
  let likelier = first.cells.every(isName) && (labelsNumbers || (standsApart && isOneColumn)) && first;
  if (isComment(header)) likelier = records.find((record) => !isComment(record));
  if (likelier) {
    throw faultAt(text, header.start, "may be a title", skipAdvice(text, likelier), "If it is the header, pass {skip: 0}");
  }
  if (labelsNumbers && !first.cells.some((cell) => NUMBER.test(cell))) {
    noteDoubt(`the first row, on line ${lineOf(text, first.start)}, has text above numbers, as a row of units does`);
  } else if (isOneColumn && !first.cells[0] && header.cells[0].includes(" ")) {
    noteDoubt(`${excerpt(header.cells[0])} stands above an empty row, as a title does. ${skipAdvice(text, rest[0])}`);
  }
}

export function noteTotal(rows) {
  const label = rows.length > 2 && Object.values(rows.at(-1)).find((cell) => TOTAL.test(cell));
  if (label && !Object.values(rows.at(-2)).includes(label)) {
    noteDoubt(`the last row says ${excerpt(label)}. If it adds up the others, leave it out with .slice(0, -1)`);
  }
}
