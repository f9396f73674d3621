// What a script may ask of the host.

import { data, request } from "native";
import { mayBeMcp, withData } from "./mcp.js";
import { notes } from "./output.js";
import { Slot } from "./slots.js";

const { defineProperty } = Object;
const NativeError = Error;

export const allTools = () => data(Slot.catalog) ?? [];
export const inputs = () => data(Slot.inputs) ?? {};
export const readOutput = (runId) => request("readOutput", `${runId}`, "");
export const remaining = () => request("remaining", {}, "");

export function toError({ message }, line, column) {
  const stack = line > 0 ? `    at <anonymous> (codemode.js:${line}:${column})\n` : "";
  return defineProperty(new NativeError(message), "stack", { value: stack, writable: true, configurable: true });
}

// `await` and `JSON.stringify` look these up on any object.
const isProbe = (key) => typeof key === "symbol" || key === "then" || key === "toJSON";

const loosened = (name) => name.toLowerCase().replace(/[\W_]/g, "");

// Whether the path finds one of the host's own tools, whose name only begins as an MCP tool's does.
function isHostsOwn(path) {
  const names = data(Slot.namesLikeMcp);
  if (!names) return false;
  const name = path.slice("tools.".length);
  return names.includes(name) || (!known().has(name) && names.map(loosened).includes(loosened(name)));
}

const MAY_WRITE_A_FILE = /write|create|save|put|upload/i;

// Bytes travel as base64, and a tool that writes text cannot tell them from text.
function noteBytes(path, args) {
  const isBytes = args.content instanceof Uint8Array || args.content instanceof ArrayBuffer;
  if (!isBytes || /base64/i.test(args.encoding) || !MAY_WRITE_A_FILE.test(path)) return;
  const note =
    `The bytes in \`content\` reached ${path} as base64 text, so it may have written that text. ` +
    'Pass `encoding: "base64"` if it takes that, or hand the bytes to the user with file(name, bytes).';
  if (!notes.includes(note)) notes.push(note);
}

// The host resolves names, so any member is callable, and `tools.a.b` asks for "a.b".
function callable(path) {
  const subject = `the arguments of ${path}`;
  const isMcp = mayBeMcp(path) && !isHostsOwn(path);
  const send = (args) => {
    if (typeof args?.content === "object") noteBytes(path, args);
    return request(path, args ?? {}, subject, isMcp);
  };
  const call = isMcp ? (args) => send(args).then(withData) : send;
  return new Proxy(call, { get: (_, key) => (isProbe(key) || key in call ? call[key] : callable(`${path}.${key}`)) });
}

const members = { __proto__: null };
const member = (name) => (members[name] ??= callable(`tools.${name}`));

let identifiers;
const known = () => (identifiers ??= new Set(allTools().map(({ name }) => name)));
const isObjectMethod = (key) => key in Object.prototype && !known().has(key);

// Whether reading these members of `tools`, one after the other, surely gives a function that asks the host.
export const isToolPath = (names) =>
  names.length > 0 && names.every((name, index) => !isProbe(name) && !(name in (index ? () => {} : {})));

export const tools = new Proxy(
  {},
  {
    get: (target, key) => members[key] ?? (isProbe(key) || isObjectMethod(key) ? target[key] : member(key)),
    has: (_, key) => typeof key === "string" && (known().has(key) || known().has(key.replace(/[^\w$]/g, "_"))),
    ownKeys: () => [...known()],
    getOwnPropertyDescriptor: (_, key) =>
      known().has(key) ? { value: member(key), enumerable: true, configurable: true } : undefined,
  },
);
