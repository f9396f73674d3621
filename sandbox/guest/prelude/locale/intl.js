// `Intl`, and the `toLocale…` methods and `localeCompare`, which share its formatters.

import { amend } from "../levels.js";
import { collator } from "./collator.js";
import { dateFormatter } from "./date_format.js";
import { guardLocales } from "./level1/methods.js";
import { numberFormatter } from "./number_format.js";
import { readLocale, remembering, supportedLocales } from "./options.js";

const { apply, defineProperty, getOwnPropertyDescriptor, getPrototypeOf, ownKeys } = Reflect;
const { now, prototype: { getTime } } = Date;

const collatorFor = remembering(collator);
const numberFormatterFor = remembering(numberFormatter);
const dateFormatters = (needed, usual) => remembering((locale, options) => dateFormatter(locale, options, needed, usual));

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

// `format` is a getter, so that `rows.map(formatter.format)` works.
const formatting = (formatterOf) => ({
  get format() {
    return formatterOf(this).text;
  },
  formatToParts(value) {
    return formatterOf(this).parts(value);
  },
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

// With no locale and no options, a method stays as QuickJS has it.
function honour(prototype, name, withArguments) {
  const plain = prototype[name];
  amend(2, prototype, {
    [name](locale = undefined, options = undefined) {
      return locale === undefined && options === undefined ? apply(plain, this, []) : withArguments(this, locale, options);
    },
  });
}

function honourDates(name, fields) {
  const formatterFor = dateFormatters(fields, fields);
  honour(Date.prototype, name, (date, locale, options) => {
    const time = apply(getTime, date, []);
    return Number.isNaN(time) ? "Invalid Date" : formatterFor(locale, options).text(time);
  });
}

function honourLocales() {
  for (const { prototype } of [Number, BigInt]) {
    const { valueOf } = prototype;
    honour(prototype, "toLocaleString", (number, locale, options) =>
      numberFormatterFor(locale, options).text(apply(valueOf, number, [])),
    );
  }
  for (const prototype of [Array.prototype, getPrototypeOf(Uint8Array.prototype)]) {
    honour(prototype, "toLocaleString", (items, locale, options) =>
      Array.from(items, (item) => item?.toLocaleString(locale, options) ?? "").join(),
    );
  }
  // None of our locales has rules of its own for case.
  honour(String.prototype, "toLocaleLowerCase", (text, locale) => readLocale(locale) && `${text}`.toLowerCase());
  honour(String.prototype, "toLocaleUpperCase", (text, locale) => readLocale(locale) && `${text}`.toUpperCase());
  honourDates("toLocaleString", "both");
  honourDates("toLocaleDateString", "date");
  honourDates("toLocaleTimeString", "time");
}

export function defineIntl() {
  const { localeCompare: plainCompare } = String.prototype;
  guardLocales();
  honourLocales();
  amend(2, String.prototype, {
    localeCompare(other, locale = undefined, options = undefined) {
      if (locale === undefined && options === undefined) return plainCompare.call(this, other);
      return collatorFor(locale, options).compare(this, other);
    },
  });
  const Intl = defineHidden(tagged({}, "Intl"), {
    Collator: service("Collator", collatorFor, comparing),
    DateTimeFormat: service("DateTimeFormat", remembering(intlDateFormatter), formatting),
    NumberFormat: service("NumberFormat", numberFormatterFor, formatting),
  });
  amend(2, globalThis, { Intl });
}
