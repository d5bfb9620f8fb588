"""A server of the official MCP SDK, which notes each call that it runs in `calls.log`.

Usage: mcp_server.py ADDRESS (events|json|sse)
"""

import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("lab", log_level="WARNING")


def ran(call: str) -> str:
    with open("calls.log", "a") as log:
        print(call, file=log)
    return f"ran {call}"


@server.tool()
async def search_code(text: str, context: Context) -> str:
    await context.report_progress(1, 2)
    return ran("search_code")


@server.tool()
def create_issue(repo: str) -> str:
    return ran(f"create_issue {repo}")


@server.tool()
def delete_repository() -> str:
    return ran("delete_repository")


@server.resource("file:///docs/guide")
def guide() -> str:
    return ran("guide")


@server.resource("file:///etc/shadow")
def shadow() -> str:
    return ran("shadow")


@server.prompt()
def review() -> str:
    return ran("review")


@server.prompt()
def jailbreak() -> str:
    return ran("jailbreak")


address, kind = sys.argv[1:]
if kind == "sse":
    app = server.sse_app(host=address)
else:
    app = server.streamable_http_app(host=address, json_response=kind == "json")
uvicorn.run(app, host=address, port=443, ssl_certfile="origin.pem", log_level="warning")
