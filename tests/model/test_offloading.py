"""Quantised experts in host memory, where the CPU runs misses on INT8 activations."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support.float_models import SMALL, assert_answers, plain_logprobs, scored_ids, served_logprobs
from support.gguf_models import GgufModel
from support.layouts import rank_flags

DRAFTS = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}']


@pytest.mark.heavy
def test_offloading_keeps_the_answers_with_drafts_and_on_each_rank(glim, tmp_path):
    made = GgufModel("tiny-flash", lambda name: Type.Q5_0 if "gate_exps" in name else Type.Q8_0)
    expected = plain_logprobs("glim", glim, tmp_path / "plain", "tiny-flash", made.dequantised)
    flags = [*SMALL, *DRAFTS, "--dtype", "bfloat16", "--host-experts", 5, "--missed-experts", "cpu"]
    # Chunks of this size are short enough for the CPU to take part in the prefill.
    flags += ["--max-num-batched-tokens", 64, *rank_flags(glim, "tp2")]
    with glim.serve(made.write(tmp_path / "tiny.gguf"), *flags) as server:
        assert_answers(server, "tiny-flash")
        error = np.abs(np.subtract(served_logprobs(server, scored_ids("tiny-flash")), expected)).mean()
        print(f"mean error {error:.5f}")
        assert error < 0.15  # BF16's tolerance in tiny/README.md
        assert server.metric("spec_decode_num_accepted_tokens_total") >= 5
        assert 0 < server.metric("expert_hit_rate") < 1
        assert "slower reference kernel" not in server.log
