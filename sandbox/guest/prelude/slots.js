// What the host puts in place before a script starts.

export const Slot = { catalog: 0, store: 1, inputs: 2, mode: 3, namesLikeMcp: 4, level: 5, storeSettings: 6, modules: 7 };
