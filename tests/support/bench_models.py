"""The models of `glim bench` as checkpoints that vLLM reads too: a released config with fewer layers or experts."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from .checkpoints import INDEX, Stored, write_shard
from .model_configs import Config, text_config
from .paths import shared_path
from .random_model import Normal, model_tensors, mtp_tensors, sample_from_name

Sampler = Callable[[Normal], bytes | memoryview]

NARROW = {
    "vocab_size": 1024, "eos_token_id": [1], "pad_token_id": 1, "hidden_size": 128, "num_attention_heads": 2,
    "num_key_value_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 128, "index_topk": 64, "intermediate_size": 256,
    "moe_intermediate_size": 128, "n_routed_experts": 8,
}  # fmt: skip
ONE, MINUS_ONE = b"\x80\x3f", b"\x80\xbf"  # in BF16


@dataclass(frozen=True)
class BenchModel:
    name: str
    release: str
    n_layers: int
    n_dense: int
    changes: Config = field(default_factory=dict)

    def toy(self) -> "BenchModel":
        """A version for trying a test or a benchmark on the CPU."""
        changes = self.changes | NARROW
        return replace(self, name=f"{self.name}-toy", n_layers=4, n_dense=1, changes=changes)

    def config(self, has_mtp: bool = False) -> Config:
        config = json.loads(shared_path(f"models/{self.release}/config.json").read_text())
        text, quantization = text_config(config), config["quantization_config"]
        quantization["modules_to_not_convert"] = self._unquantised_modules(
            quantization["modules_to_not_convert"], text["num_hidden_layers"]
        )
        text |= {key: x[: self.n_layers] for key, x in text.items() if key.endswith("_types")}
        text |= self.changes | {
            "num_hidden_layers": self.n_layers,
            "num_nextn_predict_layers": int(has_mtp),
            "first_k_dense_replace": self.n_dense,
            "mlp_layer_types": ["dense"] * self.n_dense + ["sparse"] * (self.n_layers - self.n_dense),
        }
        if kda := text.get("linear_attn_config"):
            kda["num_heads"] = text["num_attention_heads"]
            for key in ("kda_layers", "full_attn_layers"):
                kda[key] = [i for i in kda[key] if i < self.n_layers]
        return config

    def _unquantised_modules(self, released: list[str], released_mtp_layer: int) -> list[str]:
        """vLLM takes each module's format from this list, so the MTP layer's entries must follow its new number."""
        modules = [f"model.layers.{i}.mlp.gate" for i in range(self.n_dense, self.n_layers)]
        for name in released:
            layer = layer_of(name)
            if layer == released_mtp_layer:
                modules.append(name.replace(f".{layer}.", f".{self.n_layers}."))
            elif layer is None or layer < self.n_layers:
                modules.append(name)
        return sorted(set(modules))


FLASH_DEEP = BenchModel("flash-deep", "GLM-5.3-Flash", 45, 3, {"n_routed_experts": 32})
FLASH_WIDE = BenchModel("flash-wide", "GLM-5.3-Flash", 8, 1)
DSA_WIDE = BenchModel("dsa-wide", "GLM-5.3", 6, 1)


def layer_of(name: str) -> int | None:
    match = re.search(r"\blayers\.(\d+)\.", name)
    return int(match[1]) if match else None


def sampler_for(device: str) -> Sampler:
    if device == "cpu":
        return sample_from_name
    from .reference import sample_on  # which needs torch

    return sample_on(device)


def with_two_answers(sample: Sampler, first: int, second: int) -> Sampler:
    """Makes the LM head zero except for two opposite rows. The likeliest token is then always one of those two,
    for the model and for its MTP layer alike, so about half of the drafts are accepted."""

    def sample_or_head(t: Normal) -> bytes | memoryview:
        if t.name != "lm_head.weight":
            return sample(t)
        n_rows, width = t.shape
        signs = [byte & 1 for byte in sample_from_name(replace(t, shape=(width,)))[::2]]
        head = bytearray(2 * n_rows * width)
        for token, values in ((first, (ONE, MINUS_ONE)), (second, (MINUS_ONE, ONE))):
            head[2 * token * width : 2 * (token + 1) * width] = b"".join(values[sign] for sign in signs)
        return memoryview(head)

    return sample_or_head


def write_config(folder: Path, config: Config) -> Path:
    """This is enough for --load-format dummy."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_weights(folder: Path, config: Config, sample: Sampler) -> Path:
    """Writes a shard for each layer, so that only one is in memory at a time. Shards that the folder already has
    are kept, so it must never have held another model."""
    write_config(folder, config)
    has_mtp = text_config(config)["num_nextn_predict_layers"] > 0
    shards = defaultdict(list)
    for t in [*model_tensors(config), *(mtp_tensors(config) if has_mtp else [])]:
        layer = layer_of(t.name)
        shards["model-ends.safetensors" if layer is None else f"model-{layer:03d}.safetensors"].append(t)
    for file, tensors in shards.items():
        if not (folder / file).exists():
            write_shard(folder / "unfinished", {t.name: Stored(t.dtype, t.shape, sample(t)) for t in tensors})
            (folder / "unfinished").rename(folder / file)
    weight_map = {t.name: file for file, tensors in shards.items() for t in tensors}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder
