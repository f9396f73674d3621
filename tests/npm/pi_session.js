// Opens a session with Pi's own code, prints what Pi reads at each entry, and appends a store entry of Pi's.

import { SessionManager } from "@earendil-works/pi-coding-agent";
import { readCodemodeStore } from "./node_modules/@earendil-works/pi-coding-agent/dist/extensions/codemode/execute.js";

const session = SessionManager.open(process.argv[2]);
const views = session.getEntries().map(({ id }) => {
  session.branch(id);
  return { leaf: id, store: readCodemodeStore(session.getBranch()), context: session.buildSessionContext().messages };
});
session.appendCustomEntry("codemode-store", { set: { by: "pi" }, delete: [] });
console.log(JSON.stringify(views));
