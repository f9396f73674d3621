// `TextEncoder` and `TextDecoder`, after the WHATWG Encoding standard.

import { fromUtf8, toUtf8 } from "native";

const LABELS = [
  ["utf-8", /^(unicode-1-1-utf-8|unicode[12][01]utf8|utf-?8)$/],
  ["utf-16le", /^(utf-16(le)?|ucs-2|unicode)$/],
  ["utf-16be", /^utf-16be$/],
  ["windows-1252", /^((us-)?ascii|l(atin)?1|iso[-_]?8859-?1|(windows-|(x-)?cp)1252)$/],
];
// Where Windows-1252 differs from Latin-1: the bytes from 0x80 to 0x9F.
const WINDOWS = "€\x81‚ƒ„…†‡ˆ‰Š‹Œ\x8DŽ\x8F\x90‘’“”•–—˜™š›œ\x9DžŸ";
const PIECE = 8192;

export const utf8Of = (text) => toUtf8(`${text}`.toWellFormed());

function fromUnits(units) {
  let text = "";
  for (let at = 0; at < units.length; at += PIECE) text += String.fromCharCode(...units.subarray(at, at + PIECE));
  return text;
}

// Each decoder gives the text, the bytes that it used, and whether it replaced any.
function fromUtf16(bytes, moreFollows, isLittleEndian) {
  const view = new DataView(bytes.buffer, bytes.byteOffset);
  const units = new Uint16Array(bytes.length >> 1).map((_, index) => view.getUint16(2 * index, isLittleEndian));
  const whole = units.length - ((units.at(-1) & 0xfc00) === 0xd800);
  const text = fromUnits(units.subarray(0, whole));
  const isCut = !moreFollows && 2 * whole < bytes.length;
  return [text.toWellFormed() + (isCut ? "\uFFFD" : ""), 2 * whole, isCut || !text.isWellFormed()];
}

const DECODERS = {
  "utf-8": fromUtf8,
  "utf-16le": (bytes, moreFollows) => fromUtf16(bytes, moreFollows, true),
  "utf-16be": (bytes, moreFollows) => fromUtf16(bytes, moreFollows, false),
  "windows-1252": (bytes) => [
    fromUnits(bytes).replace(/[\x80-\x9f]/g, (byte) => WINDOWS[byte.charCodeAt(0) - 0x80]),
    bytes.length,
  ],
};

function bytesOf(input) {
  if (ArrayBuffer.isView(input)) return new Uint8Array(input.buffer, input.byteOffset, input.byteLength);
  if (input instanceof ArrayBuffer) return new Uint8Array(input);
  throw new TypeError("decode() takes bytes. For base64 text, use Uint8Array.fromBase64(text)");
}

export class TextEncoder {
  get encoding() {
    return "utf-8";
  }

  encode(text = "") {
    return utf8Of(text);
  }

  encodeInto(text, target) {
    const [fitting, written] = fromUtf8(utf8Of(`${text}`.slice(0, target.length + 1)).subarray(0, target.length), true);
    target.set(utf8Of(fitting));
    return { read: fitting.length, written };
  }
}

export class TextDecoder {
  #unused = [];
  #hasBegun = false;

  constructor(label = "utf-8", options) {
    const [encoding] = LABELS.find(([, names]) => names.test(`${label}`.trim().toLowerCase())) ?? [];
    if (!encoding) throw new RangeError(`TextDecoder reads UTF-8, UTF-16 and Latin-1, but not ${label}`);
    Object.defineProperties(this, {
      encoding: { value: encoding },
      fatal: { value: Boolean(options?.fatal) },
      ignoreBOM: { value: Boolean(options?.ignoreBOM) },
    });
  }

  decode(input = new Uint8Array(), options) {
    let bytes = bytesOf(input);
    if (this.#unused.length) {
      const joined = new Uint8Array(this.#unused.length + bytes.length);
      joined.set(this.#unused);
      joined.set(bytes, this.#unused.length);
      bytes = joined;
    }
    const moreFollows = Boolean(options?.stream);
    const [text, used, isFaulty] = DECODERS[this.encoding](bytes, moreFollows);
    const dropsMark = !this.ignoreBOM && !this.#hasBegun && text[0] === "\uFEFF";
    this.#unused = moreFollows ? bytes.slice(used) : [];
    this.#hasBegun = moreFollows && (this.#hasBegun || text !== "");
    if (isFaulty && this.fatal) throw new TypeError(`The data is not valid ${this.encoding}`);
    return dropsMark ? text.slice(1) : text;
  }
}
