// Percent-encoding, with the sets of the WHATWG URL standard.

import { fromUtf8 } from "native";
import { utf8Of } from "./encoding.js";

const escaped = (text) => utf8Of(text).toHex().toUpperCase().replace(/../g, "%$&");

function encoder(marks) {
  const pattern = new RegExp(`(?:[^ -~]|[${marks}])+`, "g");
  return (text) => text.replace(pattern, escaped);
}

const QUERY = ' "#<>';
const PATH = `${QUERY}?^\`{}`;

export const encodeOpaque = encoder("");
export const encodeFragment = encoder(' "<>`');
export const encodeQuery = encoder(QUERY);
export const encodeSpecialQuery = encoder(`${QUERY}'`);
export const encodePath = encoder(PATH);
export const encodeUserInfo = encoder(`${PATH}/:;=@[\\\\\\]|`);
export const encodeForm = (text) => text.replace(/[^\w*. -]+/g, escaped).replaceAll(" ", "+");

export function decode(text) {
  return text.replace(/(?:%[\da-f]{2})+/gi, (run) => fromUtf8(Uint8Array.fromHex(run.replaceAll("%", "")), false)[0]);
}
