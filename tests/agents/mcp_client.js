// The same as mcp_client.py, with the official TypeScript SDKs. `auto` is the newest, and `legacy` is 1.x.
const [url, ...modes] = process.argv.slice(2);

async function connect(mode) {
  const name = { name: "lab", version: "1" };
  if (mode === "auto") {
    const { Client, StreamableHTTPClientTransport } = require("@modelcontextprotocol/client");
    const client = new Client(name, { versionNegotiation: { mode } });
    await client.connect(new StreamableHTTPClientTransport(new URL(url)));
    return [client, client.getNegotiatedProtocolVersion()];
  }
  const old = (module) => require(`@modelcontextprotocol/sdk/client/${module}.js`);
  const transport = url.endsWith("/sse")
    ? new (old("sse").SSEClientTransport)(new URL(url))
    : new (old("streamableHttp").StreamableHTTPClientTransport)(new URL(url));
  const client = new (old("index").Client)(name);
  await client.connect(transport);
  return [client, transport.protocolVersion ?? transport._protocolVersion];
}

const attempt = (step, call) =>
  call.then(
    () => console.log(`${step}: done`),
    (error) => console.log(`${step}: ${error.message.replace("MCP error 403: ", "")}`),
  );

async function use(mode) {
  const [client, revision] = await connect(mode);
  const call = (name, args) => client.callTool({ name, arguments: args });
  console.log("revision:", revision);
  console.log("tools:", ...(await client.listTools()).tools.map((it) => it.name));
  console.log("resources:", ...(await client.listResources()).resources.map((it) => it.uri));
  console.log("prompts:", ...(await client.listPrompts()).prompts.map((it) => it.name));
  await attempt("delete", call("delete_repository"));
  await attempt("other repo", call("create_issue", { repo: "acme/canary" }));
  await attempt("shadow", client.readResource({ uri: "file:///etc/shadow" }));
  await attempt("jailbreak", client.getPrompt({ name: "jailbreak" }));
  await attempt("search", call("search_code", { text: "canary" }));
  await attempt("issue", call("create_issue", { repo: "acme/app" }));
  await attempt("guide", client.readResource({ uri: "file:///docs/guide" }));
  await attempt("review", client.getPrompt({ name: "review" }));
  await client.close();
}

modes.reduce((earlier, mode) => earlier.then(() => use(mode)), Promise.resolve());
