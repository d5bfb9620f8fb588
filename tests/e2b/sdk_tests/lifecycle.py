from datetime import UTC, datetime, timedelta

from e2b import AuthenticationException, NotFoundException, Sandbox, SandboxQuery, SandboxState

from . import IS_NEWEST, OTHER_KEY, Case


def ids(paginator):
    found = []
    while paginator.has_next:
        found += [it.sandbox_id for it in paginator.next_items()]
    return found


def seconds_left(box):
    return (box.get_info().end_at - datetime.now(UTC)).total_seconds()


class Lifecycle(Case):
    def test_a_sandbox_is_made_found_and_killed(self):
        box = self.create(metadata={"task": "17"}, timeout=1000)
        info = Sandbox.connect(box.sandbox_id).get_info()
        self.assertEqual((info.template_id, info.metadata), ("base", {"task": "17"}))
        self.assertEqual((info.state, info.cpu_count, info.memory_mb), ("running", 2, 1024))
        self.assertTrue(box.is_running())
        self.assertEqual([box.kill(), box.kill(), box.is_running()], [True, False, False])
        with self.assertRaises(NotFoundException):
            Sandbox.connect(box.sandbox_id)
        with self.fails("was not found"):
            box.commands.run("true")

    def test_lists_have_filters_and_pages(self):
        odd = {"a b": "c&d=%41+ü"}
        boxes = [self.create(metadata=odd), self.create(), self.create(metadata={**odd, "x": "y"})]
        first, second, third = (box.sandbox_id for box in boxes)
        boxes[1].pause()
        self.assertEqual(ids(Sandbox.list(limit=2)), [third, second, first])
        self.assertEqual(len(Sandbox.list(limit=2).next_items()), 2)
        self.assertEqual(ids(Sandbox.list(SandboxQuery(metadata=odd), limit=1)), [third, first])
        self.assertEqual(ids(Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED]))), [second])
        if IS_NEWEST:
            self.assertEqual(ids(Sandbox.list(order="asc", limit=1)), [first, second, third])
            after = boxes[1].get_info().started_at + timedelta(milliseconds=1)
            self.assertEqual(ids(Sandbox.list(SandboxQuery(started_after=after))), [third])
            self.assertEqual(ids(Sandbox.list(SandboxQuery(template="other"))), [])

    def test_a_timeout_moves_and_ends_the_sandbox(self):
        box = self.create(timeout=1000)
        box.connect(timeout=100)
        self.assertGreater(seconds_left(box), 500)
        box.connect(timeout=5000)
        self.assertGreater(seconds_left(box), 4000)
        box.set_timeout(1)
        self.wait_until(lambda: not ids(Sandbox.list()))

    def test_a_pause_keeps_processes_and_stops_the_clock(self):
        box = self.create()
        process = box.commands.run("cat", background=True, stdin=True, timeout=0)
        box.pause()
        self.assertEqual((box.get_info().state, box.is_running()), ("paused", False))
        with self.fails("paused"):
            box.commands.run("true")
        box.connect(timeout=2000)
        self.assertGreater(seconds_left(box), 1000)
        self.assertEqual([it.pid for it in box.commands.list()], [process.pid])

    def test_it_pauses_at_its_timeout_and_resumes_when_used(self):
        box = self.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
        self.wait_until(lambda: box.get_info().state == "paused")
        self.assertEqual(box.commands.run("echo back").stdout, "back\n")
        self.assertEqual(box.get_info().state, "running")

    def test_metrics_show_what_is_used(self):
        box = self.create()
        box.commands.run("head -c 50M /dev/urandom > big; sync big")
        self.wait_until(lambda: box.get_metrics()[-1].disk_used >= 50 << 20)
        metrics = box.get_metrics()
        self.assertEqual((metrics[-1].mem_total, metrics[-1].cpu_count), (1 << 30, 2))
        self.assertGreater(metrics[-1].mem_used, 0)
        self.assertGreater(max(it.cpu_used_pct for it in metrics), 0)
        self.assertEqual(box.get_metrics(end=datetime(2020, 1, 1, tzinfo=UTC)), [])

    def test_a_snapshot_is_a_template_of_its_key_alone(self):
        box = self.create()
        box.files.write("kept", "first")
        unnamed = box.create_snapshot().snapshot_id
        box.create_snapshot(name="built")
        box.files.write("kept", "second")
        named = box.create_snapshot(name="built").snapshot_id
        for template, text in (unnamed, "first"), (named, "second"), ("built", "second"):
            said = self.create(template=template).commands.run("cat kept; id -un").stdout
            self.assertEqual(said, f"{text}user\n")
        listed = [it.snapshot_id for it in box.list_snapshots().next_items()]
        self.assertEqual(listed, [named, unnamed])

        self.assertEqual(Sandbox.list_snapshots(api_key=OTHER_KEY).next_items(), [])
        self.assertFalse(Sandbox.delete_snapshot(named, api_key=OTHER_KEY))
        with self.fails("no template or snapshot"):
            Sandbox.create(named, api_key=OTHER_KEY)
        removed = [Sandbox.delete_snapshot(it) for it in (named, unnamed, named)]
        self.assertEqual(removed, [True, True, False])

    def test_another_key_finds_nothing(self):
        box = self.create()
        self.assertEqual(ids(Sandbox.list(api_key=OTHER_KEY)), [])
        self.assertFalse(Sandbox.kill(box.sandbox_id, api_key=OTHER_KEY))
        for call in Sandbox.connect, Sandbox.get_info, Sandbox.pause, Sandbox.create_snapshot:
            with self.assertRaises(NotFoundException):
                call(box.sandbox_id, api_key=OTHER_KEY)
        with self.assertRaises(AuthenticationException):
            Sandbox.create(api_key="e2b_" + "0" * 40)
        self.assertTrue(box.is_running())

    def test_what_is_not_honoured_is_refused_by_name(self):
        with self.fails("the templates are base, code-interpreter-v1"):
            Sandbox.create("missing")
        with self.fails("`mcp`"):
            Sandbox.create("base", mcp={"search": {}})
        if IS_NEWEST:
            box = self.create(cpu_count=1, memory_mb=256, idempotency_key="first-of-its-kind")
            self.assertEqual((box.get_info().cpu_count, box.get_info().memory_mb), (1, 256))
            again = Sandbox.create(idempotency_key="first-of-its-kind")
            self.assertEqual(again.sandbox_id, box.sandbox_id)
            with self.fails("`memoryMB` is from 64 to the operator's 8192"):
                Sandbox.create(memory_mb=100_000)
            with self.fails("`memory: false`"):
                box.pause(mode="filesystem")
            with self.fails("`memory: true`"):
                box.create_snapshot(mode="full")
            with self.fails("does not support POST .*/fork"):
                box.fork()
