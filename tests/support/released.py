"""The names and shapes of the released checkpoints' tensors."""

import json
import re
from collections.abc import Mapping, Sequence

from .checkpoints import Stored
from .model_configs import Config
from .paths import shared_path

FLASH_LAYERS = {"kda": [i for i in range(45) if i % 4 != 3], "mla": [*range(3, 45, 4), 45]}


def listed_tensors(
    listing: str, named_layers: Mapping[str, Sequence[int]], n_experts: int, is_bf16: bool
) -> dict[str, Stored]:
    lines = shared_path(f"models/{listing}/tensors.tsv").read_text().splitlines()
    tensors = {}
    for name, dtype, shape, span, _ in [line.split("\t") for line in lines if not line.startswith("#")][1:]:
        if is_bf16 and name.endswith("_scale_inv"):
            continue
        stored = Stored(
            "BF16" if is_bf16 and dtype == "F8_E4M3" else dtype, tuple(map(int, shape.split("x")))
        )
        ends = [int(x) for x in re.findall(r"\d+", span)] or [0]
        for layer in named_layers.get(span, range(ends[0], ends[-1] + 1)):
            for expert in range(n_experts if "{E}" in name else 1):
                tensors[name.format(L=layer, E=expert)] = stored
    return tensors


def whole_flash() -> tuple[Config, dict[str, Stored]]:
    """Flash in BF16, without its vision encoder."""
    config = json.loads(shared_path("models/GLM-5.3-Flash/config.json").read_text())
    tensors = listed_tensors("GLM-5.3-Flash", FLASH_LAYERS, config["text_config"]["n_routed_experts"], True)
    return config, {name: t for name, t in tensors.items() if ".visual." not in name}


def shortened_flash(
    n_layers: int, n_dense: int, *, is_bf16: bool = False
) -> tuple[Config, dict[str, Stored]]:
    """Flash's first layers, without its vision encoder and MTP layer."""
    config = json.loads(shared_path("models/GLM-5.3-Flash/config.json").read_text())
    del config["vision_config"]
    text = config["text_config"]
    text |= {key: x[:n_layers] for key, x in text.items() if key.endswith("_types")}
    text |= {"num_hidden_layers": n_layers, "num_nextn_predict_layers": 0, "first_k_dense_replace": n_dense}
    text["mlp_layer_types"] = ["dense"] * n_dense + ["sparse"] * (n_layers - n_dense)
    kda = text["linear_attn_config"]
    kda |= {key: [i for i in x if i < n_layers] for key, x in kda.items() if key.endswith("_layers")}
    layers = {name: [i for i in x if i < n_layers] for name, x in FLASH_LAYERS.items()}
    layers |= {"0-44": [*range(n_layers)], "0-45": [*range(n_layers)], "45": []}
    layers |= {"0-2": [*range(n_dense)], "3-45": [*range(n_dense, n_layers)]}
    tensors = listed_tensors("GLM-5.3-Flash", layers, text["n_routed_experts"], is_bf16)
    return config, {name: t for name, t in tensors.items() if ".visual." not in name}
