"""A Hugging Face hub with one model, enough of one for huggingface_hub, and with faults on demand."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from .loopback import Exchange, LoopbackServer

MODEL = "org/tiny"
COMMIT = hashlib.sha1(b"first").hexdigest()
FILES_A_PAGE = 4


def is_large(name: str) -> bool:
    return name.endswith((".safetensors", ".gguf"))


def git_hash(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def digest_of(name: str, data: bytes) -> str:
    return hashlib.sha256(data).hexdigest() if is_large(name) else git_hash(data)


def reads_header(exchange: Exchange) -> bool:
    """A download asks for the rest of a file, and a check of its header for a bounded range."""
    return not exchange.headers.get("Range", "-").endswith("-")


class MockHub(LoopbackServer):
    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__()
        self.files = dict(files)
        self.revisions = {"main": COMMIT}
        self.large_files_url = self.later_pages_url = self.url

        self.tokens: list[str | None] = []  # each request's Authorization header
        self.downloads: list[tuple[str, int]] = []  # a file, and the first byte asked for
        self.header_reads: list[str] = []  # files of which only the start was asked for

        self.is_down = False
        self.takes_ranges = True
        self.bytes_a_connection: int | None = None
        self.corrupted: dict[str, bytes] = {}  # what is sent in a file's place
        self.overrides: dict[str, dict[str, Any]] = {}  # of a file's entry in the listing
        self.statuses: dict[str, list[int]] = {}  # of the next requests for a file
        self.rate_limit: Callable[[str], Mapping[str, object] | None] = lambda path: None  # a 429's headers
        self.before_sending: Callable[[str], object] = lambda name: None

    def answer(self, exchange: Exchange) -> None:
        self.tokens.append(exchange.headers["Authorization"])
        url = urlsplit(exchange.path)
        if self.is_down:
            exchange.reply(503)
        elif (headers := self.rate_limit(url.path)) is not None:
            exchange.reply(429, b"slow down", headers)
        elif match := re.fullmatch(f"/api/models/{MODEL}(?:/revision/([^/]+))?", url.path):
            revision = unquote(match[1] or "main")
            commit = revision if revision in self.revisions.values() else self.revisions.get(revision)
            exchange.reply(200 if commit else 404, {"id": MODEL, "sha": commit})
        elif url.path.startswith(f"/api/models/{MODEL}/tree/"):
            query = parse_qs(url.query)
            names = sorted(name for name in self.files if "recursive" in query or "/" not in name)
            end = int(query.get("cursor", ["0"])[0]) + FILES_A_PAGE
            kept = "recursive=true&" * ("recursive" in query)
            link = {"Link": f'<{self.later_pages_url}{url.path}?{kept}cursor={end}>; rel="next"'}
            page = [self.entry(name) for name in names[end - FILES_A_PAGE : end]]
            exchange.reply(200, page, link if end < len(names) else {})
        elif match := re.fullmatch(f"/{MODEL}/resolve/([^/]+)/(.+)", url.path):
            self.resolve(exchange, self.revisions.get(match[1], match[1]), match[2])
        elif url.path.startswith("/content/"):
            self.send_file(exchange, unquote(url.path.removeprefix("/content/")))
        else:
            exchange.reply(404)

    def entry(self, name: str) -> dict[str, Any]:
        data = self.files[name]
        entry = {"type": "file", "path": name, "size": len(data), "oid": digest_of(name, data)}
        if is_large(name):
            entry |= {
                "oid": git_hash(b"pointer"),
                "lfs": {"oid": entry["oid"], "size": len(data), "pointerSize": 7},
            }
        return entry | self.overrides.get(name, {})

    def resolve(self, exchange: Exchange, commit: str, quoted_name: str) -> None:
        name = unquote(quoted_name)
        if self.statuses.get(name) and not reads_header(exchange):
            exchange.reply(self.statuses[name].pop(0), b"not now")
        elif exchange.command == "HEAD":
            data = self.files[name]
            exchange.reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{digest_of(name, data)}"'})
        else:
            host = self.large_files_url if is_large(name) else ""
            exchange.reply(302, b"moved", {"Location": f"{host}/content/{quoted_name}"})

    def send_file(self, exchange: Exchange, name: str) -> None:
        if reads_header(exchange):
            self.header_reads.append(name)
            exchange.reply(206, self.files[name][: int(exchange.headers["Range"].split("-")[1]) + 1])
            return
        asked = int(exchange.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        self.downloads.append((name, asked))
        self.before_sending(name)
        start = asked if self.takes_ranges else 0
        rest = self.corrupted.get(name, self.files[name])[start:]
        exchange.reply(206 if start else 200, rest[: self.bytes_a_connection], {"Content-Length": len(rest)})
