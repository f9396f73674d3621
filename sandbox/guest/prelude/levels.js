// Keeping a run that an earlier release began as it was, so that it replays.

import { data } from "native";
import { Slot } from "./slots.js";

const { defineProperty, getOwnPropertyDescriptor } = Object;

// Only a run of an earlier release has this slot.
export const level = () => data(Slot.level) ?? Infinity;

// Each is [the level that made the change, object, key, what the member was before].
const amendments = [];

// Adds or replaces members, as built-in ones are defined. A run whose level is below `since` sees them as they were.
export function amend(since, object, members) {
  for (const key of Reflect.ownKeys(members)) {
    amendments.push([since, object, key, getOwnPropertyDescriptor(object, key)]);
    defineProperty(object, key, { value: members[key], writable: true, configurable: true });
  }
}

export function undoAmendmentsAfter(own) {
  for (const [since, object, key, before] of amendments.toReversed()) {
    if (since <= own) continue;
    if (before) defineProperty(object, key, before);
    else delete object[key];
  }
}
