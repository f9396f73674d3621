// A URL's host. Each function gives undefined for text that is not valid.

import { decode, encodeOpaque } from "./percent.js";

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

// RFC 3492.
function punycode(label) {
  const points = Array.from(label, (character) => character.codePointAt(0));
  const digit = (value) => "abcdefghijklmnopqrstuvwxyz0123456789"[value];
  const basic = label.replace(/\P{ASCII}/gu, "");
  let [result, done, last, delta, bias] = [basic && `${basic}-`, basic.length, 128, 0, 72];
  for (const wanted of new Set(points.filter((point) => point > 127).sort((a, b) => a - b))) {
    delta += (wanted - last) * (done + 1);
    for (const point of points) {
      if (point < wanted) delta++;
      if (point !== wanted) continue;
      let rest = delta;
      for (let k = 36, threshold; rest >= (threshold = Math.min(Math.max(k - bias, 1), 26)); k += 36) {
        result += digit(threshold + ((rest - threshold) % (36 - threshold)));
        rest = Math.floor((rest - threshold) / (36 - threshold));
      }
      result += digit(rest);
      delta = Math.floor(delta / (done === basic.length ? 700 : 2));
      delta += Math.floor(delta / ++done);
      for (bias = 0; delta > 455; bias += 36) delta = Math.floor(delta / 35);
      bias += Math.floor((36 * delta) / (delta + 38));
      delta = 0;
    }
    delta++;
    last = wanted + 1;
  }
  return `xn--${result}`;
}

// Normalising stands in for the tables of UTS 46.
function domain(text) {
  const visible = text.replace(/[\u00AD\u200B\u2060\uFEFF]|[\uFE00-\uFE0F]/g, "").normalize("NFKC");
  const mapped = Array.from(visible, (character) => character.toLowerCase()).join("").replaceAll("。", ".");
  if (!mapped || /[\p{C}\p{Z}\uFFFD#%/:<>?@[\\\]^|]|(?:^|\.)\p{M}/u.test(mapped)) return;
  const labels = mapped.split(".").map((label) => (/\P{ASCII}/u.test(label) ? punycode(label.normalize()) : label));
  const numbered = labels.at(-1) ? labels : labels.slice(0, -1);
  return /^(\d+|0x[\da-f]*)$/.test(numbered.at(-1)) ? ipv4(numbered) : labels.join(".");
}

export function parseHost(text, isSpecial) {
  if (text.startsWith("[")) return text.endsWith("]") ? ipv6(text.slice(1, -1)) : undefined;
  if (isSpecial) return domain(decode(text));
  return text.includes("\0") || /[ #/:<>?@[\\\]^|]/.test(text) ? undefined : encodeOpaque(text);
}
