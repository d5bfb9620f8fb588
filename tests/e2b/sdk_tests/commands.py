import asyncio
import hashlib

from e2b import (
    AsyncSandbox,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    TimeoutException,
)

from . import IS_NEWEST, Shared


class Commands(Shared):
    def test_output_and_status_come_back(self):
        with self.assertRaises(CommandExitException) as caught:
            self.run_command("echo -n 'grüß 🦀'; echo oops >&2; exit 3")
        result = caught.exception
        self.assertEqual((result.stdout, result.stderr, result.exit_code), ("grüß 🦀", "oops\n", 3))

    def test_users_folders_and_variables(self):
        probe = 'echo "$(id -un) $PWD $HOME $OF_SANDBOX$OWN"'
        self.assertEqual(self.run_command(probe), "user /home/user /home/user 1\n")
        self.assertEqual(self.run_command(probe, user="root"), "root /root /root 1\n")
        said = self.run_command(probe, user="user", cwd="/tmp", envs={"OWN": "2"})
        self.assertEqual(said, "user /tmp /home/user 12\n")
        self.assertEqual(self.run_command("pwd", user="nobody"), "/\n")
        self.assertEqual(self.run_command("sudo id -u"), "0\n")
        with self.fails('no user "ghost"', InvalidArgumentException):
            self.run_command("true", user="ghost")
        with self.fails("/nowhere", InvalidArgumentException):
            self.run_command("true", cwd="/nowhere")

    def test_output_streams_while_the_command_runs(self):
        process = self.box.commands.run("echo ask; read it; echo $it", background=True, stdin=True)
        answer = lambda text: text == "ask\n" and self.box.commands.send_stdin(process.pid, "yes\n")
        self.assertEqual(process.wait(on_stdout=answer).stdout, "ask\nyes\n")

    def test_nothing_is_lost_in_either_direction(self):
        numbers = "".join(f"{number}\n" for number in range(1, 2_000_001))
        self.assertTrue(self.run_command("seq 2000000") == numbers)
        process = self.box.commands.run("sha256sum", background=True, stdin=True)
        self.box.commands.send_stdin(process.pid, numbers)
        self.box.commands.close_stdin(process.pid)
        self.assertIn(hashlib.sha256(numbers.encode()).hexdigest(), process.wait().stdout)
        self.assertEqual(self.run_command("cat; echo " + "x" * 100_000), "x" * 100_000 + "\n")

    def test_a_process_has_its_own_pid_and_can_be_killed_with_its_children(self):
        process = self.box.commands.run("sleep 987 & wait", background=True, envs={"A": "b"})
        self.assertIn("sleep 987", self.run_command(f"cat /proc/{process.pid}/cmdline"))
        (listed,) = (it for it in self.box.commands.list() if it.pid == process.pid)
        self.assertEqual((listed.args[-1], listed.envs), ("sleep 987 & wait", {"A": "b"}))
        with self.fails("stdin is not open"):
            self.box.commands.send_stdin(process.pid, "x")
        self.assertEqual([process.kill(), process.kill()], [True, False])
        with self.assertRaises(CommandExitException):
            process.wait()
        self.assertNotIn("sleep\x00987", self.run_command("cat /proc/[0-9]*/cmdline; true"))
        with self.assertRaises(NotFoundException):
            self.box.commands.connect(999_999)

    def test_a_client_that_comes_back_gets_what_it_missed(self):
        script = "while [ ! -e go ]; do sleep .05; done; echo missed; exit 4"
        process = self.box.commands.run(script, background=True, timeout=0)
        process.disconnect()
        self.run_command("touch go")
        self.wait_until(lambda: process.pid not in [it.pid for it in self.box.commands.list()])
        with self.assertRaises(CommandExitException) as caught:
            self.box.commands.connect(process.pid).wait()
        self.assertEqual((caught.exception.stdout, caught.exception.exit_code), ("missed\n", 4))

    def test_a_timeout_ends_the_process(self):
        with self.assertRaises(TimeoutException):
            self.run_command("sleep 986", timeout=1)
        self.wait_until(lambda: all("986" not in it.args[-1] for it in self.box.commands.list()))

    def test_a_terminal_takes_keys_and_sizes(self):
        pty, seen = self.box.pty, []
        terminal = pty.create(PtySize(rows=24, cols=80), envs={"WHO": "me"})
        pty.resize(terminal.pid, PtySize(rows=40, cols=100))
        terminal.disconnect()
        terminal = pty.connect(terminal.pid)
        pty.send_stdin(terminal.pid, b'echo "[$WHO $(stty size) $TERM]"; exit\n')
        self.assertEqual(terminal.wait(on_pty=seen.append).exit_code, 0)
        self.assertIn(b"[me 40 100 xterm-256color]", b"".join(seen))
        if IS_NEWEST:
            process = self.box.commands.run("head -n 2", background=True, stdin=True)
            self.box.commands.stream_input(process.pid, ["one\n", b"two\n"])
            self.assertEqual(process.wait().stdout, "one\ntwo\n")

    def test_many_run_at_once_through_the_async_client(self):
        async def run_all():
            box = await AsyncSandbox.connect(self.box.sandbox_id)
            return await asyncio.gather(*(box.commands.run(f"echo {it}") for it in range(100)))

        said = [int(result.stdout) for result in asyncio.run(run_all())]
        self.assertEqual(said, list(range(100)))

    def test_a_burst_of_large_commands_stops_at_the_limit_and_can_be_listed(self):
        box, envs = self.create(), {f"V{it}": "x" * 100_000 for it in range(2)}

        async def start_all():
            own = await AsyncSandbox.connect(box.sandbox_id)
            start = lambda: own.commands.run("exec sleep 900", background=True, envs=envs)
            return await asyncio.gather(*(start() for _ in range(140)), return_exceptions=True)

        refusals = [str(it) for it in asyncio.run(start_all()) if isinstance(it, Exception)]
        self.assertEqual(["128 commands" in it for it in refusals], [True] * 12)
        self.assertEqual([it.args[-1] for it in box.commands.list()], ["exec sleep 900"] * 128)

    def test_the_end_of_the_sandbox_ends_its_streams(self):
        box = self.create()
        process = box.commands.run("sleep 985", background=True)
        box.kill()
        with self.fails("was not found"):
            process.wait()
