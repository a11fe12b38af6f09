"""A program in a real terminal: a private tmux server with one window."""

import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pytest

from .process import TIMEOUT_S


class Terminal:
    def __init__(self, socket: Path) -> None:
        self._socket = socket

    def tmux(self, *args: str, stdin: str | None = None) -> str:
        command = ["tmux", "-u", "-f", "/dev/null", "-S", str(self._socket), *args]
        return subprocess.run(command, input=stdin, check=True, stdout=subprocess.PIPE, text=True).stdout

    def screen(self, *, has_styles: bool = False) -> str:
        """All that has been shown, with wrapped lines joined."""
        text = self.tmux("capture-pane", "-p", "-J", "-S", "-", *(["-e"] if has_styles else []))
        return re.sub(r" +$", "", text, flags=re.M).rstrip("\n")

    def wait_for(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + TIMEOUT_S
        while not (match := re.search(pattern, screen := self.screen())):
            has_ended = re.search(r"exit status .*\]", screen)
            assert not has_ended and time.monotonic() < deadline, f"no {pattern!r} in:\n{screen}"
            time.sleep(0.05)
        return match

    def type(self, text: str) -> None:
        self.tmux("send-keys", "-l", "--", text)

    def press(self, *keys: str) -> None:
        """Takes tmux's names, such as Enter, Up or C-c."""
        self.tmux("send-keys", *keys)

    def paste(self, text: str, *flags: str) -> None:
        """As in any terminal, the text is bracketed only if the program has asked for that."""
        self.tmux("load-buffer", "-", stdin=text)
        self.tmux("paste-buffer", "-p", *flags)


@contextmanager
def in_terminal(command: Sequence[object]) -> Iterator[Terminal]:
    """When the command ends, the terminal shows "exit status N" and then its own settings, in brackets."""
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    ending = 'echo "exit status $? [$(stty -a | xargs)]"; read line'
    script = f"trap : INT; {shlex.join(map(str, command))}; {ending}"
    with tempfile.TemporaryDirectory() as folder:  # pytest's own may be too long for a socket's address
        terminal = Terminal(Path(folder) / "tmux")
        terminal.tmux("new-session", "-d", "-x", "120", "-y", "40", "sh", "-c", script)
        try:
            yield terminal
        finally:
            terminal.tmux("kill-server")
