// `store` and `load`. Values are kept as JSON text, so each load is a copy and sizes are known.
//
// What fits the session's lines is inline, and comes with the script. The rest is outside: the host keeps it in blobs,
// and it is fetched only when it is loaded.

import { attach, data, encodeBytes, fetchJson, fromUtf8, parse, parseBytes } from "native";
import { level } from "./levels.js";
import { Slot } from "./slots.js";

// Inline values are copied into every later run and its journal, so both would grow without these.
const MAX_INLINE_VALUE = 256 * 1024;
const MAX_INLINE_TOTAL = 1024 * 1024;
// The host holds one value whole, and the keys of all that are outside.
const MAX_VALUE_BYTES = 64 << 20;
const MAX_OUTSIDE_KEYS = 50_000;
const MAX_OUTSIDE_KEY_CHARACTERS = 2 << 20;

const DELETE_ONE = "Delete a key with store(key, undefined)";

// JSON text by key, or null for a key that is no longer inline.
const writes = { __proto__: null };
let inline;
let inlineTotal = 0;

// By key: its size in `bytes`, with the `number` of a value that the host has or the `utf8` of one that is new.
let outside;
let outsideBytes = 0;
let outsideKeys = 0;
let outsideKeyCharacters = 0;
let limit;

const textOf = (utf8) => fromUtf8(utf8, false)[0];
const sizeOf = (key, json) => (json === undefined ? 0 : key.length + json.length);

function open(key, caller) {
  if (typeof key !== "string") throw new TypeError(`${caller}() takes a string as its key`);
  if (!inline) {
    inline = Object.setPrototypeOf(data(Slot.store) ?? {}, null);
    for (const name in inline) inlineTotal += sizeOf(name, inline[name]);
  }
  return key.toWellFormed();
}

function countOutside(key, { bytes }, sign) {
  outsideBytes += sign * bytes;
  outsideKeys += sign;
  outsideKeyCharacters += sign * key.length;
}

function openOutside() {
  if (outside) return;
  const settings = data(Slot.storeSettings);
  const listed = settings.hasOutside ? fetchJson("keys") : [];
  const found = { __proto__: null };
  for (let number = 0; number < listed.length; number++) {
    found[listed[number][0]] = { bytes: listed[number][1], number, utf8: null };
  }
  for (const key in found) countOutside(key, found[key], 1);
  limit = settings.limit;
  outside = found;
}

export function load(name) {
  const key = open(name, "load");
  if (key in inline) return parse(inline[key]);
  openOutside();
  const value = outside[key];
  return value && (value.utf8 ? parseBytes(value.utf8) : fetchJson(`value ${value.number}`));
}

// The first release had nothing outside.
function refuseAsAtFirst(json) {
  if (json.length > MAX_INLINE_VALUE) {
    const size = `This value takes ${json.length} characters as JSON`;
    throw new RangeError(`${size}, and store() keeps ${MAX_INLINE_VALUE} a key`);
  }
  throw new RangeError(`The store keeps ${MAX_INLINE_TOTAL} characters in all. ${DELETE_ONE}`);
}

// Gives the entry for a value that does not fit inline.
function outsideEntry(key, utf8) {
  if (level() < 2) refuseAsAtFirst(textOf(utf8));
  const bytes = utf8.length;
  if (bytes > MAX_VALUE_BYTES) {
    throw new RangeError(`This value takes ${bytes} bytes as JSON, and store() keeps 64 MiB a key. Split it over keys`);
  }
  const hasRoom = outsideKeys < MAX_OUTSIDE_KEYS && outsideKeyCharacters + key.length <= MAX_OUTSIDE_KEY_CHARACTERS;
  if (!hasRoom && !(key in outside)) {
    throw new RangeError("The store has too many keys, or too long ones. Keep many values in one object");
  }
  return { bytes, utf8 };
}

export function store(name, value) {
  const key = open(name, "store");
  const utf8 = encodeBytes(value, "the value given to store()");
  // A character takes at most three bytes.
  const isLarge = utf8?.length > 3 * MAX_INLINE_VALUE;
  const json = utf8 && !isLarge ? textOf(utf8) : undefined;
  openOutside();
  const inlineGrowth = sizeOf(key, json) - sizeOf(key, inline[key]);
  const hasRoom = inlineGrowth <= 0 || inlineTotal + inlineGrowth <= MAX_INLINE_TOTAL;
  const fits = hasRoom && !isLarge && !(json?.length > MAX_INLINE_VALUE);
  const entry = fits ? undefined : outsideEntry(key, utf8);
  const before = outside[key];
  const growth = (entry?.bytes ?? sizeOf(key, json)) - (before?.bytes ?? sizeOf(key, inline[key]));
  const used = inlineTotal + outsideBytes;
  if (growth > 0 && used + growth > limit) {
    const cause = `its limit is ${limit} bytes, it holds ${used}, and this value needs ${growth} more`;
    throw new RangeError(`The store is full: ${cause}. ${DELETE_ONE}`);
  }

  const text = fits ? json : undefined;
  if (text !== undefined || entry || before || key in inline) writes[key] = text ?? null;
  inlineTotal += sizeOf(key, text) - sizeOf(key, inline[key]);
  if (text === undefined) delete inline[key];
  else inline[key] = text;
  if (before) countOutside(key, before, -1);
  if (entry) countOutside(key, (outside[key] = entry), 1);
  else delete outside[key];
}

// Adds what was stored to a report. The new values that are outside go to the host as attachments.
export function withWrites(report) {
  if (!outside) return report;
  const attached = [];
  for (const key in outside) {
    const { utf8 } = outside[key];
    if (utf8) attached[attached.length] = [key, attach(utf8)];
  }
  return { ...report, writes, attached };
}
