// `crypto`: randomness that a replay repeats and nobody can guess.

import { className, fillRandom } from "native";

const MAX_BYTES = 65536;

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
