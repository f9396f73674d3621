// `file`, which hands the user a file. The host checks names, types and sizes again.

import { toUtf8 } from "native";
import { add, notes } from "./output.js";

// Files travel in the run's result and its journal, which the host holds whole.
const MAX_BYTES = 64 << 20;
const MAX_FILES = 1000;
// Most file systems take no more.
const MAX_NAME_BYTES = 255;

// Separators, and characters that are invisible or that reorder the text around them.
const NOT_IN_A_NAME = /[/\\\p{Cc}\u2028-\u202e\u2066-\u2069]/u;
const MIME_TYPE = /^[\w!#$&^.+-]{1,127}\/[\w!#$&^.+-]{1,127}(?: *;[ -~]{0,200})?$/;

const OFFICE = "application/vnd.openxmlformats-officedocument";
const TEXT_TYPES = `txt text/plain log text/plain csv text/csv tsv text/tab-separated-values md text/markdown
  html text/html htm text/html css text/css js text/javascript ics text/calendar json application/json
  jsonl application/jsonl xml application/xml yaml application/yaml yml application/yaml svg image/svg+xml`;
const BINARY_TYPES = `pdf application/pdf zip application/zip gz application/gzip tar application/x-tar png image/png
  jpg image/jpeg jpeg image/jpeg gif image/gif webp image/webp wav audio/wav mp3 audio/mpeg ogg audio/ogg
  flac audio/flac mp4 video/mp4 xlsx ${OFFICE}.spreadsheetml.sheet docx ${OFFICE}.wordprocessingml.document
  pptx ${OFFICE}.presentationml.presentation`;

const USAGE = "file() takes a name and text or bytes, or an MCP resource or audio block";

// As a file system that ignores case would compare them.
const takenNames = new Set();
let total = 0;

// The tables are text, which takes far less of each VM's memory than objects would.
const pairsIn = (table) => Array.from(table.matchAll(/(\S+) (\S+)/g), ([, extension, type]) => ({ extension, type }));

const isMimeType = (type) => typeof type === "string" && MIME_TYPE.test(type);
const extensionOf = (name) => /\.([^.]+)$/.exec(name)?.[1].toLowerCase();
const typeIn = (table, name) => pairsIn(table).find(({ extension }) => extension === extensionOf(name))?.type;
const extensionFor = (mimeType) =>
  pairsIn(`${TEXT_TYPES} ${BINARY_TYPES}`).find(({ type }) => type === mimeType?.split(";")[0])?.extension;

function faultOf(name) {
  const [character] = NOT_IN_A_NAME.exec(name) ?? [];
  if (character === "/" || character === "\\") return "it has a folder, and the host chooses that";
  if (character || !name.isWellFormed()) return "it has a control character";
  if (!/[^\s.]/.test(name)) return "it is empty, or only dots and spaces";
  if (toUtf8(name).length > MAX_NAME_BYTES) return `it is longer than ${MAX_NAME_BYTES} bytes`;
}

const folded = (name) => name.toUpperCase().toLowerCase().normalize();

// A second "a.csv" becomes "a (2).csv", so that neither is lost.
function freeName(wanted) {
  const [, stem, extension] = /^(.+?)((?:\.tar)?\.[^.]+)?$/.exec(wanted) ?? [];
  let name = wanted;
  for (let number = 2; takenNames.has(folded(name)); number++) name = `${stem} (${number})${extension ?? ""}`;
  const fault = faultOf(name);
  if (fault) throw new TypeError(`file() cannot use the name ${JSON.stringify(name.slice(0, 100))}: ${fault}`);
  return name;
}

function fromBase64(text) {
  try {
    return Uint8Array.fromBase64(text);
  } catch (error) {
    throw error instanceof SyntaxError ? new TypeError("file() was given a block whose data is not base64") : error;
  }
}

// Gives {data, mimeType, uri}, where `data` is text or bytes.
function contentsOf(value) {
  if (typeof value === "string") return { data: value };
  if (ArrayBuffer.isView(value)) return { data: new Uint8Array(value.buffer, value.byteOffset, value.byteLength) };
  if (value instanceof ArrayBuffer) return { data: new Uint8Array(value) };
  const { type, uri, mimeType, text, blob, data } = value?.type === "resource" ? (value.resource ?? {}) : (value ?? {});
  if ((type === "audio" || type === "image") && typeof data === "string") return { data: fromBase64(data), mimeType };
  if (typeof uri === "string" && typeof blob === "string") return { data: fromBase64(blob), mimeType, uri };
  if ((typeof uri === "string" || type === "text") && typeof text === "string") return { data: text, mimeType, uri };
  throw new TypeError(`${USAGE}. ${adviceOn(value)}`);
}

function adviceOn(value) {
  if (value?.type === "resource_link") {
    return "This only links to one: use file((await tools.read_mcp_resource({server, uri})).contents[0])";
  }
  if (value instanceof Promise) return "This is a promise, so `await` it";
  if (Array.isArray(value?.contents)) return "This is a whole result: give it one of its `contents`";
  if (Array.isArray(value?.content)) return "This is a whole result: give it one block of its `content`";
  return Object(value) === value ? "Use JSON.stringify(value) or CSV.stringify(rows)" : `Its data is ${String(value)}`;
}

// A server chose the URI, so what cannot be a name is passed over and fails nothing.
function nameOfBlock({ uri = "", mimeType }, kind) {
  let name = uri.replace(/[?#].*/s, "").split("/").at(-1);
  try {
    name = decodeURIComponent(name);
  } catch {
    // It stays encoded.
  }
  const isUsable = !uri.startsWith("data:") && !faultOf(`${name} (1000).xlsx`) && !faultOf(name);
  if (!isUsable) name = kind === "audio" || kind === "image" ? kind : "resource";
  const extension = !extensionOf(name) && extensionFor(mimeType);
  return extension ? `${name}.${extension}` : name;
}

function typeFrom(options) {
  const given = typeof options === "string" ? { type: options } : (options ?? {});
  const { mimeType, mime_type = mimeType, type = mime_type, ...others } = given;
  if ("encoding" in others) throw new TypeError("file() has no `encoding`. For base64, use Uint8Array.fromBase64()");
  for (const key in others) throw new TypeError(`file() has no option \`${key}\`, only \`mimeType\``);
  if (type === undefined || isMimeType(type)) return type;
  throw new TypeError('file() takes a `mimeType` such as "text/csv"');
}

export function file(first, second, third) {
  const isNamed = typeof first === "string";
  if (!isNamed && typeof second === "string") throw new TypeError(`${USAGE}. The name comes first`);
  // `blocks.forEach(file)` passes an index.
  const options = isNamed ? third : typeof second === "number" ? undefined : second;
  const contents = contentsOf(isNamed ? second : first);
  if (!isNamed && !contents.uri && !first.type) throw new TypeError(`${USAGE}. Bytes need a name before them`);
  const told = isMimeType(contents.mimeType) ? contents.mimeType : undefined;
  const name = freeName(isNamed ? first : nameOfBlock({ uri: contents.uri, mimeType: told }, first.type));
  const isText = typeof contents.data === "string";
  const fallback = isText ? "text/plain" : "application/octet-stream";
  const type = typeFrom(options) ?? told ?? typeIn(TEXT_TYPES, name) ?? typeIn(BINARY_TYPES, name) ?? fallback;

  const checkRoom = (size) => {
    if (total + size <= MAX_BYTES) return;
    throw new RangeError(`${name} is too large: a run's files may take 64 MiB, and ${MAX_BYTES - total} bytes are left`);
  };
  if (takenNames.size === MAX_FILES) throw new RangeError(`A run may hand over ${MAX_FILES} files. Join them`);
  checkRoom(contents.data.length);
  const bytes = isText ? toUtf8(contents.data.toWellFormed()) : contents.data;
  checkRoom(bytes.length);
  if (isText && typeIn(BINARY_TYPES, name) && /^[\w+/=]{16,}$/.test(contents.data.slice(0, 76))) {
    notes.push(`${name} holds text that looks like base64. For its bytes, pass Uint8Array.fromBase64(text) to file().`);
  }
  add({ type: "file", name, mime_type: type }, 0, bytes);
  takenNames.add(folded(name));
  total += bytes.length;
}
