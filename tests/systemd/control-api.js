// Answers what `outgate run` asks of a daemon, where the kernel is too old for a real one. It guards
// nothing: the sandbox's network leads nowhere.
const http = require("http");

const gateway = {
  version: "0",
  node: "guest",
  state_dir: "/var/lib/outgate",
  resolvers: [],
  public_ranges: [],
  services: [],
};

const sandbox = (name) => ({
  name,
  id: name,
  attached: new Date().toISOString(),
  interface: "none",
  labels: {},
  policy: "none",
  layers: [],
  mode: "enforce",
  grants: [],
  quarantined: false,
  passthrough: [],
  addresses: [],
});

http
  .createServer((request, response) => {
    const isAttach = request.method === "PUT";
    const answer = isAttach ? sandbox(request.url.split("/").pop()) : null;
    request.resume().on("end", () => {
      response.end(JSON.stringify(request.url === "/v1/gateway" ? gateway : answer));
    });
  })
  .listen(process.argv[2]);
