// Text that is not CSV, or was decoded wrongly. It would be read without a fault, as nonsense.

import { noteDoubt } from "./layout.js";
import { faultAt, lineOf } from "./records.js";

// The byte order mark of UTF-8, read as Latin-1.
export const MISREAD_MARK = "ï»¿";
const OTHER_FORMATS = [
  [/^\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|^\s*\[\s*(\[\s*["\d]|"|\]\s*$)/, "is JSON, not CSV. Use JSON.parse()"],
  [/^\s*(```|~~~)/, "opens a Markdown fence. Pass only the text within it"],
  [/^\s*<(!doctype|html|\?xml)/i, "is HTML or XML, not CSV"],
  [/^\s*[^|\n]*\|.*\r?\n[ |:]*--[ :-]*\|[ |:-]*(\r?\n|$)/, "begins a Markdown table, not CSV"],
];

const decodeAs = (encoding) => `Read the file as bytes, and use new TextDecoder("${encoding}").decode(bytes)`;

export function checkDecoding(text, start) {
  const head = text.slice(0, 1 << 16);
  if (head.startsWith("PK\x03\x04")) throw faultAt(text, 0, "begins a workbook or another ZIP file, not CSV");
  if (/^(ÿþ|þÿ)|\0[^\0]\0[^\0]\0|^\uFFFD\uFFFD[^]?\0/.test(head.slice(0, 200))) {
    const order = /^(þÿ|(\uFFFD\uFFFD)?\0)/.test(head) ? "be" : "le";
    throw faultAt(text, 0, "is UTF-16 that was decoded as something else", decodeAs(`utf-16${order}`));
  }
  if (head.startsWith(MISREAD_MARK) && /[^\s -~]/.test(text.slice(MISREAD_MARK.length))) {
    throw faultAt(text, 0, "is UTF-8 that was decoded as Latin-1", decodeAs("utf-8"));
  }
  const lost = text.indexOf("\uFFFD", start);
  if (lost >= 0) {
    const fault = "has U+FFFD in place of a character that was lost, as when a file is not UTF-8";
    throw faultAt(text, lost, fault, decodeAs("windows-1252"), 'To do without it, use text.replaceAll("\\uFFFD", "?")');
  }
  // Files are also saved with such damage, and then no other decoding helps.
  const garbled = /Ã[\xA1-\xBF]|â€/.exec(head);
  if (garbled) noteDoubt(`line ${lineOf(text, garbled.index)} has "${garbled[0]}", as UTF-8 does if decoded as Latin-1`);
}

export function checkFormat(text, start) {
  const head = text.slice(start, start + 1000);
  const [, fault] = OTHER_FORMATS.find(([pattern]) => pattern.test(head)) ?? [];
  if (fault) throw faultAt(text, start, fault, "To read it as CSV all the same, pass a `delimiter`");
}
