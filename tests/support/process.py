"""Runs the glim program: to its end, or as a server on a free loopback port."""

import json
import re
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

TIMEOUT_S = 300.0
LISTENING = r"listening on https?://127\.0\.0\.1:(\d+)"


class Server:
    """A running `glim serve`, with everything that it has logged so far."""

    def __init__(self, command: Sequence[str], ready: str = LISTENING) -> None:
        """Returns once it has logged `ready`, whose one group is its port."""
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self.log = ""
        self._log_ended = False
        self._log_changed = threading.Condition()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        try:
            self.port = int(self.wait_for_log(ready)[1])
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url, timeout=TIMEOUT_S, trust_env=False, limits=httpx.Limits(max_connections=None)
        )

    def _read_log(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                with self._log_changed:
                    self.log += line
                    self._log_changed.notify_all()
        with self._log_changed:
            self._log_ended = True
            self._log_changed.notify_all()

    def wait_for_log(self, pattern: str, start: int = 0, timeout: float = TIMEOUT_S) -> re.Match[str]:
        """The first match in log[start:], once there is one."""
        with self._log_changed:
            self._log_changed.wait_for(
                lambda: self._log_ended or re.search(pattern, self.log[start:]), timeout
            )
            match = re.search(pattern, self.log[start:])
        assert match, f"glim never logged {pattern!r}:\n{self.log[-5000:]}"
        return match

    def post(self, route: str, **body: Any) -> Any:
        """The JSON reply to a request that must succeed."""
        reply = self.http.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, route: str, **body: Any) -> list[Any]:
        """The events of a streamed request that must succeed. Each must be valid UTF-8 on its own."""
        reply = self.http.post(route, json=body | {"stream": True})
        assert reply.status_code == 200, reply.text
        *events, done, rest = reply.content.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"")
        assert all(event.startswith(b"data: ") for event in events)
        return [json.loads(event.removeprefix(b"data: ").decode()) for event in events]

    def named_events(self, route: str, **body: Any) -> list[Any]:
        """As stream(), for the dialects that name each event after its type."""
        reply = self.http.post(route, json=body | {"stream": True})
        assert reply.status_code == 200, reply.text
        events = []
        for text in reply.content.removesuffix(b"\n\n").split(b"\n\n"):
            name, data = text.decode().split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
        return events

    def metric(self, name: str) -> float:
        """The value of a metric that has one."""
        (value,) = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.http.get("/metrics").text, re.M)
        return float(value)

    def peak_megabytes(self) -> float:
        """The most memory that the process has had resident."""
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(kilobytes) / 1024

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Ends the process, unless it has ended, and returns its exit status."""
        self.process.send_signal(how)
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._reader.join(10)
        return self.process.returncode


@dataclass(frozen=True)
class Glim:
    command: Sequence[str]
    device: str
    kernels: str | None = None
    emulate_arch: str | None = None

    @property
    def is_sanitized(self) -> bool:
        """Its times and its memory then say nothing about the product's."""
        return bool(re.search(rb"__[at]san_init", Path(self.command[-1]).read_bytes()))

    def run(
        self, *args: object, stdin: str = "", timeout: float = TIMEOUT_S
    ) -> subprocess.CompletedProcess[str]:
        """Runs `glim ARGS` to its end, which may be a refusal but not a crash or a sanitizer's report."""
        result = subprocess.run(
            [*self.command, *map(str, args)],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
        assert result.returncode >= 0, result.stderr
        assert not re.search(r"Sanitizer|runtime error:", result.stderr), result.stderr
        return result

    @contextmanager
    def serve(
        self, model: Path, *flags: object, exit_status: int | None = 0, ready: str = LISTENING
    ) -> Iterator[Server]:
        """Serves a model on the chosen device, and afterwards checks how the server exits."""
        device = [] if "--device" in flags else ["--device", self.device]
        if device and self.kernels:
            device += ["--kernels", self.kernels]
        if device and self.emulate_arch:
            device += ["--emulate-arch", self.emulate_arch]
        # The default host tier would pin gigabytes for each server. The tests of that tier give it a size.
        if device and self.device != "cpu" and not re.search("kv-offloading|OffloadingConnector", str(flags)):
            device += ["--kv-offloading-size", "0"]
        # On a busy machine, any stream could otherwise get a keep-alive that its test does not expect.
        quiet = [] if "--sse-keep-alive-interval" in flags else ["--sse-keep-alive-interval", "0"]
        arguments = ["serve", str(model), "--port", "0", *device, *quiet, *map(str, flags)]
        server = Server([*self.command, *arguments], ready)
        try:
            with server.http:
                yield server
        except BaseException:
            server.stop()
            print(server.log[-5000:])
            raise
        status = server.stop()
        assert exit_status in (status, None), f"glim exited with status {status}:\n{server.log[-8000:]}"
