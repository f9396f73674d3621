// Builds a script's globals. This runs once, at build time; every VM starts from the memory that it leaves.

import { exit, register } from "native";
import { api, describeNamespace, describeTool, searchTools } from "./discovery.js";
import { defineGlobals, defineLazyGlobal } from "./globals.js";
import { allTools, inputs, remaining, toError, tools } from "./host.js";
import { image } from "./image.js";
import { parse, stringify } from "./json.js";
import { console, text } from "./output.js";
import { toPortable } from "./portable.js";
import { conclude } from "./report.js";
import { start } from "./script.js";
import { load, store } from "./store.js";

JSON.parse = parse;
JSON.stringify = stringify;
defineGlobals({ console, exit, image, load, remaining, store, text, tools });
defineGlobals({ api, describeNamespace, describeTool, searchTools });
defineLazyGlobal("ALL_TOOLS", allTools);
defineLazyGlobal("inputs", inputs);
register(start, conclude, toPortable, toError);
