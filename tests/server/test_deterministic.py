"""The switch for deterministic mode, and what it refuses. engine/test_simulation.c tests its promise."""

import pytest

from support import TINY
from support.expected import text_cases

MODEL = TINY / "tiny-dsa"
HANDOVERS = '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-tp", 2], "needs one rank"),
        (["--kv-transfer-config", HANDOVERS], "allows no handovers"),
        (["--host-experts", 2], "needs all experts on the device"),
        (["--max-num-batched-tokens", 15], "needs max_num_batched_tokens of at least 16"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(glim, flags, cause):
    result = glim.run("serve", MODEL, "--device", "cpu", "--port", 0, "--deterministic", *flags)
    assert result.returncode != 0
    assert f"deterministic mode {cause}" in result.stderr


@pytest.mark.parametrize("value", ["0", "1"])
def test_vllms_variable_switches_it_and_only_prompts_are_then_reused(glim, monkeypatch, value):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", value)
    case = text_cases("tiny-dsa")["count"]
    prompt, output = case["prompt_ids"], case["output_ids"][:64]
    assert len(prompt) < 64
    with glim.serve(MODEL, "--max-model-len", 256, "--enable-prompt-tokens-details") as server:
        first = server.post(
            "/v1/completions", prompt=prompt, max_tokens=64, temperature=0, return_token_ids=True
        )
        assert first["choices"][0]["token_ids"] == output
        replies = [server.post("/v1/completions", prompt=prompt + output, max_tokens=1) for _ in range(2)]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached == [0 if value == "1" else 64, 64]
