// Looking up tools. The host answers, so a replay gets what the run got.

import { request } from "native";

const ask = (name, ...values) => request(name, values, `the arguments of ${name}()`);
const orUndefined = (found) => found ?? undefined;

export const searchTools = (query, options) => ask("searchTools", query, options);
export const describeTool = (name) => ask("describeTool", name).then(orUndefined);
export const describeNamespace = (name) => ask("describeNamespace", name).then(orUndefined);
export const api = (...subjects) => ask("api", subjects.flat());
