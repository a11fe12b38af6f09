"""Each turn of the real Claude Code and Codex recomputes at most a page, with GLM's own template and with MTP on.

The live tests also check that a reply comes back in the next prompt exactly as it was generated. They save the
clients' requests in the folder that GLIM_RECORDINGS names. The replay sends those to `flash-deep` with
`--device cuda`, and needs neither client. Pass `-s` to see each turn.
"""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from agents.clients import claude_code, codex
from agents.relay import LAST_WORDS, SUBAGENT_TASK, Call, Exchange, relayed
from support import TINY, shared_path
from support.bench_models import FLASH_DEEP, with_two_answers, write_config, write_weights
from support.model_configs import flash, kda
from support.random_model import sample_from_name

PAGE, N_REASONING_TOKENS, N_REPLAYED_TOKENS = 64, 200, 80
TASK = "Tidy this project."
CODE = 'def greet(name):\n\tprint(f"Hello, {name}!")  # 茶 <b>\\\n'
ROUTES = ["/v1/messages", "/v1/responses"]
TOKENS = {"eos_token_id": [900, 907, 909], "pad_token_id": 900}
NARROW = TOKENS | kda(1, 16) | {
    "vocab_size": 936, "num_nextn_predict_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "q_lora_rank": 16,
    "kv_lora_rank": 16, "qk_nope_head_dim": 16, "v_head_dim": 16, "index_n_heads": 1, "index_head_dim": 16,
    "index_topk": 16, "index_kpool": 8, "intermediate_size": 16, "moe_intermediate_size": 16, "n_routed_experts": 2,
    "num_experts_per_tok": 1,
}  # fmt: skip

live = pytest.mark.skipif("GLIM_AGENTS" not in os.environ, reason="tests/agents/run runs these")
pytestmark = pytest.mark.skipif("GLIM_RECORDINGS" not in os.environ, reason="tests/agents/run runs these")


def write_tokenizer(folder):
    """Has GLM's added tokens and single bytes, and returns the bytes' ids. A random model could otherwise spell a
    text in other tokens than the tokenizer does, which a trained one seldom would."""
    tokenizer = json.loads((TINY / "tiny-flash/tokenizer.json").read_text())
    # The longer tokens become texts that start with the byte FF, which UTF-8 never has.
    vocab = {token if len(token) == 1 else f"ÿ{i}": i for token, i in tokenizer["model"]["vocab"].items()}
    tokenizer["model"] |= {"vocab": vocab, "merges": []}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(TINY / "tiny-flash/tokenizer_config.json", folder)
    shutil.copy(shared_path("models/GLM-5.3-Flash/chat_template.jinja"), folder)
    return vocab


@pytest.fixture
def server(glim, tmp_path):
    folder = tmp_path / "model"
    vocab = write_tokenizer(folder)
    flags = [
        "--served-model-name",
        "glm",
        "--max-model-len",
        200_000,
        "--max-num-seqs",
        4,
        "--language-model-only",
    ]
    flags += [
        "--speculative-config",
        json.dumps({"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}),
    ]
    flags += ["--override-generation-config", json.dumps({"temperature": 0}), "--sse-keep-alive-interval", 15]
    if glim.device == "cuda":
        write_config(folder, replace(FLASH_DEEP, changes=FLASH_DEEP.changes | TOKENS).config(has_mtp=True))
        flags += ["--load-format", "dummy"]
    else:
        # It reasons in letters and line breaks, so a client or a template that trims the reasoning is found out.
        write_weights(folder, flash("KF", NARROW), with_two_answers(sample_from_name, vocab["a"], vocab["Ċ"]))
    with glim.serve(folder, *flags) as running:
        yield running
        assert running.metric("spec_decode_num_drafts_total") > 0


@pytest.fixture
def project(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path / "project"], check=True)
    (tmp_path / "project/README").write_text("".join(f"Line {i} of the manual.\n" for i in range(50)))
    return tmp_path / "project"


@dataclass(frozen=True)
class Usage:
    n_prompt: int
    n_cached: int
    n_output: int


def usage_of(exchange):
    assert exchange.status == 200, exchange.reply
    usage = {}
    for line in exchange.reply.split("\n"):
        if line.startswith("data: "):
            event = json.loads(line.removeprefix("data: "))
            usage |= (event.get("message") or event.get("response") or event).get("usage") or {}
    if exchange.route == "/v1/responses":
        return Usage(
            usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
        )
    n_prompt = sum(count or 0 for name, count in usage.items() if name.endswith("input_tokens"))
    return Usage(n_prompt, usage["cache_read_input_tokens"], usage["output_tokens"])


def assert_turns_recompute_at_most_a_page(exchanges, replies_come_back):
    """What is not new in a turn is its conversation's last prompt, and any reply to it that the client has sent back."""
    last, recomputed = {}, []
    for exchange in exchanges:
        if not exchange.request.get("tools"):  # such as a request for a session's title
            continue
        usage, n_known = usage_of(exchange), last.get(exchange.is_subagent)
        # No step has read a reply's last token. Claude Code adds an argument to each Edit, so that call is new.
        n_kept = N_REASONING_TOKENS + 1 if '"name":"Edit"' in exchange.reply else usage.n_output - 1
        last[exchange.is_subagent] = usage.n_prompt + n_kept * replies_come_back
        line = f"\n{'subagent' if exchange.is_subagent else 'main':8} {usage}"
        if n_known:
            recomputed.append(max(n_known - usage.n_cached, 0))
            line += f", recomputed {recomputed[-1]}"
        print(line, end="")
    assert len(recomputed) >= 5
    assert max(recomputed) <= PAGE, recomputed


def record_and_check(name, session, results):
    assert all(result.returncode == 0 and LAST_WORDS in result.stdout for result in results)
    assert session.n_steps_taken == len(session.script)
    exchanges = [x for x in session.exchanges if x.route in ROUTES]
    recordings = Path(os.environ["GLIM_RECORDINGS"])
    recordings.mkdir(parents=True, exist_ok=True)
    (recordings / f"{name}.json").write_text(json.dumps([vars(x) for x in exchanges]))
    assert_turns_recompute_at_most_a_page(exchanges, replies_come_back=True)


@live
def test_live_claude_code(server, project):
    file = str(project / "greet.py")
    script = [
        Call("Read", {"file_path": str(project / "README"), "limit": 40}),
        Call("Write", {"file_path": file, "content": CODE}),
        Call("Edit", {"file_path": file, "old_string": "Hello", "new_string": "Welcome"}),
        None,
        Call("Bash", {"command": "ls", "description": "List the files"}),
        Call("Agent", {"description": "Survey", "prompt": SUBAGENT_TASK, "subagent_type": "Explore"}),
    ]
    with relayed(
        server.url, TASK, script, n_reasoning_tokens=N_REASONING_TOKENS, keeps_all_tools=True
    ) as session:
        results = [
            claude_code(session.url, project, "-p", TASK),
            claude_code(session.url, project, "--continue", "-p", "Now check the result."),
        ]
    assert "Welcome" in (project / "greet.py").read_text()
    record_and_check("claude-code", session, results)


@live
def test_live_codex(server, project):
    lines = "".join(f"+{line}\n" for line in CODE.splitlines())
    script = [
        Call("exec_command", {"cmd": "cat README", "yield_time_ms": 5000}),
        Call("apply_patch", f"*** Begin Patch\n*** Add File: greet.py\n{lines}*** End Patch\n"),
        None,
        Call("multi_agent_v1__spawn_agent", {"message": SUBAGENT_TASK}),
        Call("get_goal", {}, awaits_subagent=True),
    ]
    with relayed(server.url, TASK, script, n_reasoning_tokens=N_REASONING_TOKENS) as session:
        results = [
            codex(session.url, project, TASK),
            codex(session.url, project, "resume", "--last", "Now check the result."),
        ]
    assert (project / "greet.py").read_text() == CODE
    record_and_check("codex", session, results)


@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_replay(server, name):
    """The requests are as the client sent them, but for a limit on the output. This model's replies are not the recorded ones."""
    exchanges = []
    for fields in json.loads((Path(os.environ["GLIM_RECORDINGS"]) / f"{name}.json").read_text()):
        recorded = Exchange(**fields)
        limit = "max_output_tokens" if recorded.route == "/v1/responses" else "max_tokens"
        reply = server.http.post(recorded.route, json=recorded.request | {limit: N_REPLAYED_TOKENS})
        exchanges.append(replace(recorded, status=reply.status_code, reply=reply.text))
    assert_turns_recompute_at_most_a_page(exchanges, replies_come_back=False)
