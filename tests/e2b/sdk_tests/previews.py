"""They need routing by name."""

import asyncio

from websockets.asyncio.client import connect

from . import PATIENCE, Case, web

SERVER = r"""
import base64, hashlib, http.server

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        body = f"{self.path}\n{self.headers}".encode() + body
        self.send_response(200)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        key = self.headers.get("sec-websocket-key")
        if not key:
            return self.do_POST()
        digest = hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()).digest()
        self.send_response(101)
        self.send_header("upgrade", "websocket")
        self.send_header("connection", "upgrade")
        self.send_header("sec-websocket-accept", base64.b64encode(digest).decode())
        self.end_headers()
        while (head := self.rfile.read(6))[:1] == b"\x81":
            text = self.rfile.read(head[1] & 127)
            text = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(text)).upper()
            self.wfile.write(bytes([0x81, len(text)]) + text)
        self.close_connection = True

server = http.server.ThreadingHTTPServer(("127.0.0.1", 3000), Handler)
print("ready", flush=True)
server.serve_forever()
"""


# The library's threaded client reads and writes one TLS socket at once, and now and then hangs.
async def exchange(url, words):
    replies = []
    async with asyncio.timeout(PATIENCE), connect(url, open_timeout=None) as socket:
        for word in words:
            await socket.send(word)
            replies.append(await socket.recv())
    return replies


class Previews(Case):
    def serving(self, **options):
        box = self.create(**options)
        box.files.write("server.py", SERVER)
        server = box.commands.run("python3 server.py", background=True, timeout=0)
        next(iter(server))
        return box, f"https://{box.get_host(3000)}"

    def test_pages_and_websockets_reach_a_server_on_loopback(self):
        box, url = self.serving()
        page = web.post(f"{url}/a?b=c", content="x" * 3_000_000).text
        self.assertTrue(page.startswith("/a?b=c\n") and page.endswith("x" * 3_000_000))
        self.assertIn(f"host: {box.get_host(3000)}\n", page)
        replies = asyncio.run(exchange(url.replace("https", "wss"), ["one", "two"]))
        self.assertEqual(replies, ["ONE", "TWO"])
        closed = web.get(f"https://{box.get_host(3001)}")
        self.assertEqual((closed.status_code, "port is not open" in closed.text), (502, True))

    def test_a_private_port_needs_its_own_token_which_the_sandbox_never_sees(self):
        network = {"allow_public_traffic": False, "mask_request_host": "localhost:${PORT}"}
        box, url = self.serving(network=network)
        header, token = "E2B-Traffic-Access-Token", box.traffic_access_token
        for wrong in {}, {header: self.create().traffic_access_token}:
            self.assertEqual(web.get(url, headers=wrong).status_code, 403)
        page = web.get(url, headers={header: token}).text
        self.assertIn("host: localhost:3000\n", page)
        self.assertNotIn(token, page)

    def test_commands_files_and_code_are_never_public(self):
        box, other = self.create(), self.create()
        traffic = {"E2B-Traffic-Access-Token": box.traffic_access_token}
        for headers in {}, {"X-Access-Token": other._envd_access_token}, traffic:
            for port, path in (49983, "process.Process/List"), (49983, "files"), (49999, "execute"):
                answer = web.post(f"https://{box.get_host(port)}/{path}", json={}, headers=headers)
                self.assertEqual(answer.status_code, 401)
