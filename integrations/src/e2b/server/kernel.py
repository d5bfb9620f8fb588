"""One context of the code interpreter. It runs in the sandbox, and needs only the standard library.

Each connection to the abstract socket that its argument names sends one line of JSON, and gets lines in
E2B's form. If the sandbox has IPython, that runs the code, and brings magics and `!` commands.
"""

import sys

# The working folder comes after the standard library, so that a `token.py` there breaks nothing.
sys.path[:] = filter(None, sys.path)

import ast
import base64
import codecs
import contextlib
import importlib
import importlib.util
import io
import json
import linecache
import os
import select
import signal
import socket
import struct
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

# E2B's name for each type of content, and the method by which an object offers it.
FORMATS = {
    "text/html": ("html", "_repr_html_"),
    "text/markdown": ("markdown", "_repr_markdown_"),
    "text/latex": ("latex", "_repr_latex_"),
    "image/svg+xml": ("svg", "_repr_svg_"),
    "image/png": ("png", "_repr_png_"),
    "image/jpeg": ("jpeg", "_repr_jpeg_"),
    "application/pdf": ("pdf", "_repr_pdf_"),
    "application/json": ("json", "_repr_json_"),
    "application/javascript": ("javascript", "_repr_javascript_"),
}
PLOTS = "outgate_plots"
PID = os.getpid()


class Output:
    """Sends the client its events, in order with all that is written to descriptors 1 and 2."""

    def __init__(self) -> None:
        self.client: socket.socket | None = None
        self.lock = threading.RLock()
        self.pipes = {}
        for number, name in (1, "stdout"), (2, "stderr"):
            reader, writer = os.pipe()
            os.dup2(writer, number)
            os.close(writer)
            os.set_blocking(reader, False)
            self.pipes[reader] = name, codecs.getincrementaldecoder("utf-8")("replace")
        sys.stdout = open(1, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        threading.Thread(target=self.pump, daemon=True).start()

    def emit(self, kind: str, is_last: bool = False, **fields: object) -> None:
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        with self.lock:
            self.drain()
            self.send({"type": kind, **fields})
            if is_last:
                self.client = None

    def show(self, bundle: dict[str, Any], is_main: bool = False) -> None:
        """Sends one result, which `bundle` has in several types of content."""
        fields: dict[str, Any] = {"text": bundle.pop("text/plain", None), "extra": {}}
        for kind, content in bundle.items():
            if isinstance(content, bytes):
                content = base64.b64encode(content).decode()
            if kind in FORMATS:
                fields[FORMATS[kind][0]] = content
            else:
                fields["extra"][kind] = content
        self.emit("result", is_main_result=is_main, **fields)

    def fail(self, error: BaseException, trace: list[str]) -> None:
        end_if_forked(error)
        self.emit("error", name=type(error).__name__, value=str(error), traceback="".join(trace))

    def pump(self) -> None:
        while True:
            select.select(list(self.pipes), [], [])
            with self.lock:
                self.drain()

    def drain(self) -> None:
        for pipe, (name, decoder) in self.pipes.items():
            with contextlib.suppress(BlockingIOError):
                if text := decoder.decode(os.read(pipe, 1 << 20)):
                    self.send({"type": name, "text": text, "timestamp": time.time_ns()})

    def send(self, event: dict[str, object]) -> None:
        with contextlib.suppress(OSError):
            if self.client:
                self.client.sendall(json.dumps(event, default=repr).encode() + b"\n")


class Plots:
    """Gives Matplotlib, once it is imported, a backend that sends its figures as results.

    MPLBACKEND would do that too, but would break Matplotlib in every program that the code starts.
    """

    def __init__(self, output: Output) -> None:
        self.output = output

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "matplotlib.pyplot":
            return
        settings = sys.modules["matplotlib"].rcParams
        if not isinstance(dict.get(settings, "backend"), str):
            backend = sys.modules[PLOTS] = types.ModuleType(PLOTS)
            canvas = importlib.import_module("matplotlib.backends.backend_agg").FigureCanvasAgg
            vars(backend).update(FigureCanvas=canvas, show=self.show)
            settings["backend"] = f"module://{PLOTS}"

    def show(self, *_: object, **__: object) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None or not pyplot.get_fignums() or PLOTS not in pyplot.get_backend():
            return
        try:
            for figure in map(pyplot.figure, pyplot.get_fignums()):
                image = io.BytesIO()
                figure.savefig(image, format="png", bbox_inches="tight")
                self.output.show({"text/plain": repr(figure), "image/png": image.getvalue()})
        finally:
            pyplot.close("all")


def ipython(output: Output) -> Callable[[str], None]:
    config = importlib.import_module("traitlets.config").Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.InteractiveShell.xmode = "Plain"
    shells = importlib.import_module("IPython.core.interactiveshell")
    shell = shells.InteractiveShell.instance(config=config)
    shell.system = shell.system_raw
    shell.ask_exit = sys.exit
    shell.enable_gui = lambda gui=None: None
    shell.display_formatter.active_types = shell.display_formatter.format_types
    shell.displayhook.write_output_prompt = lambda: None
    shell.displayhook.write_format_data = lambda data, *_: output.show(dict(data), is_main=True)
    shell.display_pub.publish = lambda data, *_, **__: output.show(dict(data))
    shell._showtraceback = lambda _, error, trace: output.fail(error, [f"{it}\n" for it in trace])
    shell.show_usage_error = lambda error: output.fail(error, [])

    def run(code: str) -> None:
        shell.run_cell(code, store_history=True)

    return run


def plain_python(output: Output) -> Callable[[str], None]:
    def display(*values: object, is_main: bool = False) -> None:
        for value in values:
            bundle: dict[str, Any] = {"text/plain": repr(value)}
            for kind, (_, method) in FORMATS.items():
                if content := getattr(type(value), method, lambda _: None)(value):
                    bundle[kind] = content[0] if isinstance(content, tuple) else content
            output.show(bundle, is_main)

    def evaluate(tree: Any, name: str, mode: str) -> object:
        program = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(program, vars(main))
        # Importing `inspect` for CO_COROUTINE would slow every start.
        is_async = program.co_flags & 0x80
        return importlib.import_module("asyncio").run(value) if is_async else value

    def run(code: str) -> None:
        name = f"<cell {len(cells) + 1}>"
        cells.append(name)
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        tree = ast.parse(code, name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr):
            evaluate(tree, name, "exec")
            return
        tree.body.pop()
        evaluate(tree, name, "exec")
        value = evaluate(ast.Expression(last.value), name, "eval")
        if value is not None and not code.rstrip().endswith(";"):
            display(value, is_main=True)

    cells: list[str] = []
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["display"] = display
    return run


@contextlib.contextmanager
def variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    try:
        os.environ.update(values)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Kernel:
    def __init__(self) -> None:
        self.count = 0
        self.running: socket.socket | None = None
        self.output = Output()
        self.plots = Plots(self.output)
        sys.meta_path.insert(0, self.plots)
        has_ipython = importlib.util.find_spec("IPython") is not None
        self.run = (ipython if has_ipython else plain_python)(self.output)
        signal.signal(signal.SIGINT, self.interrupt)

    def serve(self, client: socket.socket) -> None:
        # Other users of the sandbox must not run code as ours.
        peer = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3I"))
        if struct.unpack("3I", peer)[1] not in (0, os.getuid()):
            return
        with client.makefile("rb") as lines:
            request = json.loads(lines.readline())
        self.count += 1
        self.output.client = client
        # From this first line on, we get SIGINT if the client leaves.
        self.output.emit("number_of_executions", execution_count=self.count)

        def run() -> None:
            # It may have left while it waited for its turn.
            if not has_left(client):
                self.run(request["code"])

        steps: list[Callable[[], None]] = [run, self.plots.show]
        for step in steps:
            try:
                try:
                    self.running = client
                    with variables(request["env"]):
                        step()
                finally:
                    self.running = None
            except BaseException as error:  # noqa: BLE001
                trace = traceback.format_exception(type(error), error, error.__traceback__)
                self.output.fail(error, [it for it in trace if 'File "<string>"' not in it])
            end_if_forked(SystemExit(0))
        self.output.emit("end_of_execution", is_last=True)

    def interrupt(self, *_: object) -> None:
        # The signal may have been meant for code that has ended since.
        if self.running and has_left(self.running):
            raise KeyboardInterrupt


def end_if_forked(cause: BaseException) -> None:
    """A child of the code must not go on as a second interpreter."""
    if os.getpid() == PID:
        return
    status = (cause.code or 0) if isinstance(cause, SystemExit) else cause
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        if not isinstance(status, int):
            print(repr(status), file=sys.stderr, flush=True)
    os._exit(status if isinstance(status, int) else 1)


def has_left(client: socket.socket) -> bool:
    hang_up = select.poll()
    hang_up.register(client, select.POLLIN)
    return bool(hang_up.poll(0))


def main() -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + sys.argv.pop())
    listener.listen(128)
    print("ready", flush=True)
    # Its globals must outlive its place in `sys.modules`.
    _this = sys.modules["__main__"]
    kernel = Kernel()
    if "" not in sys.path:
        is_packages = [it.endswith("-packages") for it in sys.path] + [True]
        sys.path.insert(is_packages.index(True), "")
    while True:
        client, _ = listener.accept()
        with client:
            with contextlib.suppress(OSError, ValueError):
                kernel.serve(client)
            # A process that the code has forked may still hold it.
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)


main()
