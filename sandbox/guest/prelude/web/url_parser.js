// Text to the parts of a URL, after the WHATWG standard. `path` is a list of segments, or text where it is opaque.

import { parseHost } from "./hosts.js";
import { encodeFragment, encodeOpaque, encodePath, encodeQuery, encodeSpecialQuery, encodeUserInfo } from "./percent.js";

export const DEFAULT_PORTS = { __proto__: null, ftp: 21, file: null, http: 80, https: 443, ws: 80, wss: 443 };
const DRIVE = /^[a-z][:|](?=\/|$)/i;

export const isSpecial = (url) => url.scheme in DEFAULT_PORTS;
export const withoutBreaks = (text) => `${text}`.toWellFormed().replace(/[\t\n\r]/g, "");
export const queryFor = (url, text) => (isSpecial(url) ? encodeSpecialQuery : encodeQuery)(text);
export const slashed = (url, text) => (isSpecial(url) ? text.replaceAll("\\", "/") : text);

function splitAt(text, mark) {
  const at = text.indexOf(mark);
  return at < 0 ? [text, null] : [text.slice(0, at), text.slice(at + 1)];
}

function trimmed(text) {
  let end = text.length;
  while (text[end - 1] <= " ") end--;
  return text.slice(0, end).replace(/^[^!-\uFFFF]+/, "");
}

const holdsOnlyDrive = ({ scheme, path }) => scheme === "file" && path.length === 1 && /^[a-z]:$/i.test(path[0]);

function shorten(url) {
  if (!holdsOnlyDrive(url)) url.path.pop();
}

export function extendPath(url, text) {
  const segments = text.split("/");
  segments.forEach((segment, index) => {
    const dots = /^(\.|%2e){1,2}$/i.test(segment) && segment.replace(/%2e/gi, ".").length;
    const isDrive = url.scheme === "file" && !url.path.length && DRIVE.test(segment);
    if (dots === 2) shorten(url);
    if (!dots) url.path.push(isDrive ? `${segment[0]}:` : encodePath(segment));
    else if (index === segments.length - 1) url.path.push("");
  });
  return true;
}

// Gives the host's text, and what follows its colon, if it has one.
export function splitPort(text) {
  const [, host, port] = /^((?:\[[^\]]*\]?|[^:[])*)(?::([^]*))?$/.exec(text);
  return [host, port];
}

export function setPort(url, digits) {
  if (Number(digits) > 65535) return false;
  url.port = digits === "" || Number(digits) === DEFAULT_PORTS[url.scheme] ? null : Number(digits);
  return true;
}

export function setHost(url, text) {
  const host = text || (isSpecial(url) && url.scheme !== "file") ? parseHost(text, isSpecial(url)) : "";
  if (host === undefined) return false;
  url.host = url.scheme === "file" && host === "localhost" ? "" : host;
  return true;
}

function readAuthority(url, text) {
  const [authority, path] = splitAt(isSpecial(url) ? text.replace(/^\/+/, "") : text.slice(2), "/");
  const at = authority.lastIndexOf("@");
  const [username, password] = splitAt(authority.slice(0, Math.max(at, 0)), ":");
  const [host, port = ""] = splitPort(authority.slice(at + 1));
  url.username = encodeUserInfo(username);
  url.password = encodeUserInfo(password ?? "");
  if ((authority && !host) || !/^\d*$/.test(port) || !setHost(url, host) || !setPort(url, port)) return false;
  return (path === null && !isSpecial(url)) || extendPath(url, path ?? "");
}

function readRelative(url, text, base) {
  if (text.startsWith("//")) return readAuthority(url, text);
  for (const part of ["username", "password", "host", "port"]) url[part] = base[part];
  if (text.startsWith("/")) return extendPath(url, text.slice(1));
  url.path = [...base.path];
  if (!text) {
    url.query ??= base.query;
    return true;
  }
  if (url.scheme === "file" && DRIVE.test(text)) url.path = [];
  shorten(url);
  return extendPath(url, text);
}

function readFile(url, text, base) {
  url.host = "";
  if (text.startsWith("//")) {
    const [host, path] = splitAt(text.slice(2), "/");
    return DRIVE.test(host) ? extendPath(url, text.slice(2)) : setHost(url, host) && extendPath(url, path ?? "");
  }
  if (!base) return extendPath(url, text.replace(/^\//, ""));
  if (text.startsWith("/") && !DRIVE.test(text.slice(1)) && /^[a-z]:$/i.test(base.path[0])) url.path = [base.path[0]];
  return readRelative(url, text, base);
}

function readLocation(url, text, base, hasScheme) {
  if (url.scheme === "file") return readFile(url, text, base);
  if (base && (isSpecial(url) || !hasScheme)) return readRelative(url, text, base);
  if (isSpecial(url) || text.startsWith("//")) return readAuthority(url, text);
  if (text.startsWith("/")) return extendPath(url, text.slice(1));
  url.path = encodeOpaque(text).replace(/ $/, "%20");
  return true;
}

// Gives undefined if the text is no URL.
export function parseUrl(input, base) {
  const [unmarked, fragment] = splitAt(trimmed(withoutBreaks(input)), "#");
  const [location, query] = splitAt(unmarked, "?");
  const [prefix = ""] = /^[a-z][a-z\d+.-]*:/i.exec(location) ?? [];
  const scheme = prefix ? prefix.slice(0, -1).toLowerCase() : base?.scheme;
  const url = { scheme, username: "", password: "", host: null, port: null, path: [] };
  url.query = query && queryFor(url, query);
  url.fragment = fragment && encodeFragment(fragment);
  if (!prefix && !Array.isArray(base?.path)) {
    return base && !unmarked && fragment !== null ? { ...base, fragment: url.fragment } : undefined;
  }
  const text = slashed(url, location.slice(prefix.length));
  return readLocation(url, text, base?.scheme === scheme ? base : undefined, prefix) ? url : undefined;
}
