// Tests through E2B's own JavaScript SDKs. `tests/lab/e2b` starts the server, and runs this.
const assert = require("node:assert/strict");
const { after, before, test } = require("node:test");
const { ALL_TRAFFIC, CommandExitError, Sandbox } = require("e2b");
const interpreter = require("@e2b/code-interpreter");

let box;
before(async () => {
  box = await Sandbox.create({ metadata: { "a b": "c&d" }, envs: { OF_SANDBOX: "1" } });
});
after(() => box.kill());

test("a sandbox is listed, paused, resumed and kept", async () => {
  const listed = await Sandbox.list({ query: { metadata: { "a b": "c&d" } } }).nextItems();
  assert.deepEqual(listed.map((it) => it.sandboxId), [box.sandboxId]);
  assert.equal(await box.pause(), true);
  assert.equal(await box.pause(), false);
  assert.equal(await box.isRunning(), false);
  await Sandbox.connect(box.sandboxId);
  await box.setTimeout(900_000);
  assert.equal((await box.getInfo()).state, "running");
  assert.equal((await box.getMetrics()).at(-1).memTotal, 2 ** 30);

  await box.files.write("kept", "yes");
  const { snapshotId } = await box.createSnapshot();
  const copy = await Sandbox.create(snapshotId);
  assert.equal(await copy.files.read("kept"), "yes");
  await copy.kill();
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
  assert.equal(await Sandbox.kill(copy.sandboxId), false);
});

test("commands stream, take input, and end", async () => {
  const { stdout } = await box.commands.run("echo $(id -un) $OF_SANDBOX", { user: "root" });
  assert.equal(stdout, "root 1\n");
  await assert.rejects(box.commands.run("exit 3"), (it) => it instanceof CommandExitError && it.exitCode === 3);

  const cat = await box.commands.run("cat", { background: true, stdin: true });
  await cat.disconnect();
  const again = await box.commands.connect(cat.pid);
  await box.commands.sendStdin(cat.pid, "grüß");
  await box.commands.closeStdin(cat.pid);
  assert.equal((await again.wait()).stdout, "grüß");

  const sleeper = await box.commands.run("sleep 900", { background: true });
  assert.deepEqual((await box.commands.list()).map((it) => it.pid), [sleeper.pid]);
  assert.equal(await sleeper.kill(), true);
  await assert.rejects(sleeper.wait(), CommandExitError);
});

test("a terminal has its size", async () => {
  let seen = "";
  const onData = (bytes) => void (seen += Buffer.from(bytes));
  const terminal = await box.pty.create({ cols: 80, rows: 24, onData });
  await box.pty.resize(terminal.pid, { cols: 100, rows: 40 });
  await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(seen, /40 100/);
});

test("files are written, read, watched and signed for", async () => {
  await box.files.makeDir("tree");
  const { promise: changed, resolve } = Promise.withResolvers();
  const watcher = await box.files.watchDir("tree", resolve);
  await box.files.write([{ path: "tree/ü", data: "one" }, { path: "tree/empty", data: "" }]);
  assert.equal((await changed).type, "create");
  await watcher.stop();
  assert.deepEqual([await box.files.read("tree/ü"), await box.files.read("tree/empty")], ["one", ""]);
  await box.files.write("blob", new Blob([new Uint8Array(2_000_000)]), { gzip: true });
  assert.equal((await box.files.read("blob", { format: "bytes" })).length, 2_000_000);
  await box.files.rename("tree/ü", "tree/b");
  assert.deepEqual((await box.files.list("tree")).map((it) => [it.name, it.size]), [["b", 3], ["empty", 0]]);
  assert.equal(await (await fetch(await box.downloadUrl("tree/b"))).text(), "one");
  await box.files.remove("tree");
  assert.equal(await box.files.exists("tree"), false);
});

test("the network is narrowed while it runs", async () => {
  const fetchPage = (host) => box.commands.run(`curl -s http://${host}.example.test/; true`);
  await box.updateNetwork({ allowOut: ["good.example.test"], denyOut: [ALL_TRAFFIC] });
  assert.match((await fetchPage("good")).stdout, /hello/);
  assert.match((await fetchPage("unlisted")).stderr, /denied unlisted.example.test/);
});

test("code keeps its state, in contexts of its own too", async () => {
  const python = await interpreter.Sandbox.create();
  await python.runCode("x = 41");
  const run = await python.runCode("print('a'); x + 1");
  assert.deepEqual([run.text, run.logs.stdout.join("")], ["42", "a\n"]);
  const context = await python.createCodeContext();
  assert.equal((await python.runCode("x", { context })).error.name, "NameError");
  await python.removeCodeContext(context);
  await python.kill();
});
