// A URL's host. Each function gives undefined for text that is not valid.

import { level } from "../levels.js";
import { nameToAscii } from "./idna.js";
import { decode, encodeOpaque } from "./percent.js";
import { toPunycode } from "./punycode.js";

function ipv4Number(text) {
  if (/^0x[\da-f]*$/.test(text)) return parseInt(text.slice(2) || "0", 16);
  return /^0[0-7]*$/.test(text) ? parseInt(text, 8) : /^[1-9]\d*$/.test(text) ? Number(text) : NaN;
}

function ipv4(labels) {
  const numbers = labels.map(ipv4Number);
  const last = numbers.pop();
  if (numbers.length > 3 || !numbers.every((number) => number < 256) || !(last < 256 ** (4 - numbers.length))) return;
  const address = numbers.reduce((sum, number, index) => sum + number * 256 ** (3 - index), last);
  return [24, 16, 8, 0].map((shift) => (address >>> shift) & 255).join(".");
}

function ipv6(text) {
  const hexadecimal = text.replace(/(?<=:)(?:(?:0|[1-9]\d{0,2})\.){3}(?:0|[1-9]\d{0,2})$/, (dotted) => {
    const bytes = dotted.split(".").map(Number);
    return bytes.some((byte) => byte > 255) ? dotted : Uint8Array.from(bytes).toHex().replace(/..../, "$&:");
  });
  const halves = hexadecimal.split("::").map((half) => (half ? half.split(":") : []));
  const missing = 8 - halves.flat().length;
  const isComplete = halves.length === 1 ? missing === 0 : halves.length === 2 && missing > 0;
  if (!isComplete || !halves.flat().every((piece) => /^[\da-f]{1,4}$/i.test(piece))) return;
  const pieces = [...halves[0], ...Array(missing).fill("0"), ...(halves[1] ?? [])];
  const full = pieces.map((piece) => parseInt(piece, 16).toString(16)).join(":");
  const [longest] = [...full.matchAll(/(?:^|:)0(?::0)+(?::|$)/g)].sort(
    (a, b) => b[0].split("0").length - a[0].split("0").length,
  );
  return `[${longest ? `${full.slice(0, longest.index)}::${full.slice(longest.index + longest[0].length)}` : full}]`;
}

// How level 1 read a name. It gives the wrong host for a few, which a replay must get again.
function normalisedName(text) {
  const visible = text.replace(/[\u00AD\u200B\u2060\uFEFF]|[\uFE00-\uFE0F]/g, "").normalize("NFKC");
  const mapped = Array.from(visible, (character) => character.toLowerCase()).join("").replaceAll("。", ".");
  if (/[\p{C}\p{Z}\uFFFD#%/:<>?@[\\\]^|]|(?:^|\.)\p{M}/u.test(mapped)) return;
  return mapped.replace(/[^.]+/g, (label) => (/\P{ASCII}/u.test(label) ? toPunycode(label.normalize()) : label));
}

function domain(text) {
  const name = level() > 1 ? nameToAscii(text) : normalisedName(text);
  if (!name || /[^!-~]|[#%/:<>?@[\\\]^|]/.test(name)) return;
  const labels = name.replace(/\.$/, "").split(".");
  return /^(\d+|0x[\da-f]*)$/.test(labels.at(-1)) ? ipv4(labels) : name;
}

export function parseHost(text, isSpecial) {
  if (text.startsWith("[")) return text.endsWith("]") ? ipv6(text.slice(1, -1)) : undefined;
  if (isSpecial) return domain(decode(text));
  return text.includes("\0") || /[ #/:<>?@[\\\]^|]/.test(text) ? undefined : encodeOpaque(text);
}
