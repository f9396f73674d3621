// International host names, after UTS 46. QuickJS's Unicode properties stand in for its tables, and a name that they
// cannot settle is refused, since another host is worse than none.

import { fromPunycode, toPunycode } from "./punycode.js";

// Compiled, a property is a table of its ranges. So no VM holds one until it meets such a name.
function lazily(source, flags = "") {
  let pattern;
  return () => (pattern ??= new RegExp(source, `${flags}u`));
}

const { raw } = String;

const IGNORED = lazily(
  raw`[\xAD\u034F\u115F\u1160\u17B4\u17B5\u180B-\u180F\u200B\u2060-\u2064\u206A-\u206F\u3164\uFE00-\uFE0F\uFEFF\uFFA0` +
    raw`\u{1BCA0}-\u{1BCA3}\u{1D173}-\u{1D17A}\u{E0100}-\u{E01EF}]`,
  "g",
);
// Case folding would change the first two, and drop the joiners.
const FOLDED = raw`(?![ßς\u200C\u200D])\p{Changes_When_NFKC_Casefolded}`;
const MAPPED = lazily(FOLDED, "g");
const INVALID = lazily(raw`${FOLDED}|(?![\u200C\u200D])[\p{C}\p{Z}\u2FF0-\u2FFF\u3002\u31EF\uFFFC\uFFFD]|^\p{M}|^xn--`);
// Marks and composed letters from Unicode 14 on, which Node's parser does not normalise.
const RECENT = lazily(
  raw`[\u0C3C\u1715\u1AC1-\u1AFF\u1DFA\u{105C0}-\u{105FF}\u{11070}\u{11380}-\u{113FF}\u{11F00}-\u{11F5F}` +
    raw`\u{16100}-\u{1613F}\u{16D40}-\u{16D7F}\u{1E08F}\u{1E2AE}\u{1E4EC}-\u{1E4EF}\u{1E5EE}\u{1E5EF}\u{1E6E3}-\u{1E6F5}]`,
);

// A joiner may follow an Indic virama, and a non-joiner may also part two Arabic letters that would join.
const VIRAMA = raw`[\u094D\u09CD\u0A4D\u0ACD\u0B4D\u0BCD\u0C4D\u0CCD\u0D4D\u0DCA]`;
const JOINS_NEXT = raw`\u0626\u0628\u062A-\u062E\u0633-\u063F\u0641-\u0647\u0649\u064A\u067E\u0686\u06A9\u06AF\u06CC`;
const JOINS_PREVIOUS = raw`${JOINS_NEXT}\u0622-\u0632\u0648\u0698`;
const STRAY_JOINER = lazily(raw`(?<!${VIRAMA})(?:\u200D|(?<![${JOINS_NEXT}])\u200C|\u200C(?![${JOINS_PREVIOUS}]))`);

// RFC 5893, for Hebrew, Arabic, Syriac, Thaana and N'Ko. A label cannot hold both kinds of digit.
const RIGHT_TO_LEFT = lazily(raw`[\u0590-\u08FF\uFB1D-\uFDFF\uFE70-\uFEFF\u{10800}-\u{10FFF}\u{1E800}-\u{1EFFF}]`);
const LETTERS =
  raw`\u05D0-\u05EA\u05EF-\u05F4\u0620-\u064A\u066E\u066F\u0671-\u06D3\u06D5\u06EE\u06EF\u06FA-\u06FF` +
  raw`\u0710\u0712-\u072F\u074D-\u07A5\u07B1\u07C0-\u07EA\u08A0-\u08B4\u08B6-\u08C7`;
const MARKS = raw`\u0591-\u05BD\u05BF\u05C1\u05C2\u05C7\u064B-\u065F\u0670\u0711\u0730-\u074A\u07A6-\u07B0\u07EB-\u07F3`;
const withDigits = (digits) => raw`(?:[${LETTERS}${MARKS}${digits}\u200C_\-]*[${LETTERS}${digits}])?`;
const SOUND_RIGHT_TO_LEFT = lazily(
  raw`^[${LETTERS}](?:${withDigits(raw`\d\u06F0-\u06F9`)}|${withDigits(raw`\u0660-\u0669`)})[${MARKS}]*$`,
);

function mapCharacter(character) {
  if (character === "ẞ") return "ß";
  const plain = character.normalize("NFKC");
  // As in `⒈`, which would add a label. A space is refused later.
  if (character !== "．" && character !== "｡" && /[.。]/.test(plain)) return " ";
  return plain.toLowerCase().replaceAll("ς", "σ");
}

function isValid(label) {
  if (INVALID().test(label) || RECENT().test(label) || STRAY_JOINER().test(label)) return false;
  return !RIGHT_TO_LEFT().test(label) || SOUND_RIGHT_TO_LEFT().test(label);
}

function labelToAscii(label) {
  if (/\P{ASCII}/u.test(label)) return isValid(label) ? toPunycode(label) : undefined;
  if (!label.startsWith("xn--")) return label;
  const decoded = fromPunycode(label);
  return decoded && isValid(decoded) && toPunycode(decoded.normalize()) === label ? label : undefined;
}

const mapped = (name) => name.replace(IGNORED(), "").replace(MAPPED(), mapCharacter).normalize().replaceAll("。", ".");

// Gives undefined for a name that is refused. The caller checks which ASCII characters the result holds.
export function nameToAscii(name) {
  if (!/[^ -~]|xn--/i.test(name)) return name.toLowerCase();
  const labels = mapped(name).split(".").map(labelToAscii);
  return labels.includes(undefined) ? undefined : labels.join(".");
}
