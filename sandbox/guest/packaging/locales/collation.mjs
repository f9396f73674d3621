// The order of characters in a language. prelude/locale/collator.js reads it.

const range = (first, last) => Array.from({ length: last - first + 1 }, (_, at) => String.fromCodePoint(first + at));
const CHARACTERS = [
  [0x9, 0xd], // white space
  [0x20, 0x24f], // Latin
  [0x250, 0x2ff],
  [0x370, 0x4ff], // Greek and Cyrillic
  [0x5d0, 0x5ea], // Hebrew
  [0x621, 0x64a], // Arabic
  [0x1100, 0x11ff], // the parts of Hangul syllables
  [0x2000, 0x2bff], // punctuation and symbols
  [0x3000, 0x3002],
  [0x1f1e6, 0x1f1ff], // emoji
  [0x1f300, 0x1faff],
]
  .flatMap(([first, last]) => range(first, last))
  .filter((character) => /[^\p{Cn}\p{M}]/u.test(character));
const MARKS = range(0x300, 0x33f);
// These sort as several characters. U+FFFF stands for an accent that follows all others.
const LIGATURES = {
  ß: "s\uffffs",
  æ: "a\uffffe",
  Æ: "A\uffffE",
  œ: "o\uffffe",
  Œ: "O\uffffE",
  "…": "\u2024\u2024\u2024",
};

// Splits sorted text wherever the collator sees a difference.
function groupsOf(sorted, { compare }) {
  const groups = [];
  for (const text of sorted) {
    if (groups.length && !compare(groups.at(-1)[0], text)) groups.at(-1).push(text);
    else groups.push([text]);
  }
  return groups;
}

export function collationFacts(language) {
  const [base, accent, variant] = ["base", "accent", "variant"].map(
    (sensitivity) => new Intl.Collator(language, { sensitivity }),
  );
  const isPlain = (character) => character.normalize("NFD") === character;
  // Such as й, and å in Swedish.
  const isOwnLetter = (character) => {
    const parts = [...character.normalize("NFD")];
    return parts.length === 2 && parts.join("").normalize() === character && base.compare(character, parts[0]) !== 0;
  };
  const ignored = CHARACTERS.filter((character) => !variant.compare(character, ""));
  const sorted = CHARACTERS.filter(
    (character) => base.compare(character, "") && (isPlain(character) || isOwnLetter(character)),
  );
  const marks = MARKS.map((mark) => `x${mark}`)
    .filter((text) => accent.compare(text, "x"))
    .sort(accent.compare);
  const [letters, spellings] = [[], { ...LIGATURES }];
  for (const group of groupsOf(sorted.sort(variant.compare), base)) {
    // U+FFFF follows all else, so this tells a character that sorts as several, such as ½.
    if (letters.length && base.compare(group[0], `${letters.at(-1)[0][0][0]}\uffff`) < 0) continue;
    const [plain, ...accented] = groupsOf(group, accent).map((cases) => groupsOf(cases, variant));
    const own = accented.filter((cases) => {
      const spelled = cases.flat().map((character) => {
        const candidates = plain.flatMap(([letter]) => MARKS.map((mark) => letter + mark));
        return [character, candidates.find((candidate) => !variant.compare(candidate, character))];
      });
      Object.assign(spellings, Object.fromEntries(spelled.filter(([, spelling]) => spelling)));
      // Such as ð, and ü in Swedish. They follow the plain letter with any accent.
      return !spelled[0][1] && accent.compare(cases[0][0], plain[0][0] + marks.at(-1)[1]) > 0;
    });
    letters.push([plain, ...own]);
  }
  const loose = new Intl.Collator(language, { ignorePunctuation: true });
  // U+0001 comes before each letter, U+0002 before each of its variants, and U+0003 between equals.
  const order = letters.map((accents) =>
    accents.map((cases) => cases.map((same) => same.join("\x03")).join("")).join("\x02"),
  );
  return [
    `collation/${language}`,
    {
      order: `\x01${order.join("\x01")}`,
      lastPunctuation: letters.findLast(([[[character]]]) => !loose.compare(character, ""))[0][0][0],
      marks: groupsOf(marks, accent).map((same) => same.join("").replaceAll("x", "")),
      ignored: [...ignored, "\ufe0f", "\ufeff"].join(""),
      spellings,
    },
  ];
}

// The Chinese characters in their order, as runs of [first code point, count].
export function hanFacts() {
  const runs = [];
  for (const character of range(0x4e00, 0x9fff).sort(new Intl.Collator("en").compare)) {
    const [code, last] = [character.codePointAt(0), runs.at(-1)];
    if (last && last[0] + last[1] === code) last[1]++;
    else runs.push([code, 1]);
  }
  return ["collation/han", runs];
}
