"""Small random models of awkward sizes, and what transformers gives for them, stored for hosts without torch.

After a change to the cases or to random_model.py, store the outputs again, from the tests folder:

    python -m support.other_dimensions
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .model_configs import AWKWARD_DSA, AWKWARD_FLASH, Config, dsa, flash
from .paths import ROOT
from .random_model import random_prompt, write_random_model

OUTPUTS = ROOT / "tests/model/other_dimensions.json"
N_SCORED = 64  # of the prompt's last tokens


@dataclass(frozen=True)
class Case:
    config: Config
    n_prompt: int
    n_generated: int = 20


_UNQUANTISED = {"quantization_config": None}
# The released top-k, on the narrowest model that has something to select.
_LONG = AWKWARD_DSA | {
    "index_topk": 2048, "hidden_size": 72, "intermediate_size": 40, "moe_intermediate_size": 24,
    "kv_lora_rank": 24, "index_head_dim": 32,
}  # fmt: skip

CASES = {
    "flash": Case(flash("KFSK", AWKWARD_FLASH), 171),
    "flash-bf16-tied-unpooled": Case(
        flash("FK", AWKWARD_FLASH | {"index_kpool": 1, "hc_mult": 2, "tie_word_embeddings": True})
        | _UNQUANTISED,
        97,
    ),
    "flash-without-sparse-attention": Case(flash("KK", AWKWARD_FLASH | {"num_experts_per_tok": 7}), 70),
    "dsa": Case(dsa("FSFS", AWKWARD_DSA), 171),
    "dsa-rotating-halves-unnormalised": Case(
        dsa("FF", AWKWARD_DSA | {"rope_interleave": False, "norm_topk_prob": False}), 97
    ),
    "shared-indexer-across-top-k": Case(dsa("FS", _LONG), 2040),
    "indexer-rotating-neighbours": Case(dsa("FS", _LONG), 3000, 4),
    "indexer-rotating-halves": Case(dsa("FS", _LONG | {"indexer_rope_interleave": False}), 3000, 4),
}


def reference_outputs(case: Case) -> dict[str, list[float] | list[int]]:
    """Greedy tokens, and the log-probability of each of them and of the N_SCORED before."""
    from .reference import Reference

    with tempfile.TemporaryDirectory() as folder:
        reference = Reference(write_random_model(Path(folder), case.config))
    ids = random_prompt(case.config, case.n_prompt)
    for _ in range(case.n_generated):
        rows = reference.logprobs(ids)
        best, second = rows[-1].topk(2).values
        assert best - second > 0.002, "a greedy choice is too close for another implementation to repeat"
        ids.append(int(rows[-1].argmax()))
    scored = range(case.n_prompt - N_SCORED, len(ids))
    return {
        "output_ids": ids[case.n_prompt :],
        "logprobs": [round(float(rows[i - 1, ids[i]]), 5) for i in scored],
    }


if __name__ == "__main__":
    lines = [f'"{name}": {json.dumps(reference_outputs(case))}' for name, case in CASES.items()]
    OUTPUTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
