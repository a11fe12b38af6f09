"""GGUF files other than llama.cpp's plain model: ds4's spelling of Flash, and the vision encoder's mmproj."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from .float_models import Floats
from .gguf_models import GgufModel, quantise

DS4_KEYS = {
    "attention.head_count_kv": "layer_types",
    "attention.key_length_mla": "attention.key_length",
    "attention.value_length_mla": "attention.value_length",
    "attention.indexer.kpool": "attention.indexer.pool_size",
    "rope.dimension_count": "attention.rope_dimension_count",
    "kda.head_dim": "linear_attention.head_dimension",
    "kda.gate_lower_bound": "linear_attention.gate_lower_bound",
    "ssm.conv_kernel": "linear_attention.conv_kernel",
}
DS4_KDA_NAMES = {
    r"attn_(q|k|v|output)\.weight": r"kda_\1.weight",
    r"ssm_conv1d_(.)\.weight": r"kda_\1_conv.weight",
    r"ssm_(f_a|f_b|g_a|g_b|beta)\.": r"kda_\1.",
    r"ssm_norm": "kda_o_norm",
    r"ssm_dt\.bias": "kda_dt_bias.weight",
    r"ssm_a$": "kda_a_log.weight",
}


def respell_as_ds4(made: GgufModel) -> None:
    """As ds4's converter for Flash, glm53_quantize.py, writes it."""
    keys = made.model_keys
    keys |= {theirs: keys.pop(ours) for ours, theirs in DS4_KEYS.items()}
    keys["swiglu_limit"] = keys.pop("swiglu_clamp_exp")[0]
    keys["linear_attention.head_count"] = keys["attention.head_count"]
    keys["trunk_block_count"] = keys["block_count"] - keys["nextn_predict_layers"]
    del keys["swiglu_clamp_shexp"], keys["attention.indexer.types"]
    for name in [name for name in made.tensors if name.startswith("blk.")]:
        values, kind = made.tensors.pop(name)
        theirs = name.replace("indexer_compressor_", "indexer.pool_")
        if keys["layer_types"][int(name.split(".")[1])] == 0:
            for pattern, replacement in DS4_KDA_NAMES.items():
                theirs = re.sub(pattern, replacement, theirs)
        made.tensors[theirs] = (np.log(-values) if name.endswith("ssm_a") else values), kind


def write_mmproj(
    path: Path, model: Path, arrays: Mapping[str, Floats], *, projector: str = "glm5v", kind: Type = Type.BF16
) -> Path:
    """Writes the vision tensors among `arrays` as llama.cpp's converter does, under the `gguf` library's names.

    Unsloth's converter calls the projector glm5next, and has no limits on an image's size.
    """
    vision = json.loads((model / "config.json").read_text())["vision_config"]
    processor = json.loads((model / "processor_config.json").read_text())["image_processor"]
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(projector)
    writer.add_vision_block_count(vision["depth"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_head_count(vision["num_heads"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_attention_layernorm_eps(vision["rms_norm_eps"])
    writer.add_vision_image_mean(processor["image_mean"])
    writer.add_vision_image_std(processor["image_std"])
    writer.add_float32(
        f"clip.vision.swiglu_{'clamp' if projector == 'glm5v' else 'limit'}", vision["swiglu_limit"]
    )
    if projector == "glm5v":
        token_pixels = (vision["patch_size"] * vision["spatial_merge_size"]) ** 2
        writer.add_vision_min_pixels(processor["min_image_tokens"] * token_pixels)
        writer.add_vision_max_pixels(processor["max_image_tokens"] * token_pixels)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["depth"])
    for official, values in arrays.items():
        name = names.get_name(official.removeprefix("model."), (".weight", ".bias"))
        parts: dict[str, Any] = {str(name): values}
        if values.ndim == 5:
            parts = {"v.patch_embd.weight": values[:, :, 0], "v.patch_embd.weight.1": values[:, :, 1]}
        for part_name, part in parts.items():
            part_kind = kind if part.ndim == 2 else Type.F32
            writer.add_tensor(part_name, quantise(np.ascontiguousarray(part), part_kind), raw_dtype=part_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
