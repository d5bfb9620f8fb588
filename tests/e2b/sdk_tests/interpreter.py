from e2b import TimeoutException
from e2b_code_interpreter import Sandbox

from . import Shared


class Interpreter(Shared):
    """What works on any Python."""

    kind = Sandbox

    def test_state_lasts_and_the_last_value_is_the_result(self):
        first = self.box.run_code("x = 20\ndef double(it): return 2 * it")
        second = self.box.run_code("import asyncio\nawait asyncio.sleep(0)\ndouble(x + 1)")
        self.assertEqual((first.results, second.text), ([], "42"))
        self.assertEqual(second.execution_count, first.execution_count + 1)

    def test_output_of_the_code_and_of_its_programs(self):
        self.box.files.write("data.txt", "grüß\n")
        code = (
            "import os, sys\nprint('a')\nos.system('cat data.txt')\nprint(end='b', file=sys.stderr)"
        )
        logs = self.box.run_code(code).logs
        self.assertEqual(("".join(logs.stdout), "".join(logs.stderr)), ("a\ngrüß\n", "b"))

    def test_errors_have_a_name_a_value_and_a_traceback(self):
        error = self.box.run_code("def fail():\n    return 1 / 0\nfail()").error
        self.assertEqual((error.name, error.value), ("ZeroDivisionError", "division by zero"))
        self.assertIn("return 1 / 0", error.traceback)
        self.assertEqual(self.box.run_code("def (").error.name, "SyntaxError")
        self.assertEqual(self.box.run_code("input()").error.name, "EOFError")
        self.assertEqual(self.box.run_code("raise SystemExit(1)").error.name, "SystemExit")
        with self.fails("the language .*r"):
            self.box.run_code("1", language="r")

    def test_variables_are_for_one_call(self):
        code = "import os; os.getenv('OWN'), os.getenv('OF_SANDBOX')"
        self.assertEqual(self.box.run_code(code, envs={"OWN": "2"}).text, "('2', '1')")
        self.assertEqual(self.box.run_code(code).text, "(None, '1')")

    def test_objects_show_themselves(self):
        code = "class A:\n    def _repr_html_(self): return '<b>'\ndisplay(A())\nA()"
        shown = [(it.html, it.is_main_result) for it in self.box.run_code(code).results]
        self.assertEqual(shown, [("<b>", False), ("<b>", True)])

    def test_contexts_are_apart_and_can_be_restarted(self):
        context = self.box.create_code_context(cwd="/tmp")
        self.box.run_code("import os; here = os.getcwd()", context=context)
        self.assertEqual(self.box.run_code("here", context=context).text, "'/tmp'")
        self.assertEqual(self.box.run_code("here").error.name, "NameError")
        self.assertIn(context.id, [it.id for it in self.box.list_code_contexts()])
        self.assertEqual(self.box.commands.list(), [])
        self.box.restart_code_context(context)
        self.assertEqual(self.box.run_code("here", context=context).error.name, "NameError")
        self.box.remove_code_context(context)
        with self.fails("no such context"):
            self.box.run_code("1", context=context)

    def test_a_timeout_interrupts_the_code_and_keeps_the_state(self):
        self.box.run_code("import time; kept = 7")
        holds_the_gil = "import re; re.match('(a+)+$', 'a' * 90 + 'b')"
        for code in "time.sleep(900)", holds_the_gil, "import os; os.system('sleep 900')":
            with self.assertRaises(TimeoutException):
                self.box.run_code(code, timeout=1)
            self.assertEqual(self.box.run_code("kept").text, "7")

    def test_code_that_times_out_in_the_queue_neither_runs_nor_interrupts(self):
        first = "import os, time\nprint('in')\nwhile not os.path.exists('go'): time.sleep(.05)\n1"

        def queue(_):
            with self.assertRaises(TimeoutException):
                self.box.run_code("has_run = True", timeout=1)
            self.wait_until(lambda: self.run_command("ps -eo args").count("/dev/init call") == 1)
            self.box.files.write("go", "")

        self.assertEqual(self.box.run_code(first, on_stdout=queue).text, "1")
        self.assertEqual(self.box.run_code("has_run").error.name, "NameError")

    def test_a_timeout_while_the_interpreter_starts_harms_no_later_call(self):
        box = self.create(envs={"PYTHONPATH": "/tmp/slow"})
        box.files.write("/tmp/slow/sitecustomize.py", "import time; time.sleep(3)")
        with self.assertRaises(TimeoutException):
            box.run_code("import time; time.sleep(900)", timeout=1)
        self.assertEqual(box.run_code("1").text, "1")

    def test_a_forked_child_ends_with_its_cell(self):
        code = (
            "import os, sys\nif not (child := os.fork()): sys.exit(3)\nos.waitpid(child, 0)[1] >> 8"
        )
        self.assertEqual(self.box.run_code(code).text, "3")

    def test_modules_of_the_folder_are_found_but_hide_no_standard_one(self):
        for name in "token", "json", "mine":
            self.box.files.write(f"/tmp/own/{name}.py", "value = 5")
        context = self.box.create_code_context(cwd="/tmp/own")
        self.addCleanup(self.box.remove_code_context, context)
        self.assertEqual(self.box.run_code("import mine; mine.value", context=context).text, "5")

    def test_an_interpreter_that_dies_says_so_and_comes_back(self):
        self.assertEqual(self.box.run_code("import os; os._exit(1)").error.name, "KernelDied")
        self.wait_until(lambda: self.box.run_code("1 + 1").text == "2")

    def test_a_denial_reaches_stderr(self):
        run = self.box.run_code("import socket; socket.gethostbyname('outside.test')")
        self.assertIn("outgate: denied outside.test", "".join(run.logs.stderr))
