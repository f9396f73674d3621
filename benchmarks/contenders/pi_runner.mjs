// Runs scripts in Pi's sandbox: a JSON line in, a JSON line out. The pipe stays outside the time measured.
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { CodemodeSandbox } from "@earendil-works/pi-codemode";
import { McpClient, StdioTransport } from "@earendil-works/pi-mcp";

const cachedRows = new Map();

function makeRow(_, id) {
  return {
    id,
    title: `some fairly long title of issue ${id}`,
    labels: ["a", "bb"],
    user: { login: `u${id % 50}` },
    score: id / 7,
  };
}

// The twins of the tools in tests/cases/fixtures.py, which cache their rows too.
const handlers = {
  echo: async ({ value = null }) => value,
  add: ({ a, b }) => a + b,
  slow: ({ ms, value = null }, { signal }) => sleep(ms, value, { signal }),
  async rows({ n }) {
    if (!cachedRows.has(n)) cachedRows.set(n, Array.from({ length: n }, makeRow));
    return cachedRows.get(n);
  },
};

const client = new McpClient({ name: "benchmark", version: "1" });
// Its default cap on a message is below the largest workload.
await client.connect(new StdioTransport({ command: process.execPath, args: [process.argv[3]], maxMessageBytes: 2 ** 26 }));
for (const { name } of await client.listTools()) {
  handlers[`mcp__bare__${name}`] = (args, { signal }) => client.callTool(name, args, { signal });
}

function send(reply) {
  process.stdout.write(`${JSON.stringify(reply)}\n`);
}

const sandbox = new CodemodeSandbox({
  ...JSON.parse(process.argv[2]),
  tools: Object.entries(handlers).map(([name, execute]) => ({ name, execute })),
});

send(process.versions.node);
for await (const line of createInterface({ input: process.stdin })) {
  const script = JSON.parse(line);
  const started = performance.now();
  const result = await sandbox.execute(script);
  const ms = performance.now() - started;
  send(result.ok ? { ms, value: result.value } : { error: result.error.message });
}
await sandbox.close();
await client.close();
