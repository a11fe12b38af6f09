"""The command line: options, start-up, and `glim chat`."""

import re
import shutil
import socket

import pytest

from support import ROOT, TINY
from support.expected import text_cases

FLASH = TINY / "tiny-flash"
SMALL = ["--max-model-len", 256, "--max-num-seqs", 2]


def test_version_and_overview(glim):
    version = r"glim \d+\.\d+\.\d+\ncommit: \S+\nGPUs: (none|CUDA 1\d\.\S+ for sm_.*)\n"
    libraries = r"linked: libevent 2\..*, XGrammar \d\S+\nfor images: libjpeg-turbo \d\.\d.*\n"
    libraries += r"opened on use: libcurl \d+\.\d+\.\d+, cuBLASLt .*\n"
    assert re.fullmatch(version + libraries, glim.run("--version").stdout)
    assert "glim serve MODEL" in glim.run("--help").stdout
    assert (glim.run().returncode, glim.run("sevre").returncode) == (2, 2)


@pytest.mark.parametrize(
    ("command", "page"), [("serve", "flags"), ("chat", "flags"), ("check", "operations")]
)
def test_the_manual_has_every_option_of_the_help(glim, command, page):
    options = set(re.findall(r"^  (--[a-z-]+)", glim.run(command, "--help").stdout, re.MULTILINE))
    assert "--model" in options
    assert options - {"--help", "--config"} <= set(
        re.findall(r"--[a-z-]+", (ROOT / f"docs/{page}.md").read_text())
    )


def test_help_groups_the_options_of_its_command(glim):
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)*)", glim.run("serve", "--help").stdout, re.MULTILINE))
    assert "--tensor-parallel-size, -tp N" in sections["Several GPUs and hosts"]
    assert all(sections.values()) and "Benchmarks" not in sections
    assert max(len(line) for text in sections.values() for line in text.splitlines()) <= 110


def test_the_default_address(glim):
    text = glim.run("serve", "-h").stdout
    assert "--host ADDRESS (default: 127.0.0.1)" in text
    assert "--port N (default: 8000)" in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "MODEL is missing"),
        (["a", "b"], "unexpected argument 'b'"),
        (["a", "--max-modle-len", "5"], "did you mean --max-model-len?"),
        (["a", "--" + "x" * 300], "unknown option"),
        (["a", "--"], "unknown option"),
        (["a", "--temperature", "0"], "unknown option --temperature"),
        (["a", "--max-num", "5"], "--max-num-seqs, --max-num-batched-tokens"),
        (["a", "--port"], "--port needs a value"),
        (["a", "--port", "--enforce-eager"], "--port needs a value"),
        (["a", "--port", "65536"], "from 0 to 65535, not '65536'"),
        (["a", "--max-model-len", "0"], "not '0'"),
        (["a", "--max-model-len", "1.5"], "not '1.5'"),
        (["a", "--max-model-len", "4G"], "not '4G'"),
        (["a", "--max-model-len", "8kb"], "not '8kb'"),
        (["a", "--max-model-len="], "not ''"),
        (["a", "--gpu-memory-util", "nan"], "--gpu-memory-utilization takes a number"),
        (["a", "--seed", "-3"], "not '-3'"),
        (["a", "--dtype", "half"], "auto|bfloat16|float32, not 'half'"),
        (["a", "--enforce-eager=1"], "takes no value"),
    ],
)
def test_bad_arguments_are_named(glim, arguments, words):
    result = glim.run("serve", *arguments)
    assert result.returncode == 2
    assert words in result.stderr


@pytest.mark.parametrize(
    ("flags", "length", "names"),
    [
        (["--max_model_len=2K", "--served-model-name=a_b"], 2048, ["a_b"]),
        (["--served", "a", "b", "--max-model", "1.1k", "--no-enforce-eager"], 1100, ["a", "b"]),
        (["--max-model-len", "-1", "--max-model-len", "300"], 300, [f"{FLASH}"]),
    ],
)
def test_spellings(glim, flags, length, names):
    with glim.serve(FLASH, "--max-num-seqs", 1, *flags) as server:
        models = server.http.get("/v1/models").json()["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [(name, length) for name in names]
    assert ("--max-model-len is given more than once" in server.log) == ("-1" in flags)
    assert "this machine only" in server.log


def test_a_busy_port_stops_start_up_before_the_model_is_read(glim, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        result = glim.run("serve", "--model", tmp_path / "absent", "--port", port)
    assert result.returncode == 1
    assert f"127.0.0.1 port {port}: Address already in use" in result.stderr


def test_a_missing_checkpoint_is_named(glim, tmp_path):
    result = glim.run("serve", tmp_path / "absent", "--port", 0)
    assert result.returncode == 1
    assert str(tmp_path / "absent") in result.stderr


def test_a_config_alone_serves_token_ids(glim, tmp_path):
    shutil.copy(FLASH / "config.json", tmp_path)
    with glim.serve(tmp_path, "--load-format", "dummy", "--skip-tokenizer-init", *SMALL) as server:
        request = {"prompt": [1, 2], "max_tokens": 3, "ignore_eos": True, "echo": True, "logprobs": 1}
        choice = server.post("/v1/completions", **request)["choices"][0]
        assert (choice["text"], len(choice["token_ids"])) == ("", 3)
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in [1, 2, *choice["token_ids"]]]
        for route, body in [
            ("/v1/completions", {"prompt": "text"}),
            ("/v1/completions", {"prompt": [1], "stop": "text"}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "text"}]}),
        ]:
            reply = server.http.post(route, json=body)
            assert (reply.status_code, "tokenizer" in reply.text) == (400, True)


@pytest.fixture
def talk(glim):
    return lambda said, *flags: glim.run(
        "chat", FLASH, "--device", glim.device, "--temperature", 0, *SMALL, *flags, stdin=said
    )


def assert_said(result, case):
    reasoning, answer = text_cases("tiny-flash")[case]["output_text"].split("</think>")
    assert result.stdout == answer + "\n"
    assert result.stderr.endswith(reasoning + "\n")


def test_chat_remembers_earlier_turns(talk):
    result = talk("My name is Zorb.\n\nWhat is my name?\r\nRepeat: 茶🍵 owl")
    answers = result.stdout.splitlines()
    assert (result.returncode, answers[1:]) == (0, ["Your name is Zorb.", "茶🍵 owl"])


def test_chat_reads_turns_from_a_file_saved_on_windows(talk):
    assert_said(talk("\ufeff\r\n你好\r\n"), "greeting")


def test_chat_passes_the_effort_to_the_template(talk):
    assert_said(talk("Hello\n", "--reasoning-effort", "low"), "low-effort")


def test_chat_through_a_pipe_stops_at_a_turn_that_fails(talk):
    result = talk("Hello\nHello\n", "--system-prompt", "owl " * 300)
    assert (result.returncode, result.stdout) == (1, "")
    assert "maximum context length is 256 tokens" in result.stderr
