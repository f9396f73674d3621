// The TypeScript SDK as a gateway's client: gateway_client.js ERA CALLS (URL | COMMAND...). It approves what is asked.

import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [era, calls, target, ...args] = process.argv.slice(2);
const client = new Client(
  { name: "test", version: "1" },
  { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: era === "legacy" ? era : { pin: era } } },
);
const seen = { questions: [], texts: [] };
client.setRequestHandler("elicitation/create", ({ params }) => {
  seen.questions.push(params.message);
  const boxes = Object.keys(params.requestedSchema.properties);
  return { action: "accept", content: Object.fromEntries(boxes.map((name) => [name, true])) };
});
await client.connect(
  args.length
    ? new StdioClientTransport({ command: target, args, env: process.env })
    : new StreamableHTTPClientTransport(new URL(target)),
);
seen.tools = (await client.listTools()).tools.map((tool) => tool.name);
for (const call of JSON.parse(calls)) seen.texts.push((await client.callTool(call)).content[0].text);
await client.close();
console.log(JSON.stringify(seen));
