"""Small random Qwen3 and Llama models, and what transformers gives for them, stored for hosts without torch.

After a change to the cases or to random_model.py, store the outputs again, from the tests folder:

    python -m support.dense_models
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from .model_configs import Config, dense
from .paths import ROOT
from .random_model import random_prompt, write_random_model

OUTPUTS = ROOT / "tests/model/dense_models.json"
N_PROMPT, N_GENERATED = 310, 20  # which ends in the next page
N_SCORED = 128  # of the last tokens

# With so few original positions, the prompt meets pairs that are slowed, blended and left alone.
LLAMA3_ROPE = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}  # fmt: skip

CASES = {
    "qwen3-tied": dense("Qwen3", {
        "hidden_size": 144, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000}, "tie_word_embeddings": True,
    }),
    "llama3-scaled": dense("Llama", {
        "hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "rope_theta": 500000, "rope_scaling": LLAMA3_ROPE,
    }),
    "llama-without-groups": dense("Llama", {"hidden_size": 240, "num_attention_heads": 3, "head_dim": 64}),
}  # fmt: skip


def reference_outputs(config: Config) -> dict[str, Any]:
    """Greedy tokens, the last log-probabilities, and their mean error when transformers runs in BF16."""
    import torch
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), config)
        exact, rounded = (
            AutoModelForCausalLM.from_pretrained(folder, dtype=x) for x in ("float32", "bfloat16")
        )

    def logprobs(model: Any, ids: list[int]) -> Any:
        with torch.no_grad():
            return model(torch.tensor([ids])).logits[0].float().log_softmax(-1)

    ids = random_prompt(config, N_PROMPT)
    for _ in range(N_GENERATED):
        best = logprobs(exact, ids)[-1].topk(2)
        assert best.values[0] - best.values[1] > 0.002, "a greedy choice is too close to repeat"
        ids.append(int(best.indices[0]))
    scores, rounded_scores = (
        logprobs(x, ids)[range(len(ids) - 1), ids[1:]][-N_SCORED:] for x in (exact, rounded)
    )
    return {
        "output_ids": ids[N_PROMPT:],
        "logprobs": [round(float(x), 5) for x in scores],
        "bf16_error": round(float((scores - rounded_scores).abs().mean()), 5),
    }


if __name__ == "__main__":
    lines = [f'"{name}": {json.dumps(reference_outputs(config))}' for name, config in CASES.items()]
    OUTPUTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
