// Builds a script's globals. This runs once, at build time; every VM starts from the memory that it leaves.

import { exit, register } from "native";
import { CSV } from "./csv/global.js";
import { api, describeNamespace, describeTool, searchTools } from "./discovery.js";
import { file } from "./file.js";
import { defineGlobals, defineLazyGlobal } from "./globals.js";
import { allTools, inputs, readOutput, remaining, toError, tools } from "./host.js";
import { image } from "./image.js";
import { parse, stringify } from "./json.js";
import { amend } from "./levels.js";
import { defineIntl } from "./locale/intl.js";
import { models } from "./models.js";
import { membersOf } from "./modules.js";
import { text } from "./output.js";
import { toPortable } from "./portable.js";
import { conclude } from "./report.js";
import { start } from "./script.js";
import { matchSignatures } from "./signatures.js";
import { load, store } from "./store.js";
import { structuredClone } from "./web/clone.js";
import { console } from "./web/console.js";
import { crypto } from "./web/crypto.js";
import { TextDecoder, TextEncoder } from "./web/encoding.js";
import { URLSearchParams } from "./web/search_params.js";
import { URL } from "./web/url.js";

JSON.parse = parse;
JSON.stringify = stringify;
defineIntl();
defineGlobals({ TextDecoder, TextEncoder, URL, URLSearchParams, console, crypto, structuredClone });
defineGlobals({ exit, image, load, models, readOutput, remaining, store, text, tools });
defineGlobals({ api, describeNamespace, describeTool, searchTools });
amend(2, globalThis, { CSV, file });
defineLazyGlobal("ALL_TOOLS", allTools);
defineLazyGlobal("inputs", inputs);
matchSignatures();
register(start, conclude, toPortable, toError, membersOf);
