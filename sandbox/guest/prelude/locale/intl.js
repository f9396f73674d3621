// `Intl`, and the `toLocale…` methods and `localeCompare`, which share its formatters.

import { amend } from "../levels.js";
import { collator } from "./collator.js";
import { dateFormatter } from "./date_format.js";
import { guardLocales } from "./level1/methods.js";
import { numberFormatter } from "./number_format.js";
import { readLocale, remembering, supportedLocales } from "./options.js";

const { apply, defineProperty, getOwnPropertyDescriptor, getPrototypeOf, ownKeys } = Reflect;
const {
  now,
  prototype: { getTime },
} = Date;

const collatorFor = remembering(collator);
const numberFormatterFor = remembering(numberFormatter);

function timeOf(date) {
  const time = date === undefined ? now() : Math.trunc(date);
  if (Math.abs(time) <= 8.64e15) return time;
  const advice = typeof date === "string" ? ". Pass new Date(text), and not the text" : "";
  throw new RangeError(`Invalid time value${advice}`);
}

function defineHidden(object, members) {
  for (const key of ownKeys(members)) {
    defineProperty(object, key, { ...getOwnPropertyDescriptor(members, key), enumerable: false });
  }
  return object;
}

const tagged = (object, value) => Object.defineProperty(object, Symbol.toStringTag, { value, configurable: true });

// Makes a constructor that may also be called without `new`. `membersFor` takes the function that gives an
// instance's formatter, and gives the members of the prototype.
function service(name, formatterFor, membersFor) {
  const formatters = new WeakMap();
  const { [name]: Service } = {
    [name]: function (locale = undefined, options = undefined) {
      const instance = new.target ? this : Object.create(Service.prototype);
      formatters.set(instance, formatterFor(locale, options));
      return instance;
    },
  };
  const formatterOf = (instance) => {
    const formatter = formatters.get(instance);
    if (!formatter) throw new TypeError(`This method needs an Intl.${name} as its \`this\``);
    return formatter;
  };
  defineHidden(tagged(Service.prototype, `Intl.${name}`), membersFor(formatterOf));
  defineHidden(Service.prototype, {
    resolvedOptions() {
      return formatterOf(this).resolved();
    },
  });
  return defineHidden(Service, { supportedLocalesOf: (locales) => supportedLocales(locales) });
}

const refuseRange = () => {
  throw new RangeError("Ranges are not available. Pass each end to format()");
};

// `format` is a getter, so that `rows.map(formatter.format)` works.
const formatting = (formatterOf) => ({
  get format() {
    return formatterOf(this).text;
  },
  formatToParts(value) {
    return formatterOf(this).parts(value);
  },
  formatRange: (_start, _end) => refuseRange(),
  formatRangeToParts: (_start, _end) => refuseRange(),
});

const comparing = (formatterOf) => ({
  get compare() {
    return formatterOf(this).compare;
  },
});

function intlDateFormatter(locale, options) {
  const { text, parts, resolved } = dateFormatter(locale, options, "both", "date");
  return { text: (date) => text(timeOf(date)), parts: (date) => parts(timeOf(date)), resolved };
}

function dateMethod(name, fields) {
  const formatterFor = remembering((locale, options) => dateFormatter(locale, options, fields, fields));
  const write = (date, locale, options) => {
    const time = apply(getTime, date, []);
    return Number.isNaN(time) ? "Invalid Date" : formatterFor(locale, options).text(time);
  };
  return [Date.prototype, name, write];
}

function numberMethod({ prototype }) {
  const { valueOf } = prototype;
  const write = (number, locale, options) => numberFormatterFor(locale, options).text(apply(valueOf, number, []));
  return [prototype, "toLocaleString", write];
}

const writeItems = (items, locale, options) =>
  Array.from(items, (item) => item?.toLocaleString(locale, options) ?? "").join();

// Each is [prototype, name, what the method does when it has arguments].
const localeMethods = () => [
  dateMethod("toLocaleString", "both"),
  dateMethod("toLocaleDateString", "date"),
  dateMethod("toLocaleTimeString", "time"),
  numberMethod(Number),
  numberMethod(BigInt),
  [Array.prototype, "toLocaleString", writeItems],
  [getPrototypeOf(Uint8Array.prototype), "toLocaleString", writeItems],
  // None of our locales has rules of its own for case.
  [String.prototype, "toLocaleLowerCase", (text, locale) => readLocale(locale) && `${text}`.toLowerCase()],
  [String.prototype, "toLocaleUpperCase", (text, locale) => readLocale(locale) && `${text}`.toUpperCase()],
];

// With no locale and no options, a method stays as QuickJS has it.
function replacement([prototype, name, withArguments]) {
  const plain = prototype[name];
  const members = {
    [name](locale, options) {
      if (locale === undefined && options === undefined) return apply(plain, this, []);
      return withArguments(this, locale, options);
    },
  };
  return [prototype, members, plain];
}

function compareReplacement() {
  const plain = String.prototype.localeCompare;
  const members = {
    localeCompare(other, locale, options) {
      if (locale === undefined && options === undefined) return plain.call(this, other);
      return collatorFor(locale, options).compare(this, other);
    },
  };
  return [String.prototype, members, plain];
}

export function defineIntl() {
  // These take QuickJS's methods, before those of level 1 stand in their place.
  const replacements = [...localeMethods().map(replacement), compareReplacement()];
  guardLocales();
  for (const [prototype, members, { name, length }] of replacements) {
    defineProperty(members[name], "length", { value: length });
    amend(2, prototype, members);
  }
  const Intl = defineHidden(tagged({}, "Intl"), {
    Collator: service("Collator", collatorFor, comparing),
    DateTimeFormat: service("DateTimeFormat", remembering(intlDateFormatter), formatting),
    NumberFormat: service("NumberFormat", numberFormatterFor, formatting),
  });
  amend(2, globalThis, { Intl });
}
