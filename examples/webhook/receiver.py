#!/usr/bin/env python3
"""A receiver for Outgate's webhook: a page of questions, with buttons to approve and to reject.

Point `approvals.webhook.url` at /webhook, and open / in a browser. docs/webhook.md has the steps.
It keeps the questions in memory and speaks plain HTTP, so put it behind a TLS proxy to share it.
"""

import argparse
import base64
import hmac
import html
import json
import secrets
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]

TOLERANCE_SECONDS = 300
MAX_BODY_BYTES = 1 << 20
MAX_ENDED = 200
DURATIONS = {"10 minutes": 600, "1 hour": 3600, "8 hours": 28800}


class Signer:
    """Signs and verifies as the Standard Webhooks specification says."""

    def __init__(self, path: Path) -> None:
        self.keys = [
            base64.b64decode(line.removeprefix("whsec_") + "==")
            if line.startswith("whsec_")
            else line.encode()
            for line in read_lines(path)
        ]

    def headers(self, body: bytes) -> dict[str, str]:
        identifier, now = f"msg_{secrets.token_hex(12)}", str(int(time.time()))
        signature = " ".join(self.signatures(identifier, now, body))
        return {"webhook-id": identifier, "webhook-timestamp": now, "webhook-signature": signature}

    def is_genuine(self, headers: Message, body: bytes) -> bool:
        identifier, sent = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
        is_signed = any(
            hmac.compare_digest(ours.encode(), theirs.encode())
            for ours in self.signatures(identifier, sent, body)
            for theirs in headers.get("webhook-signature", "").split()
        )
        is_whole = "." not in identifier and sent.isdecimal()
        return is_signed and is_whole and abs(time.time() - int(sent)) <= TOLERANCE_SECONDS

    def signatures(self, identifier: str, timestamp: str, body: bytes) -> list[str]:
        content = f"{identifier}.{timestamp}.".encode() + body
        digests = (hmac.digest(key, content, "sha256") for key in self.keys)
        return ["v1," + base64.b64encode(digest).decode() for digest in digests]


class Board:
    """The questions, and the answers that wait for a daemon to fetch them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.questions: dict[str, Json] = {}
        self.answers: dict[str, bytes] = {}

    def note(self, question: Json) -> None:
        with self.lock:
            # A message may come twice, or late. A question that has ended stays so.
            if is_pending(self.questions.get(question["id"], {"status": "pending"})):
                self.questions[question["id"]] = question
            if not is_pending(question):
                self.answers.pop(question["id"], None)
            ended = [key for key, known in self.questions.items() if not is_pending(known)]
            for key in ended[:-MAX_ENDED]:
                del self.questions[key]

    def all(self) -> list[Json]:
        with self.lock:
            return list(self.questions.values())


class Receiver(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, options: argparse.Namespace) -> None:
        self.signer, self.board = Signer(options.secret_file), Board()
        self.logins = read_lines(options.users_file)
        # Another site can make a browser post a form here, but cannot read this from the page.
        self.form_token = secrets.token_hex(16)
        super().__init__((options.address, options.port), Handler)


class Handler(BaseHTTPRequestHandler):
    server: Receiver
    timeout = 10

    def do_GET(self) -> None:
        if self.path != "/":
            self.reply(404, "There is no such page.")
        elif self.log_in():
            self.send(200, page(self.server.board.all(), self.server.form_token).encode(), PAGE)

    def do_POST(self) -> None:
        length = self.headers.get("content-length", "")
        if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            return self.reply(413, "The body has no length, or is too long.")
        body = self.rfile.read(int(length))
        if self.path == "/webhook":
            self.take_message(body)
        elif self.path != "/":
            self.reply(404, "There is no such page.")
        elif user := self.log_in():
            self.take_form(user, dict(urllib.parse.parse_qsl(body.decode(errors="replace"))))

    def take_message(self, body: bytes) -> None:
        if not self.server.signer.is_genuine(self.headers, body):
            return self.reply(401, "The signature is wrong, or too old.")
        message = json.loads(body)
        if not message["type"].startswith("question."):
            return self.reply(400, "This is no message about a question.")
        question = message["data"]
        self.server.board.note(question)
        if answer := self.server.board.answers.get(question["id"]):
            self.send(200, answer, JSON | self.server.signer.headers(answer))
        elif is_pending(question) and not question["answer_url"]:
            # This daemon has no listener, so it is asked to come back for the answer.
            self.send(202, b"", {"Retry-After": "1"})
        else:
            self.send(200, b"", {})

    def take_form(self, user: str, form: dict[str, str]) -> None:
        question = self.server.board.questions.get(form.get("id", ""))
        if not hmac.compare_digest(form.get("token", "").encode(), self.server.form_token.encode()):
            return self.reply(403, "The page is out of date. Load it again.")
        if question is None or form.get("verb") not in ("approve", "reject"):
            return self.reply(404, "There is no such question, or no such answer.")
        data = {"id": question["id"], "user": user, "reason": form.get("reason")}
        if form["verb"] == "approve" and form.get("seconds", "").isdecimal():
            data["seconds"] = int(form["seconds"])
        body = json.dumps({"type": f"answer.{form['verb']}", "data": data}).encode()
        if question["answer_url"]:
            headers = JSON | self.server.signer.headers(body)
            request = urllib.request.Request(question["answer_url"], body, headers)
            try:
                with urllib.request.urlopen(request, timeout=15) as response:
                    self.server.board.note(question | json.load(response))
            except urllib.error.HTTPError as error:
                return self.reply(error.code, error.read().decode(errors="replace"))
            except OSError as error:
                return self.reply(502, f"The daemon cannot be reached: {error}")
        elif is_pending(question):
            self.server.board.answers[question["id"]] = body
        else:
            return self.reply(409, f"The question is {question['status']} already.")
        self.send(303, b"", {"Location": "./"})

    def log_in(self) -> str | None:
        """Returns the person's name, or asks the browser for a password."""
        given = self.headers.get("authorization", "").encode()
        for login in self.server.logins:
            if hmac.compare_digest(given, b"Basic " + base64.b64encode(login.encode())):
                return login.partition(":")[0]
        self.send(401, b"", {"WWW-Authenticate": 'Basic realm="Outgate", charset="UTF-8"'})
        return None

    def reply(self, status: int, message: str) -> None:
        self.send(status, f"{message}\n".encode(), {"Content-Type": "text/plain; charset=utf-8"})

    def send(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        common = {"Content-Length": str(len(body)), "X-Content-Type-Options": "nosniff"}
        for name, value in (headers | common).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def page(questions: list[Json], token: str) -> str:
    # New questions go below the others, so that no button moves between two visits.
    pending = "".join(card(it, form(it, token)) for it in questions if is_pending(it))
    ended = "".join(card(it, outcome(it)) for it in reversed(questions) if not is_pending(it))
    return (
        f"<!doctype html><html lang=en><title>Outgate questions</title><style>{STYLE}</style>"
        f"<h1>Questions</h1>{pending or '<p>None is waiting.'}"
        f"{'<h1>Ended</h1>' if ended else ''}{ended}"
    )


def card(question: Json, footer: str) -> str:
    facts = {
        "Sandbox": f"{question['sandbox']} on {question['node']}",
        "Labels": ", ".join(f"{key}={value}" for key, value in question["labels"].items()),
        "Asked": question["asked"],
        "Secrets that come into reach": ", ".join(question["secrets"]),
        "Program": question.get("process", {}).get("exe"),
        "Request": " ".join(question[key] for key in ("method", "path") if key in question),
        "The sandbox says (unchecked)": question.get("reason"),
    }
    rows = "".join(f"<dt>{name}<dd>{text(value)}" for name, value in facts.items() if value)
    return f"<section><h2>{text(question['rule'])}</h2><dl>{rows}</dl>{footer}</section>"


def form(question: Json, token: str) -> str:
    durations = "".join(
        f"<option value={seconds}>for {name}"
        for name, seconds in DURATIONS.items()
        if seconds <= question["longest_seconds"]
    )
    # Enter presses the first button. That one is disabled, so that typing approves nothing.
    return (
        "<form method=post><button disabled hidden></button>"
        f'<input type=hidden name=token value="{token}">'
        f'<input type=hidden name=id value="{text(question["id"])}">'
        "<input name=reason placeholder=Reason aria-label=Reason maxlength=250> "
        f'<select name=seconds><option value="">for the usual time{durations}</select> '
        "<button name=verb value=approve>Approve</button> "
        "<button name=verb value=reject>Reject</button></form>"
    )


def outcome(question: Json) -> str:
    person = question.get("answered_by", {})
    by = f" by {person['user']}" if "user" in person else ""
    why = person.get("justification") or question.get("detail")
    return f"<p>{text(question['status'].capitalize() + by + (f': {why}' if why else ''))}</p>"


def text(value: str) -> str:
    """A sandbox chooses much of what is shown. It gets no markup, and no hidden character."""
    visible = (it if it.isprintable() else it.encode("unicode_escape").decode() for it in value)
    return html.escape("".join(visible))


def is_pending(question: Json) -> bool:
    return bool(question["status"] == "pending")


def read_lines(path: Path) -> list[str]:
    data = path.read_bytes()
    content = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    lines = [line.strip() for line in content.splitlines() if line.strip()]
    if not lines:
        raise ValueError(f"{path} is empty")
    return lines


JSON = {"Content-Type": "application/json"}
PAGE = {
    "Content-Type": "text/html; charset=utf-8",
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; "
    "form-action 'self'; frame-ancestors 'none'",
}
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem }
section { border: 1px solid #8886; border-radius: 8px; padding: 0 1rem 1rem; margin: 1rem 0 }
h2 { font: bold 1rem ui-monospace, monospace; margin-top: 1rem }
h2, dd { overflow-wrap: anywhere; overflow: hidden }
dl { display: grid; grid-template-columns: max-content 1fr } dt { color: #666 }
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--secret-file", type=Path, required=True, help="the webhook's secret")
    parser.add_argument("--users-file", type=Path, required=True, help="lines of NAME:PASSWORD")
    parser.add_argument("--address", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8098)
    options = parser.parse_args()
    try:
        receiver = Receiver(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"The questions are at http://{options.address}:{options.port}/", flush=True)
    receiver.serve_forever()


if __name__ == "__main__":
    main()
