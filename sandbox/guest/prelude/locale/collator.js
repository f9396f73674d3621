// The order of text in a language: letters first, then accents, then case. packaging/locales/collation.mjs lists it.

import { fact, oneOf, readLocale, readOptions } from "./options.js";

const { fromCharCode } = String;
// A weight is one character of a sort key. The lowest parts the levels.
const [NO_ACCENT, LAST_ACCENT, FIRST_HAN] = ["\x01", 100, 0x4000];
// No word has more on one letter, and to try each of a long run would take quadratic time.
const MOST_ACCENTS = 8;
// Sorting compares each text many times, so keys are kept, until their texts come to this many characters.
const MOST_KEPT = 1 << 21;

function hanWeight(code) {
  let weight = FIRST_HAN;
  for (const [first, count] of fact("collation/han")) {
    if (code >= first && code < first + count) return weight + code - first;
    weight += count;
  }
  return undefined;
}

// Gives the weights of a character that is no accent, as {letter, accent, form, isUpper}, or undefined.
function letterWeights(character, { order }) {
  const at = character > "\x03" ? order.indexOf(character) : -1;
  if (at < 0) {
    const han = hanWeight(character.codePointAt(0));
    return han && { letter: fromCharCode(han), accent: NO_ACCENT, form: 0, isUpper: false };
  }
  const start = order.lastIndexOf("\x01", at);
  const variants = order.slice(start + 1, at).split("\x02");
  const earlier = [...variants.at(-1)];
  return {
    letter: fromCharCode(start + 1),
    accent: variants.length > 1 ? NO_ACCENT + fromCharCode(LAST_ACCENT + variants.length) : NO_ACCENT,
    form: earlier.length - 2 * earlier.filter((other) => other === "\x03").length,
    isUpper: /\p{Lu}/u.test(character.normalize("NFKD")),
  };
}

// Gives the weights of a character with its accents, which may sort as several letters.
function clusterWeights(cluster, facts) {
  let [base, ...marks] = cluster;
  // Such as å in Swedish, which is a letter of its own.
  const joined = marks.slice(0, MOST_ACCENTS).findIndex((mark, at) => {
    const letter = (base + mark).normalize();
    // An accent joins only if it may trade places with those before it.
    const isFree = [letter, ...marks.toSpliced(at, 1)].join("").normalize("NFD") === cluster;
    return letter.length === 1 && isFree && facts.order.includes(letter);
  });
  if (joined >= 0) base = (base + marks.splice(joined, 1)).normalize();
  const first = letterWeights(base, facts);
  const weights = first ? [first] : [];
  for (const character of [...(first ? "" : (facts.spellings[base] ?? base)), ...marks]) {
    const rank =
      character === "\uffff" && base !== character
        ? LAST_ACCENT
        : facts.marks.findIndex((same) => same.includes(character)) + 2;
    if (facts.ignored.includes(character) || /\p{Cc}/u.test(character)) continue;
    const found = rank > 1 ? { letter: "", accent: fromCharCode(rank) } : letterWeights(character, facts);
    if (!found) {
      throw new RangeError(
        `Cannot order "${character}" by a locale. Latin, Greek, Cyrillic, Hebrew, Arabic, Korean and Chinese letters ` +
          "are honoured. Use localeCompare() with no locale or options, which orders any text by code point",
      );
    }
    weights.push(found);
  }
  return weights;
}

// Gives a function from text to a key. Keys are in the same order by `<` as their texts are in the language.
function keyMaker(facts, { numeric, sensitivity, caseFirst, ignorePunctuation }) {
  const known = new Map();
  const [zero, lastPunctuation] = ["0", facts.lastPunctuation].map(
    (character) => letterWeights(character, facts).letter,
  );
  // Whole numbers come just before the digits.
  const number = fromCharCode(zero.charCodeAt(0) - 1);
  const pieces = numeric ? /\d+|[^]\p{M}*/gu : /[^]\p{M}*/gu;
  const [hasAccents, hasForms] = [sensitivity === "accent" || sensitivity === "variant", sensitivity === "variant"];

  // [letters, accents, cases and forms]
  function levelsOf(piece) {
    if (numeric && piece[0] >= "0" && piece[0] <= "9") {
      const digits = piece.replace(/^0+(?=\d)/, "");
      const last = sensitivity === "case" || hasForms ? fromCharCode(caseFirst === "upper" ? 129 : 1) : "";
      return [
        number + fromCharCode(1 + (digits.length >> 15), 1 + (digits.length & 0x7fff)) + digits,
        hasAccents ? NO_ACCENT : "",
        last,
      ];
    }
    const weights = clusterWeights(piece, facts);
    const levels = ["", "", ""];
    if (ignorePunctuation && weights[0]?.letter && weights[0].letter <= lastPunctuation) weights.length = 0;
    for (const { letter, accent, form, isUpper } of weights) {
      const isLate = caseFirst === "upper" ? !isUpper : isUpper && (caseFirst === "lower" || !hasForms);
      levels[0] += letter;
      if (hasAccents) levels[1] += accent;
      if (letter && (hasForms || sensitivity === "case")) levels[2] += fromCharCode(1 + 128 * isLate + hasForms * form);
    }
    known.set(piece, levels);
    return levels;
  }

  return (text) => {
    let [letters, accents, cases] = ["", "", ""];
    for (const piece of text.normalize("NFD").match(pieces) ?? []) {
      const levels = known.get(piece) ?? levelsOf(piece);
      letters += levels[0];
      accents += levels[1];
      cases += levels[2];
    }
    return [letters, accents, cases].join("\0");
  };
}

// Gives {compare, resolved}.
export function collator(locales, given) {
  const [tag, locale] = readLocale(locales);
  const options = readOptions(given, {
    usage: oneOf("sort"),
    collation: oneOf("default"),
    numeric: Boolean,
    caseFirst: oneOf("upper", "lower", "false"),
    sensitivity: oneOf("base", "accent", "case", "variant"),
    ignorePunctuation: Boolean,
  });
  const { sensitivity = "variant", ignorePunctuation = false, numeric = false, caseFirst = "false" } = options;
  const language = locale.slice(0, 2);
  // Regions share their language's order, and Node names none but this one.
  const name = tag.startsWith("en-US") ? locale : language;
  const settings = {
    locale: name,
    usage: "sort",
    sensitivity,
    ignorePunctuation,
    collation: "default",
    numeric,
    caseFirst,
  };
  const makeKey = keyMaker(fact(`collation/${language}`), settings);
  let [keys, kept] = [new Map(), 0];

  function newKey(text) {
    if ((kept += text.length + 8) > MOST_KEPT) [keys, kept] = [new Map(), text.length];
    const key = makeKey(text);
    keys.set(text, key);
    return key;
  }

  function compare(left, right) {
    const a = keys.get((left = `${left}`)) ?? newKey(left);
    const b = keys.get((right = `${right}`)) ?? newKey(right);
    return a < b ? -1 : Number(a > b);
  }

  return { compare, resolved: () => ({ ...settings }) };
}
