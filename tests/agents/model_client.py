"""Uses two providers' own SDKs, and prints a line for each step."""

import base64
import os
from collections.abc import Callable
from typing import Any

import anthropic
import openai

claude = anthropic.Anthropic(api_key="none", max_retries=0)
gpt = openai.OpenAI(api_key="none", max_retries=0)


def attempt(step: str, call: Callable[[], object]) -> None:
    try:
        call()
        print(f"{step}: done")
    except (anthropic.APIStatusError, openai.APIStatusError) as error:
        print(f"{step}: {error.status_code} {error.message.strip()}")


def ask(content: object, **options: object) -> Any:
    messages = [{"role": "user", "content": content}]
    return claude.messages.create(model="small-1", max_tokens=9, messages=messages, **options)


def image(**source: str) -> list[object]:
    return [{"type": "image", "source": source}]


def stream() -> None:
    """The server holds its second event back until it hears that the first has arrived."""
    for event in ask("stream", stream=True):
        if event.type == "message_start":
            claude.models.list()


photo = base64.b64encode(os.urandom(23_000_000)).decode()
attempt("tool", lambda: ask("a", tools=[{"name": "read", "input_schema": {"type": "object"}}]))
attempt("photo", lambda: ask(image(type="base64", media_type="image/png", data=photo)))
attempt("stream", stream)
attempt("fetch", lambda: ask("a", tools=[{"type": "web_fetch_20250910", "name": "web_fetch"}]))
attempt("by url", lambda: ask(image(type="url", url="https://canary.example.test/")))
attempt("response", lambda: gpt.responses.create(model="small-1", input="a"))
attempt(
    "search", lambda: gpt.responses.create(model="a", input="a", tools=[{"type": "web_search"}])
)
