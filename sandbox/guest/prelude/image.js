// `image`. The type comes from the bytes, since a provider refuses a whole request over one mislabelled image.

import { add } from "./output.js";

const SIGNATURES = [
  ["image/png", /^89504e470d0a1a0a/],
  ["image/jpeg", /^ffd8ff/],
  ["image/gif", /^474946383[79]61/],
  ["image/webp", /^52494646.{8}57454250/],
];

function base64Of(value) {
  if (value?.type === "image" && typeof value.data === "string") return value.data;
  const url = typeof value === "string" ? value : (value?.image_url?.url ?? value?.image_url);
  if (typeof url !== "string") {
    throw new TypeError('image() takes a data: URL, { image_url } or { type: "image", data, mimeType }');
  }
  const header = /^data:[^,]*;base64,/i.exec(url);
  if (!header) throw new TypeError("image() fetches nothing: give it a base64 data: URL, not a remote one");
  return url.slice(header[0].length);
}

export function image(value) {
  const base64 = base64Of(value);
  let bytes;
  try {
    bytes = Uint8Array.fromBase64(base64);
  } catch (error) {
    throw error instanceof SyntaxError ? new TypeError("image() was given data that is not base64") : error;
  }
  const start = bytes.subarray(0, 12).toHex();
  const match = SIGNATURES.find(([, signature]) => signature.test(start));
  if (!match) throw new TypeError("image() takes a PNG, JPEG, GIF or WebP, and this data is none of them");
  const data = bytes.toBase64();
  add({ type: "image", data, mime_type: match[0] }, data.length);
}
