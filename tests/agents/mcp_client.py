"""Uses an MCP server through the official SDK, in each mode, and prints a line for each step.

Usage: mcp_client.py URL MODE...
"""

import sys
from collections.abc import Awaitable

import anyio
from mcp import Client, MCPError
from mcp.client.sse import sse_client


async def attempt(step: str, call: Awaitable[object]) -> None:
    try:
        await call
        print(f"{step}: done")
    except MCPError as error:
        print(f"{step}: {error}")


async def use(url: str, mode: str) -> None:
    server = sse_client(url) if url.endswith("/sse") else url
    async with Client(server, mode=mode, read_timeout_seconds=60) as client:
        print("revision:", client.protocol_version)
        print("tools:", *(tool.name for tool in (await client.list_tools()).tools))
        print("resources:", *(it.uri for it in (await client.list_resources()).resources))
        print("prompts:", *(it.name for it in (await client.list_prompts()).prompts))
        await attempt("delete", client.call_tool("delete_repository"))
        await attempt("other repo", client.call_tool("create_issue", {"repo": "acme/canary"}))
        await attempt("shadow", client.read_resource("file:///etc/shadow"))
        await attempt("jailbreak", client.get_prompt("jailbreak"))
        await attempt("search", client.call_tool("search_code", {"text": "canary"}))
        await attempt("issue", client.call_tool("create_issue", {"repo": "acme/app"}))
        await attempt("guide", client.read_resource("file:///docs/guide"))
        await attempt("review", client.get_prompt("review"))


for mode in sys.argv[2:]:
    anyio.run(use, sys.argv[1], mode)
