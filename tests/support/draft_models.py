"""Random draft models of every variant, and the logits that the `speculators` library gives for them, stored
for hosts that lack it.

After a change to the cases or to random_model.py, store the logits again, from the tests folder:

    python -m support.draft_models
"""

import json
import math
import struct
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from .checkpoints import Stored, write_checkpoint
from .model_configs import AWKWARD_DSA, AWKWARD_FLASH, Config, dsa, flash, text_config
from .paths import ROOT
from .random_model import Normal, random_prompt, sample_from_name, write_random_model

OUTPUTS = ROOT / "tests/model/draft_models.json"
N_STORED = 8  # of the best logits of each draft
MASK_TOKEN = 7
FULL, SLIDING = "full_attention", "sliding_attention"
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 16, "selector_top_k": 11}
DSPARK = {"markov_rank": 32, "enable_confidence_head": True, "confidence_head_with_markov": True}


@dataclass(frozen=True)
class DraftModel:
    variant: str
    taps: tuple[int, ...]  # the target's layers whose input it reads
    settings: Config = field(default_factory=dict)
    layer_types: tuple[str, ...] = (FULL, SLIDING)
    heads: tuple[int, int, int] = (6, 2, 24)  # of queries, of keys, and their width
    block_size: int = 6
    samples_from_anchor: bool = False
    is_window_causal: bool = False
    draft_vocab_size: int | None = None
    has_own_tables: bool = False  # an embedding and an LM head
    has_mask_file: bool = False

    @property
    def n_drafts(self):
        return self.block_size - (not self.samples_from_anchor)

    def decoder(self, target):
        text = text_config(target)
        return {
            "model_type": "qwen3", "vocab_size": text["vocab_size"], "hidden_size": text["hidden_size"],
            "intermediate_size": 64, "num_hidden_layers": len(self.layer_types), "hidden_act": "silu",
            "num_attention_heads": self.heads[0], "num_key_value_heads": self.heads[1], "head_dim": self.heads[2],
            "rms_norm_eps": 1e-4, "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
            "layer_types": list(self.layer_types), "use_sliding_window": True, "sliding_window": 40,
        }  # fmt: skip

    def method(self):
        return self.settings | {
            "block_size": self.block_size,
            "mask_token_id": MASK_TOKEN,
            "sample_from_anchor": self.samples_from_anchor,
        }

    def speculators_config(self, target):
        proposal = {"proposal_type": "greedy", "speculative_tokens": self.n_drafts}
        return self.method() | {
            "speculators_model_type": self.variant,
            "transformer_layer_config": self.decoder(target),
            "aux_hidden_state_layer_ids": list(self.taps),
            "draft_vocab_size": self.draft_vocab_size or text_config(target)["vocab_size"],
            "sliding_window_non_causal": not self.is_window_causal,
            "speculators_config": {
                "algorithm": self.variant,
                "default_proposal_method": "greedy",
                "proposal_methods": [proposal],
                "verifier": {"name_or_path": None, "architectures": target["architectures"]},
            },
        }

    def authors_config(self, target):
        method = self.method() | {"target_layer_ids": [tap - 1 for tap in self.taps]}
        name = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "Qwen3DSparkModel"}
        return (
            self.decoder(target)
            | (method if self.variant == "dspark" else {"dflash_config": method})
            | ({} if self.is_window_causal else {"is_causal": False})
            | {
                "architectures": [name[self.variant]],
                "num_target_layers": text_config(target)["num_hidden_layers"],
                "draft_vocab_size": self.draft_vocab_size,
            }
        )

    def shapes(self, target):
        vocab, hidden = (text_config(target)[key] for key in ("vocab_size", "hidden_size"))
        draft_vocab, s = self.draft_vocab_size or vocab, self.settings
        queries, keys = (n * self.heads[2] for n in self.heads[:2])
        layer = {
            "input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,),
            "self_attn.q_proj.weight": (queries, hidden), "self_attn.o_proj.weight": (hidden, queries),
            "self_attn.k_proj.weight": (keys, hidden), "self_attn.v_proj.weight": (keys, hidden),
            "self_attn.q_norm.weight": self.heads[2:], "self_attn.k_norm.weight": self.heads[2:],
            "mlp.gate_proj.weight": (64, hidden), "mlp.up_proj.weight": (64, hidden), "mlp.down_proj.weight": (hidden, 64),
        }  # fmt: skip
        shapes = {
            "fc.weight": (hidden, len(self.taps) * hidden),
            "hidden_norm.weight": (hidden,),
            "norm.weight": (hidden,),
        }
        if self.has_own_tables:
            shapes["embed_tokens.weight"] = (vocab, hidden)
        if self.has_own_tables or self.draft_vocab_size:
            shapes["lm_head.weight"] = (draft_vocab, hidden)
        if self.variant == "dflash2":
            size, rank = s["conv_kernel_size"], s["selector_rank"]
            for conv in ("attention_conv", "mlp_conv"):
                layer[f"{conv}.base_kernel"] = (2, size, hidden)
                layer[f"{conv}.kernel_projection.weight"] = (
                    2 * size * hidden // s["conv_group_size"],
                    hidden,
                )
            shapes["candidate_selector.predecessor_codebook"] = (vocab, rank)
            shapes["candidate_selector.successor_codebook"] = (vocab, rank)
            shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
        if self.variant == "dspark":
            shapes["markov_head.markov_w1.weight"] = (vocab, s["markov_rank"])
            shapes["markov_head.markov_w2.weight"] = (draft_vocab, s["markov_rank"])
            shapes["confidence_head.proj.weight"] = (1, hidden + s["markov_rank"])
            shapes["confidence_head.proj.bias"] = (1,)
        return shapes | {
            f"layers.{i}.{name}": x for i in range(len(self.layer_types)) for name, x in layer.items()
        }

    def write(self, folder, target, config_format="speculators"):
        tensors = {name: _random_tensor(name, shape) for name, shape in self.shapes(target).items()}
        if n := self.draft_vocab_size:
            offsets = [i * text_config(target)["vocab_size"] // n - i for i in range(n)]
            tensors["d2t"] = Stored("I64", (n,), struct.pack(f"<{n}q", *offsets))
        write_checkpoint(folder, getattr(self, f"{config_format}_config")(target), tensors, n_shards=1)
        if self.has_mask_file:
            write_torch_vector(folder / "mask_embedding.pt", mask_embedding(target))
        return folder


def _random_tensor(name, shape):
    if len(shape) == 1:
        mean, deviation = (2, 0.3) if "q_norm" in name else (1, 0.15)
    elif "base_kernel" in name:
        mean, deviation = 0.3, 0.3
    else:
        is_table = any(word in name for word in ("embed_tokens", "predecessor", "markov_w1"))
        mean, deviation = (
            0,
            1 if is_table else (0.3 if "kernel_projection" in name else 1) / math.sqrt(shape[1]),
        )
    return Stored("BF16", shape, sample_from_name(Normal(f"draft.{name}", "BF16", shape, mean, deviation)))


def mask_embedding(target):
    return _random_tensor("embed_tokens.mask", (1, text_config(target)["hidden_size"])).data


def write_torch_vector(path, data, storage="BFloat16Storage", n_tensors=1):
    """The entries of torch.save()'s archive. Of the pickle there is only the part that names the type."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mask_embedding/data.pkl", f"ctorch\n{storage}\n")
        archive.writestr("mask_embedding/byteorder", "little")
        for i in range(n_tensors):
            archive.writestr(f"mask_embedding/data/{i}", data)


_FLASH = flash("KFK", AWKWARD_FLASH | {"hidden_size": 72})
_DSA = dsa("FSF", AWKWARD_DSA | {"hidden_size": 72})
CASES = {
    "dflash": (_FLASH, DraftModel("dflash", (0, 2, 3), is_window_causal=True)),
    "dflash-reduced-vocabulary": (_DSA, DraftModel("dflash", (1, 3), draft_vocab_size=50)),
    "dflash2": (_FLASH, DraftModel("dflash2", (1, 2), DFLASH2, has_own_tables=True, has_mask_file=True)),
    "dflash2-from-the-anchor": (
        _DSA,
        DraftModel("dflash2", (2,), DFLASH2, block_size=4, samples_from_anchor=True),
    ),
    "dspark": (
        _FLASH,
        DraftModel("dspark", (1, 2), DSPARK, (SLIDING, SLIDING), (3, 3, 16), samples_from_anchor=True),
    ),
    "dspark-reduced-vocabulary": (
        _DSA,
        DraftModel("dspark", (1, 2, 3), DSPARK, is_window_causal=True, draft_vocab_size=50),
    ),
}


def sequences(target, draft):
    """One context spans three pages and exceeds the window, and the other is short. Each is followed by the anchor
    and by the tokens that stand for the earlier drafts."""
    tokens = random_prompt(target, 200)
    return [tokens[: 131 + draft.n_drafts], tokens[-3 - draft.n_drafts :]]


def write_case(folder, name, config_format="speculators"):
    target, draft = CASES[name]
    return write_random_model(folder / "target", target), draft.write(folder / "draft", target, config_format)


def _best_logits(name):
    from .draft_reference import reference_logits

    with tempfile.TemporaryDirectory() as folder:
        best = reference_logits(*write_case(Path(folder), name), *CASES[name]).flatten(0, 1).topk(N_STORED)
    return {
        "ids": best.indices.tolist(),
        "logits": [[round(x, 5) for x in row] for row in best.values.tolist()],
    }


if __name__ == "__main__":
    lines = [f'"{name}": {json.dumps(_best_logits(name), separators=(",", ":"))}' for name in CASES]
    OUTPUTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
