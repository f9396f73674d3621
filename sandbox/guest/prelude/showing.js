// Any value as text, for logs and errors. It is JSON wherever JSON can say it.

import { className, encode } from "native";
import { stringify } from "./json.js";
import { isPrimitive } from "./output.js";
import { toPortable } from "./portable.js";

// Never throws, whatever it is given.
export function show(value) {
  try {
    if (isPrimitive(value)) return String(value);
    if (Error.isError(value) || value instanceof DOMException) return showError(value);
    // A member that is undefined was probably misread, and JSON would hide it.
    const isSparse = className(value) === "Object" && Object.values(value).includes(undefined);
    return isSparse ? sketch(value, new Set()) : (encode(value, "", true) ?? "undefined");
  } catch {
    return sketch(value, new Set());
  }
}

function showError(error) {
  const { name: _name, message: _message, ...own } = error;
  const details = Object.entries({ ...own, cause: error.cause, errors: error.errors });
  const given = details.filter(([, detail]) => detail !== undefined);
  return given.length ? `${error} ${sketch(Object.fromEntries(given), new Set([error]))}` : `${error}`;
}

function sketch(value, ancestors) {
  if (typeof value === "string") return stringify(value);
  if (isPrimitive(value)) return String(value);
  if (ancestors.has(value)) return "[Circular]";
  ancestors.add(value);
  try {
    return sketchObject(value, (member) => sketch(member, ancestors));
  } catch {
    return `[${className(value)}]`;
  } finally {
    ancestors.delete(value);
  }
}

function sketchObject(value, inner) {
  if (typeof value === "function") return `[Function ${value.name || "(anonymous)"}]`;
  const kind = className(value);
  if (kind === "Promise") return "[Promise: use await]";
  if (kind === "Date") return stringify(value.toJSON() ?? "Invalid Date");
  const portable = typeof value.toJSON === "function" ? value.toJSON() : toPortable(value);
  if (typeof portable === "symbol") return `[${kind}]`;
  if (isPrimitive(portable)) return inner(portable);
  if (Array.isArray(portable)) return `[${Array.from(portable, (item) => inner(item)).join()}]`;
  const members = Object.entries(portable).filter(([, member]) => member !== undefined || kind !== "Error");
  return `{${members.map(([key, member]) => `${stringify(key)}:${inner(member)}`).join()}}`;
}
