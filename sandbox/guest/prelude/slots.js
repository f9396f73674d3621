// What the host puts in place before a script starts.

import { data } from "native";

export const Slot = { catalog: 0, store: 1, inputs: 2, mode: 3, namesLikeMcp: 4, level: 5 };

// A run that an earlier release began keeps the behaviour that it had, so that it replays. Only such a run has this slot.
export const level = () => data(Slot.level) ?? Infinity;
