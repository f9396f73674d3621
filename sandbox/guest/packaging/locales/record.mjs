// Writes facts.json: what the Unicode locale data (CLDR) says of our locales, as Node's Intl shows it.
// The build only reads that file. To renew it, give this the names of the zones, which tzdata lists:
//   node record.mjs < SITE_PACKAGES/tzdata/zones

import { readFileSync, writeFileSync } from "node:fs";
import { collationFacts, hanFacts } from "./collation.mjs";
import { dateFacts } from "./dates.mjs";
import { numberFacts } from "./numbers.mjs";
import { zoneFacts } from "./zones.mjs";

const LOCALES = ["en-US", "en-GB", "en-CA", "sv-SE"];

const { cldr, tz } = process.versions;
const facts = [
  ["versions", { cldr, tz }],
  ...LOCALES.flatMap((locale) => [...dateFacts(locale), ...numberFacts(locale)]),
  ...["en", "sv"].map(collationFacts),
  hanFacts(),
  ...zoneFacts(readFileSync(0, "utf8").trim().split("\n"), LOCALES),
];
const lines = facts.map(([key, value]) => `${JSON.stringify(key)}: ${JSON.stringify(value)}`);
writeFileSync(new URL("facts.json", import.meta.url), `{\n${lines.join(",\n")}\n}\n`);
