// The guest's internet: a resolver that gives this address for every name, and an HTTPS origin
// that notes each request in /test/visits. It answers /held once /test/go exists.
const fs = require("fs");

const ADDRESS = [203, 0, 113, 10];
const TYPE_A = 1;

const resolver = require("dgram").createSocket("udp4");
resolver.on("message", (query, peer) => {
  const end = query.indexOf(0, 12) + 5;
  const count = query.readUInt16BE(end - 4) === TYPE_A ? 1 : 0;
  const head = [query[0], query[1], 0x81, 0x80, 0, 1, 0, count, 0, 0, 0, 0];
  const answer = count ? [0xc0, 12, 0, TYPE_A, 0, 1, 0, 0, 0, 60, 0, 4, ...ADDRESS] : [];
  resolver.send(Buffer.from([...head, ...query.subarray(12, end), ...answer]), peer.port, peer.address);
});

const identity = { key: fs.readFileSync("/test/origin.key"), cert: fs.readFileSync("/test/origin.pem") };
const origin = require("https").createServer(identity, (request, response) => {
  const { host, authorization = "-" } = request.headers;
  fs.appendFileSync("/test/visits", `${host}${request.url} ${authorization}\n`);
  const answer = () =>
    request.url === "/held" && !fs.existsSync("/test/go") ? setTimeout(answer, 200) : response.end(`hello from ${host}\n`);
  request.resume().on("end", answer);
});

resolver.bind(53, () => origin.listen(443, () => fs.writeFileSync("/test/visits", "")));
