// `crypto`: randomness that a replay repeats and nobody can guess, and digests.

import { className, digest, fillRandom } from "native";
import { amend } from "../levels.js";
import { isPrimitive } from "../output.js";

const MAX_BYTES = 65536;
// In bytes.
const DIGEST_SIZES = { __proto__: null, "SHA-1": 20, "SHA-256": 32, "SHA-384": 48, "SHA-512": 64 };

export const crypto = {
  getRandomValues(array) {
    if (!ArrayBuffer.isView(array) || !/int/i.test(className(array))) {
      throw new TypeError("getRandomValues() takes an array of integers, such as a Uint8Array");
    }
    if (array.byteLength > MAX_BYTES) {
      throw new DOMException(`getRandomValues() fills at most ${MAX_BYTES} bytes`, "QuotaExceededError");
    }
    fillRandom(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
    return array;
  },
  randomUUID() {
    const bytes = new Uint8Array(16);
    fillRandom(bytes);
    bytes[6] = (bytes[6] & 0x0f) | 0x40;
    bytes[8] = (bytes[8] & 0x3f) | 0x80;
    return bytes.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
  },
};

function bytesToDigest(data) {
  const isView = ArrayBuffer.isView(data);
  const buffer = isView ? data.buffer : data;
  if (isPrimitive(buffer) || className(buffer) !== "ArrayBuffer") {
    const advice = typeof data === "string" ? ". For text, use new TextEncoder().encode(text)" : "";
    throw new TypeError(`digest() takes an algorithm and then bytes, such as a Uint8Array or an ArrayBuffer${advice}`);
  }
  if (buffer.detached) return new Uint8Array();
  return isView ? new Uint8Array(buffer, data.byteOffset, data.byteLength) : new Uint8Array(buffer);
}

function digestSize(algorithm) {
  const name = isPrimitive(algorithm) ? `${algorithm}` : algorithm.name;
  if (name === undefined) throw new TypeError('digest() takes an algorithm such as "SHA-256" or {name: "SHA-256"}');
  const size = DIGEST_SIZES[`${name}`.toUpperCase()];
  if (size) return size;
  const known = Object.keys(DIGEST_SIZES).join(", ");
  throw new DOMException(`digest() has no algorithm ${`${name}`.slice(0, 40)}. It has ${known}`, "NotSupportedError");
}

amend(2, crypto, {
  subtle: {
    async digest(algorithm, data) {
      const bytes = bytesToDigest(data);
      return digest(bytes, digestSize(algorithm));
    },
  },
});
