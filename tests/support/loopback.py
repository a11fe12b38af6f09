"""Test doubles that speak HTTP on a free loopback port."""

import json
import threading
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeVar

Self = TypeVar("Self", bound="LoopbackServer")


class Exchange(BaseHTTPRequestHandler):
    """One request, on a connection of its own."""

    server: "LoopbackServer"

    def do_GET(self) -> None:
        try:
            self.server.answer(self)
        except ConnectionError:
            pass  # the client left

    do_HEAD = do_POST = do_GET

    def reply(self, status: int, body: Any = b"", headers: Mapping[str, object] | None = None) -> None:
        """A body that is not bytes is sent as JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class LoopbackServer(ThreadingHTTPServer):
    """Serves while its `with` block lasts."""

    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def answer(self, exchange: Exchange) -> None:
        raise NotImplementedError

    def __enter__(self: Self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *details: object) -> None:
        self.shutdown()
        self.server_close()
