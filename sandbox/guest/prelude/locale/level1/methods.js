// The `toLocale…` methods and `localeCompare` as a run of level 1 has them. They honour or refuse each argument.

import { collate } from "./collation.js";
import { formatDate } from "./dates.js";
import { formatNumber } from "./numbers.js";
import { checkLocale } from "./options.js";

const { apply, getPrototypeOf } = Reflect;

// With no locale and no options, a method stays as QuickJS has it.
function guard(prototype, name, withArguments) {
  const plain = prototype[name];
  prototype[name] = {
    [name](locale, options) {
      if (locale === undefined && options === undefined) return apply(plain, this, []);
      checkLocale(name, locale);
      return withArguments(this, options ?? {}, locale);
    },
  }[name];
}

const formatItems = (items, options, locale) =>
  Array.from(items, (item) => item?.toLocaleString(locale, options) ?? "").join();

export function guardLocales() {
  guard(Number.prototype, "toLocaleString", formatNumber);
  guard(BigInt.prototype, "toLocaleString", formatNumber);
  guard(Array.prototype, "toLocaleString", formatItems);
  guard(getPrototypeOf(Uint8Array.prototype), "toLocaleString", formatItems);
  guard(String.prototype, "toLocaleLowerCase", (text) => `${text}`.toLowerCase());
  guard(String.prototype, "toLocaleUpperCase", (text) => `${text}`.toUpperCase());
  for (const name of ["toLocaleString", "toLocaleDateString", "toLocaleTimeString"]) {
    guard(Date.prototype, name, (date, options) => formatDate(name, date, options));
  }
  const plainCompare = String.prototype.localeCompare;
  String.prototype.localeCompare = {
    localeCompare(other, locale, options) {
      if (locale === undefined && options === undefined) return plainCompare.call(this, other);
      checkLocale("localeCompare", locale);
      return collate(`${this}`, `${other}`, options ?? {});
    },
  }.localeCompare;
}
