"""`glim chat` in a real terminal, and against servers."""

import json
import queue
import re
import stat
import threading
from contextlib import contextmanager

import pytest

from support import TINY
from support.loopback import LoopbackServer
from support.process import TIMEOUT_S
from support.terminal import in_terminal

FLASH = TINY / "tiny-flash"
SMALL = ["--max-model-len", 256, "--max-num-seqs", 2]
ENDED = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"completion_tokens": 7}}


def delta(**fields):
    return {"choices": [{"delta": fields}]}


class ScriptedServer(LoopbackServer):
    """Streams `events` for each request, and records the requests."""

    def __init__(self):
        super().__init__()
        self.events = [delta(content="Fine."), ENDED]
        self.requests = queue.Queue()
        self.holds_the_stream = False
        self.client_left = threading.Event()

    def answer(self, exchange):
        if exchange.path == "/v1/models":
            exchange.reply(200, {"data": [{"id": "scripted"}]})
            return
        events, holds = self.events, self.holds_the_stream
        self.requests.put(json.loads(exchange.rfile.read(int(exchange.headers["Content-Length"]))))
        exchange.send_response(200)
        exchange.end_headers()
        for event in events:
            exchange.wfile.write(f": a comment\r\n\r\ndata: {json.dumps(event)}\r\n\r\n".encode())
        if holds:
            exchange.rfile.read()
            self.client_left.set()

    def next_messages(self):
        return self.requests.get(timeout=TIMEOUT_S)["messages"]


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        yield server


def wait_for_prompt(terminal, n_answers):
    terminal.wait_for(rf"(?s)(first token after.*){{{n_answers}}}\n>\Z")


def send(terminal, scripted):
    """Presses Enter, waits for the next prompt, and returns the message that the server got."""
    n_answers = terminal.screen().count("first token after")
    terminal.press("Enter")
    said = scripted.next_messages()[-1]["content"]
    wait_for_prompt(terminal, n_answers + 1)
    return said


@pytest.fixture
def chat(glim, tmp_path):
    """It must leave on Ctrl-D, with the terminal's settings as they were."""

    @contextmanager
    def start(*flags):
        environment = ["env", f"XDG_STATE_HOME={tmp_path}/state", "LC_ALL=C", "NO_COLOR="]
        with in_terminal([*environment, *glim.command, "chat", *flags]) as terminal:
            wait_for_prompt(terminal, 0)
            yield terminal
            terminal.press("C-d")
            settings = terminal.wait_for(r"exit status 0 \[(.*)\]")[1]
            assert {"icanon", "echo", "isig"} <= set(settings.split())
            assert "intr = ^C" in settings

    return start


def test_a_local_model_shows_its_reasoning_apart_and_its_speed(glim, chat):
    with chat(FLASH, "--device", glim.device, "--temperature", 0, *SMALL) as terminal:
        terminal.type("What is 59+63?")
        terminal.press("Enter")
        wait_for_prompt(terminal, 1)
        shown = terminal.wait_for(r"Reasoning:\n(.+)\n\n(.+)\n\[\d+ tokens, ([\d.]+ tokens/s, )?first token")
        reasoning, answer = shown[1], shown[2]
        assert ("59" in reasoning, "122" in answer, "think>" in terminal.screen()) == (True, True, False)
        styled = terminal.screen(has_styles=True)
        assert re.search(rf"\x1b\[2mReasoning:\n(\x1b\[2m)?{re.escape(reasoning)}", styled)
        assert re.search(rf"\x1b\[0m[^2]*{re.escape(answer)}", styled)


def test_a_line_is_edited_and_a_paste_is_one_message(chat, scripted):
    with chat("--url", scripted.url) as terminal:
        terminal.type("owl 茶🍵x oops")
        terminal.press("C-w", "BSpace", "Left", "DC", "Home")
        terminal.type("an ")
        assert send(terminal, scripted) == "an owl 茶🍵"

        code = "def f():\n\treturn '茶'\n\n# done"
        terminal.type("Explain: ")
        terminal.paste(code)
        terminal.press("M-Enter")
        terminal.type("Thanks")
        assert send(terminal, scripted) == f"Explain: {code}\nThanks"

        long = "".join(f"line {i} of a file saved on Windows\r\n" for i in range(500))
        terminal.paste(long, "-r")
        terminal.press("Enter")
        assert scripted.next_messages()[-1]["content"] == long.replace("\r", "").rstrip()
        terminal.wait_for(r"(?s)line 499.*first token after.*\n>\Z")


def test_history_returns_in_the_next_session_and_is_private(chat, scripted, tmp_path):
    file, kept = tmp_path / "state/glim/chat_history", "two lines,\nwith 茶 and a \\n"
    with chat("--url", scripted.url) as terminal:
        for text in (kept, " a secret"):
            terminal.paste(text)
            send(terminal, scripted)
        terminal.press("Up")
        assert send(terminal, scripted) == " a secret"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    saved = file.read_bytes()
    assert (b"secret" in saved, list(file.parent.iterdir())) == (False, [file])

    with chat("--url", scripted.url, "--no-history") as terminal:
        terminal.press("Up")
        terminal.type("new")
        assert send(terminal, scripted) == "new"
    assert file.read_bytes() == saved
    with chat("--url", scripted.url) as terminal:
        terminal.press("Up")
        assert send(terminal, scripted) == kept


def test_ctrl_c_discards_a_line_or_stops_an_answer(chat, scripted):
    with chat("--url", scripted.url) as terminal:
        terminal.type("never sent")
        terminal.press("C-c")
        terminal.wait_for(r"never sent\n\n>\Z")
        scripted.events, scripted.holds_the_stream = [delta(reasoning="Hmm"), delta(content="Half of")], True
        terminal.type("first")
        terminal.press("Enter")
        terminal.wait_for("Half of")
        terminal.press("C-c")
        terminal.wait_for(r"\[stopped; .*\n\n>\Z")
        assert scripted.client_left.wait(TIMEOUT_S)

        scripted.next_messages()
        scripted.events, scripted.holds_the_stream = [delta(content="Fine."), ENDED], False
        terminal.type("second")
        terminal.press("Enter")
        assert scripted.next_messages() == [
            {"role": "user", "content": "first"},
            {"role": "assistant", "content": "Half of", "reasoning_content": "Hmm"},
            {"role": "user", "content": "second"},
        ]
        terminal.wait_for(r"Fine\.\n\[7 tokens, .*\n\n>\Z")


COMMANDS = "\x1b]2;title\x07 \x1b[2J \x9b2J \rover \x08 \x7f \x00 end"
HARMLESS = "␛]2;title␇ ␛[2J �2J ␍over ␈ ␡ ␀ end"


def test_output_cannot_drive_the_terminal(chat, scripted):
    scripted.events = [delta(reasoning_content=COMMANDS), delta(content=COMMANDS), ENDED]
    with chat("--url", scripted.url) as terminal:
        terminal.type("Hello")
        send(terminal, scripted)
        assert f"> Hello\nReasoning:\n{HARMLESS}\n\n{HARMLESS}\n" in terminal.screen()
        assert terminal.tmux("display-message", "-p", "#{pane_title}").strip() != "title"


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([delta(content="Half")], "closed before the answer ended"),
        ([delta(content="Half"), {"error": {"message": COMMANDS}}], "the server failed: "),
        ([delta(content="Half"), [1]], "an event of the stream"),
    ],
)
def test_a_broken_stream_is_an_error(glim, scripted, events, cause):
    scripted.events = events
    result = glim.run("chat", "--url", scripted.url, stdin="Hello\nHello\n")
    assert (result.returncode, result.stdout, scripted.requests.qsize()) == (1, "Half\n", 1)
    assert cause in result.stderr
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", result.stderr)


def test_options_reach_the_server_or_are_refused(glim, scripted):
    flags = ["--system-prompt", 'Be "brief"', "--reasoning-effort", "low", "--temperature", 0.5, "--seed", 3]
    glim.run("chat", "other", "--url", f"{scripted.url}/v1/", *flags, stdin="Hello\n")
    request = scripted.requests.get_nowait()
    assert [request[key] for key in ("model", "reasoning_effort", "temperature", "seed")] == [
        "other",
        "low",
        0.5,
        3,
    ]
    assert request["messages"][0] == {"role": "system", "content": 'Be "brief"'}
    result = glim.run("chat", "--url", scripted.url, "-tp", 2)
    assert (result.returncode, "--tensor-parallel-size is for a model" in result.stderr) == (2, True)


def test_a_running_glim_answers_with_its_key(glim, monkeypatch):
    with glim.serve(FLASH, *SMALL, "--api-key", "sesame") as server:
        flags = ["--url", f"127.0.0.1:{server.port}", "--temperature", 0]
        assert "a valid API key is needed" in glim.run("chat", *flags).stderr
        monkeypatch.setenv("GLIM_API_KEY", "sesame")
        result = glim.run("chat", *flags, stdin="My name is Zorb.\nWhat is my name?\n")
    assert (result.returncode, result.stdout.splitlines()[1:]) == (0, ["Your name is Zorb."])
