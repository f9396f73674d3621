// Reading a locale and options. What cannot be honoured is refused, since to ignore it would give a wrong answer.

import { lookUp } from "native";
import { show } from "../showing.js";

const { getPrototypeOf, prototype: objectPrototype } = Object;
const MOST_REMEMBERED = 1000;

let facts;

// A value of the tables that packaging/guest_tables.py makes. All callers share it.
export function fact(key) {
  facts ??= new Map();
  if (!facts.has(key)) facts.set(key, lookUp(key));
  return facts.get(key);
}

// Gives [its usual spelling, the locale whose facts it has], or undefined. A tag may spell out our calendar and digits.
function findLocale(tag) {
  const text = `${tag}`.toLowerCase().replace(/^default$/, "en-us");
  const [, language, region, extension = ""] =
    /^(en|sv)(?:-([a-z]{2}))?(-u-ca-gregory(?:-nu-latn)?|-u-nu-latn)?$/.exec(text) ?? [];
  if (!region) return language && [language + extension, language === "en" ? "en-US" : "sv-SE"];
  const name = `${language}-${region.toUpperCase()}`;
  return fact(`signs/${name}`) && [name + extension, name];
}

const listOf = (locales) => (Array.isArray(locales) ? locales : [locales ?? []].flat());

export function readLocale(locales) {
  const [first = "en-US"] = listOf(locales);
  const found = findLocale(first);
  if (!found) {
    throw new RangeError(`The locale ${show(first)} is not available. Use en-US, en-GB, en-CA or sv-SE`);
  }
  return found;
}

export const supportedLocales = (locales) => [...new Set(listOf(locales).flatMap((tag) => findLocale(tag)?.[0] ?? []))];

export function refusal(name, value, honoured) {
  return new RangeError(`Cannot honour ${name}: ${show(value)}. ${honoured}`);
}

// Each reader takes an option's value and its name, and gives what it means or throws.
export const oneOf =
  (...honoured) =>
  (value, name) => {
    if (honoured.includes(`${value}`)) return `${value}`;
    throw refusal(name, value, `Use ${honoured.map((choice) => `"${choice}"`).join(", ")}, or leave it out`);
  };

export const between = (least, most) => (value, name) => {
  if (value >= least && value <= most) return Math.floor(value);
  throw refusal(name, value, least === most ? `Use ${least}` : `Use a number from ${least} to ${most}`);
};

export const unavailable = (advice) => (value, name) => {
  throw refusal(name, value, advice);
};

// As in Node, an option that no standard names is passed over, for libraries mix in their own. `timezone` is a slip.
export function readOptions(options, readers) {
  const read = { __proto__: null };
  if (options === undefined || options === null) return read;
  const all = { localeMatcher: oneOf("best fit", "lookup"), ...readers };
  const names = Object.keys(all);
  for (const name of names) {
    const value = options[name];
    if (value !== undefined) read[name] = all[name](value, name);
  }
  for (const given of Object.keys(options).filter((key) => !(key in all) && options[key] !== undefined)) {
    const meant = names.find((name) => name.toLowerCase() === given.toLowerCase());
    if (meant) throw refusal(given, options[given], `It is spelled ${meant}`);
  }
  return read;
}

// Text that only equal arguments have, or undefined if they are too unusual to tell.
function keyOf(locale, options) {
  if (locale !== undefined && typeof locale !== "string") return undefined;
  let key = locale === undefined ? "" : `${locale.length} ${locale}`;
  if (options === undefined) return key;
  if (options === null || getPrototypeOf(options) !== objectPrototype) return undefined;
  for (const name in options) {
    const value = options[name];
    if (typeof value === "string") key += `\0${name}"${value}`;
    else if (typeof value === "number" || typeof value === "boolean") key += `\0${name}=${value}`;
    else if (value !== undefined) return undefined;
  }
  return key;
}

// Scripts pass the same locale and options for each row, and to read them costs far more than to format a value.
export function remembering(build) {
  let built;
  return (locale, options) => {
    const key = keyOf(locale, options);
    let found = built?.get(key);
    if (found) return found;
    found = build(locale, options);
    if (!built || built.size === MOST_REMEMBERED) built = new Map();
    if (key !== undefined) built.set(key, found);
    return found;
  };
}

export const withoutUndefined = (object) =>
  Object.fromEntries(Object.entries(object).filter(([, value]) => value !== undefined));
