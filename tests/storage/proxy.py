"""A faulty HTTP proxy on loopback, to stand before a test server.

It keeps the Host header, so a signature that was made for the proxy holds at the server.
"""

import http.client
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

RESET = "close the connection, and tell the server nothing"
LOSE = "pass the request on, and lose the reply"
HOLD = "close the connection, and keep the request for `deliver`"
CUT = "send half of the reply's body"
FLIP = "flip a bit in the middle of the reply's body"
TRICKLE = "send the reply's body a byte at a time, with pauses"
HIDE = "answer 403 for 404, as S3 does to those who may not list"

_HOP_BY_HOP = {"connection", "expect", "transfer-encoding"}


class Refuse(NamedTuple):
    """Answer with an S3 error, and tell the server nothing."""

    status: int
    code: str
    message: str = "As planned."


class Answer(NamedTuple):
    """Answer with this text, and tell the server nothing."""

    text: str
    status: int = 200


@dataclass
class Request:
    number: int
    method: str
    target: str
    headers: dict = field(repr=False)
    size: int
    reply_size: int = 0

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def query(self):
        return self.target.partition("?")[2]

    @property
    def commits(self):
        """Whether this request puts an S3 archive in place."""
        completes = self.method == "POST" and "uploadId" in self.query
        puts = self.method == "PUT" and not self.query
        return (completes or puts) and self.path.endswith(("/manifest.json", ".zip"))


class Proxy(ThreadingHTTPServer):
    """`fault(request)` chooses what goes wrong, if anything. `requests` records all of them."""

    request_queue_size = 128

    def __init__(self, upstream, delay=0.0, bytes_a_second=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.delay = urlsplit(upstream).netloc, delay
        self.bytes_a_second = bytes_a_second
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.counting = threading.Lock()
        self.reset()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def reset(self, fault=None):
        self.fault = fault or (lambda request: None)
        self.requests, self.held = [], []

    def once(self, fault, when):
        """Fail only the first request that `when` accepts. `fault` may be a function to call."""
        pending = [fault]

        def choose(request):
            with suppress(IndexError):
                if when(request):
                    found = pending.pop()
                    return found() if callable(found) else found

        self.reset(choose)
        return pending

    def deliver(self):
        """Let the requests that were held reach the server at last. Return its statuses."""
        statuses = []
        for request, body in self.held:
            server = http.client.HTTPConnection(self.upstream)
            server.request(request.method, request.target, body, request.headers)
            statuses.append(server.getresponse().status)
            server.close()
        return statuses

    def handle_error(self, *arguments):
        """Clients hang up in these tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection(self.server.upstream)
        self.memory = bytearray()

    def finish(self):
        self.upstream.close()
        super().finish()

    def log_message(self, *arguments):
        pass

    def take(self, file, size):
        if len(self.memory) < size:
            self.memory = bytearray(size)
        view = memoryview(self.memory)[:size]
        if size and file.readinto(view) != size:
            raise ConnectionError
        return view

    def relay(self):
        proxy = self.server
        body = self.take(self.rfile, int(self.headers.get("Content-Length", 0)))
        headers = {k.lower(): v for k, v in self.headers.items() if k.lower() not in _HOP_BY_HOP}
        with proxy.counting:
            request = Request(len(proxy.requests) + 1, self.command, self.path, headers, len(body))
            proxy.requests.append(request)
        fault = proxy.fault(request)
        time.sleep(proxy.delay)
        if isinstance(fault, Refuse):
            return self.refuse(fault)
        if isinstance(fault, Answer):
            self.answer(fault.status, {"content-length": len(fault.text)})
            return self.wfile.write(b"" if self.command == "HEAD" else fault.text.encode())
        if fault is HOLD:
            proxy.held.append((request, bytes(body)))
        self.close_connection = fault in (RESET, HOLD, LOSE, CUT)
        if fault in (RESET, HOLD):
            return

        self.upstream.request(self.command, self.path, body or None, headers)
        reply = self.upstream.getresponse()
        data = self.take(reply, reply.length) if reply.length else bytearray(reply.read())
        request.reply_size = len(data)
        if reply.status >= 400:  # MinIO may hang up after a refusal, without saying so.
            self.upstream.close()
        if fault is LOSE:
            return
        if fault is HIDE and reply.status == 404:
            return self.refuse(Refuse(403, "AccessDenied"))
        if fault is FLIP and data:
            data[len(data) // 2] ^= 1
        headers = {k.lower(): v for k, v in reply.getheaders() if k.lower() not in _HOP_BY_HOP}
        self.answer(reply.status, {"content-length": len(data), **headers})
        while fault is TRICKLE and data:
            self.wfile.write(data[:1])
            data = data[1:]
            time.sleep(0.02)
        self.send(data[: len(data) // 2] if fault is CUT else data)

    def send(self, data):
        if not (rate := self.server.bytes_a_second):
            return self.wfile.write(data)
        began, step = time.monotonic(), rate // 20
        for start in range(0, len(data), step):
            piece = data[start : start + step]
            time.sleep(max(0, began + (start + len(piece)) / rate - time.monotonic()))
            self.wfile.write(piece)

    def refuse(self, fault):
        data = (
            f"<Error><Code>{fault.code}</Code><Message>{fault.message}</Message></Error>".encode()
        )
        self.answer(fault.status, {"content-length": len(data)})
        self.wfile.write(data)

    def answer(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("connection", "close")
        self.end_headers()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
