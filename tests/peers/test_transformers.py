"""The whole of flash-wide in transformers, in BF16, beside `glim bench`."""

import gc
import json

import torch
from transformers import Glm5NextTextConfig, Glm5NextTextModel

from peers.timing import wall_milliseconds
from support.model_configs import flash, text_config

WIDE = {"vocab_size": 154880, "n_routed_experts": 288, "swiglu_limit": 10.0}


def make_model():
    """Layers share one set of experts, which no cache could hold, so that the model fits an H100."""
    fields = text_config(flash("KKKFKKKF", WIDE))
    config = Glm5NextTextConfig(**fields, attn_implementation="sdpa", experts_implementation="grouped_mm")
    with torch.device("meta"):
        model = Glm5NextTextModel(config)
    parameters, experts = {}, {}
    for name, x in model.state_dict().items():
        made, key = (experts, name.rpartition(".")[2]) if ".experts." in name else (parameters, name)
        if key not in made:
            is_f32 = any(kept in name for kept in model._keep_in_fp32_modules_strict)
            made[key] = torch.empty(x.shape, dtype=torch.float32 if is_f32 else torch.bfloat16)
            made[key].normal_(
                1 if name.endswith("norm.weight") else 0, x.shape[-1] ** -0.5 if x.dim() > 1 else 0.01
            )
        parameters[name] = made[key]
    model.load_state_dict(parameters, assign=True)
    model.eval()

    def run(n_seqs, n_tokens, cache=None):
        ids = torch.randint(config.vocab_size, (n_seqs, n_tokens))
        output = model(input_ids=ids, past_key_values=cache, use_cache=True)
        logits = output.last_hidden_state[:, -1] @ model.embed_tokens.weight.t()
        assert logits.isfinite().all()
        return output.past_key_values

    return run


def time_transformers():
    step = make_model()
    prefill = wall_milliseconds(lambda: step(1, 8192))
    cache = step(8, 1536)
    cache.reorder_cache(torch.arange(128) % 8)
    return {"wide-prefill": prefill, "wide-decode": wall_milliseconds(lambda: step(128, 1, cache))}


def test_speed_beside_transformers(glim):
    theirs = time_transformers()
    gc.collect()
    torch.cuda.empty_cache()
    bench = glim.run("bench", *theirs, "--json")
    assert bench.returncode == 0, bench.stderr
    report = json.loads(bench.stdout)
    for workload in report["workloads"]:
        name, ours = workload["name"], 1000 * workload["seconds"]
        print(
            f"\n{name}: glim {ours:.1f} ms, transformers {theirs[name]:.1f}: {theirs[name] / ours:.1f}x",
            end=" ",
        )
    assert len(report["workloads"]) == len(theirs)
