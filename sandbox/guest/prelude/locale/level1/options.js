// Refusing a locale or an option that would otherwise be ignored.

import { show } from "../../showing.js";

export function checkLocale(method, locale) {
  const [first = "en"] = [locale ?? []].flat();
  if (!/^(en(-US)?|default)$/i.test(first)) {
    throw new RangeError(`${method}() knows only the locale "en-US", not ${show(first)}. Format the value yourself`);
  }
}

// `known` holds the values that each option may have.
export function checkOptions(method, options, known, advice) {
  for (const [name, value] of Object.entries(options)) {
    if (value !== undefined && !(Object.hasOwn(known, name) && known[name].includes(value))) {
      throw new RangeError(`${method}() cannot honour ${name}: ${show(value)} here. ${advice}`);
    }
  }
}
