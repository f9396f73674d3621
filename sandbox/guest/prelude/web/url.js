// `URL`.

import { level } from "../levels.js";
import { encodeFragment, encodeUserInfo } from "./percent.js";
import { URLSearchParams, attach } from "./search_params.js";
import { DEFAULT_PORTS, extendPath, isSpecial, parseUrl, queryFor, setHost, setPort } from "./url_parser.js";
import { slashed, splitPort, withoutBreaks } from "./url_parser.js";

function partsOf(input, base) {
  const baseParts = base === undefined ? undefined : parseUrl(base);
  return base === undefined || baseParts ? parseUrl(input, baseParts) : undefined;
}

const marked = (mark, text) => (text === null ? "" : mark + text);
const hasUser = (url) => Boolean(url.username || url.password);
const takesUser = (url) => url.host && url.scheme !== "file";
const isOpaque = (url) => typeof url.path === "string";

export class URL {
  #parts;
  #parameters;
  // The query is written only when it is read, or each `append` would take longer than the last.
  #isQueryStale = false;

  constructor(input, base) {
    this.#take(partsOf(input, base), input);
  }

  static canParse(input, base) {
    return Boolean(partsOf(input, base));
  }

  static parse(input, base) {
    return partsOf(input, base) ? new URL(input, base) : null;
  }

  #take(parts, input) {
    if (!parts) {
      const shown = `${input}`.slice(0, 200);
      const isInternational = level() > 1 && /\/\/[^/?#]*[^\0-\x7f]/.test(shown);
      throw new TypeError(`Invalid URL: ${shown}${isInternational ? ". Its host may need to be in punycode" : ""}`);
    }
    this.#parts = parts;
    this.#setQuery(parts.query);
  }

  #setQuery(query) {
    this.#parts.query = query;
    this.#isQueryStale = false;
    if (this.#parameters) attach(this.#parameters, query, () => (this.#isQueryStale = true));
  }

  get #query() {
    if (this.#isQueryStale) this.#parts.query = `${this.#parameters}` || null;
    this.#isQueryStale = false;
    return this.#parts.query;
  }

  #setHost(value, takesPort) {
    const url = this.#parts;
    const [text] = /^[^/?#]*/.exec(slashed(url, withoutBreaks(value)));
    const [host, port] = url.scheme === "file" ? [text] : splitPort(text);
    const mayBeEmpty = port === undefined && !hasUser(url) && url.port === null;
    if (isOpaque(url) || (port !== undefined && !takesPort) || !(host || mayBeEmpty)) return;
    if (setHost(url, host) && port) this.port = port;
  }

  get href() {
    const { scheme, username, password, host, path, fragment } = this.#parts;
    const user = hasUser(this.#parts) ? `${username}${password && `:${password}`}@` : "";
    // Without it, an empty first segment would be read back as a host.
    const guard = !isOpaque(this.#parts) && path.length > 1 && !path[0] ? "/." : "";
    const authority = host === null ? guard : `//${user}${this.host}`;
    return `${scheme}:${authority}${this.pathname}${marked("?", this.#query)}${marked("#", fragment)}`;
  }

  set href(value) {
    this.#take(parseUrl(value), value);
  }

  get origin() {
    const { scheme } = this.#parts;
    const inner = scheme === "blob" && URL.parse(this.pathname);
    if (inner && /^https?:$/.test(inner.protocol)) return inner.origin;
    return DEFAULT_PORTS[scheme] ? `${scheme}://${this.host}` : "null";
  }

  get protocol() {
    return `${this.#parts.scheme}:`;
  }

  set protocol(value) {
    const url = this.#parts;
    const scheme = /^[a-z][a-z\d+.-]*(?=:|$)/i.exec(withoutBreaks(value))?.[0].toLowerCase();
    if (!scheme || isSpecial({ scheme }) !== isSpecial(url) || (url.scheme === "file" && !url.host)) return;
    if (scheme === "file" && (hasUser(url) || url.port !== null)) return;
    url.scheme = scheme;
    setPort(url, this.port);
  }

  get username() {
    return this.#parts.username;
  }

  set username(value) {
    if (takesUser(this.#parts)) this.#parts.username = encodeUserInfo(`${value}`);
  }

  get password() {
    return this.#parts.password;
  }

  set password(value) {
    if (takesUser(this.#parts)) this.#parts.password = encodeUserInfo(`${value}`);
  }

  get host() {
    return this.hostname + marked(":", this.#parts.port);
  }

  set host(value) {
    this.#setHost(value, true);
  }

  get hostname() {
    return this.#parts.host ?? "";
  }

  set hostname(value) {
    this.#setHost(value, false);
  }

  get port() {
    return `${this.#parts.port ?? ""}`;
  }

  set port(value) {
    const [digits] = /^\d*/.exec(withoutBreaks(value));
    if (takesUser(this.#parts) && (digits || `${value}` === "")) setPort(this.#parts, digits);
  }

  get pathname() {
    const { path } = this.#parts;
    return isOpaque(this.#parts) ? path : path.map((segment) => `/${segment}`).join("");
  }

  set pathname(value) {
    const url = this.#parts;
    const text = slashed(url, withoutBreaks(value));
    if (isOpaque(url)) return;
    url.path = [];
    if (text || isSpecial(url) || url.host === null) extendPath(url, text.replace(/^\//, ""));
  }

  get search() {
    return marked("?", this.#query || null);
  }

  set search(value) {
    this.#setQuery(`${value}` ? queryFor(this.#parts, withoutBreaks(`${value}`.replace(/^\?/, ""))) : null);
  }

  get searchParams() {
    if (!this.#parameters) {
      this.#parameters = new URLSearchParams();
      this.#setQuery(this.#parts.query);
    }
    return this.#parameters;
  }

  get hash() {
    return marked("#", this.#parts.fragment || null);
  }

  set hash(value) {
    this.#parts.fragment = `${value}` ? encodeFragment(withoutBreaks(`${value}`.replace(/^#/, ""))) : null;
  }

  toString() {
    return this.href;
  }

  toJSON() {
    return this.href;
  }
}
