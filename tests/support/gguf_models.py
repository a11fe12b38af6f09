"""The tiny models as GGUF. ggml quantises them, and the `gguf` library writes and dequantises them.

A test compares the names, shapes and metadata here with those of llama.cpp's converter.
"""

import ctypes
import functools
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from .float_models import Floats, read_floats
from .model_configs import Config, text_config
from .paths import ROOT, TINY
from .released import shortened_flash, whole_flash

# The quantised types that glim runs.
TYPES = [
    *["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4"],
    *["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"],
]

# The library's own table has the other tensors' names.
FLASH_NAMES = {
    **{f"hc_{x}_{y}": f"hc_{x}_{y}.weight" for x in ("attn", "ffn") for y in ("fn", "base", "scale")},
    "self_attn.dt_bias": "ssm_dt.bias",
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
}


@functools.cache
def _ggml() -> ctypes.CDLL:
    path = ROOT / ".tools/lib/libggml-base.so"
    if not path.exists():
        pytest.skip("this type's quantiser is in llama.cpp, which scripts/test installs with micromamba")
    return ctypes.CDLL(str(path))


def quantise(values: Floats, kind: Type) -> NDArray[Any]:
    try:
        return np.asarray(gguf.quantize(values, kind))
    except NotImplementedError:
        rows, importance = np.ascontiguousarray(values), np.ones(values.shape[-1], np.float32)
        blocks = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
        sizes = map(ctypes.c_int64, (0, rows.size // rows.shape[-1], rows.shape[-1]))
        _ggml().ggml_quantize_chunk(kind.value, rows.ctypes, blocks.ctypes, *sizes, importance.ctypes)
        return blocks


@functools.cache
def _name_maps() -> list[Any]:
    return [gguf.get_tensor_name_map(x, 46) for x in (gguf.MODEL_ARCH.GLM_DSA, gguf.MODEL_ARCH.KIMI_LINEAR)]


def _gguf_name(name: str) -> str:
    name = name.replace("language_model.", "").replace("e_score_correction_bias", "e_score_correction.bias")
    if (match := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) and match[2] in FLASH_NAMES:
        return f"blk.{match[1]}.{FLASH_NAMES[match[2]]}"
    return str(next(filter(None, (names.get_name(name, (".weight", ".bias")) for names in _name_maps()))))


def _metadata(config: Config) -> dict[str, Any]:
    c = text_config(config)
    n_blocks = c["num_hidden_layers"] + c["num_nextn_predict_layers"]
    keys = {
        "block_count": n_blocks,
        "nextn_predict_layers": c["num_nextn_predict_layers"],
        "vocab_size": c["vocab_size"],
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c["intermediate_size"],
        "leading_dense_block_count": c["first_k_dense_replace"],
        "rope.dimension_count": c["qk_rope_head_dim"],
        "attention.head_count": c["num_attention_heads"],
        "attention.q_lora_rank": c["q_lora_rank"],
        "attention.kv_lora_rank": c["kv_lora_rank"],
        "attention.key_length_mla": c["qk_nope_head_dim"] + c["qk_rope_head_dim"],
        "attention.value_length_mla": c["v_head_dim"],
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        "attention.indexer.head_count": c["index_n_heads"],
        "attention.indexer.key_length": c["index_head_dim"],
        "attention.indexer.top_k": c["index_topk"],
        "attention.indexer.types": [x == "full" for x in c["indexer_types"]],
        "expert_count": c["n_routed_experts"],
        "expert_used_count": c["num_experts_per_tok"],
        "expert_shared_count": c["n_shared_experts"],
        "expert_feed_forward_length": c["moe_intermediate_size"],
        "expert_weights_scale": c["routed_scaling_factor"],
        "expert_weights_norm": c["norm_topk_prob"],
    }
    if "linear_attn_config" not in c:
        return keys | {"rope.freq_base": float(c["rope_parameters"]["rope_theta"])}
    kda = c["linear_attn_config"]
    return keys | {
        "attention.head_count_kv": [int(i not in kda["kda_layers"]) for i in range(n_blocks)],
        "attention.indexer.kpool": c["index_kpool"],
        "kda.head_dim": kda["head_dim"],
        "kda.gate_lower_bound": kda["gate_lower_bound"],
        "ssm.conv_kernel": kda["short_conv_kernel_size"],
        "hyper_connection.count": c["hc_mult"],
        "hyper_connection.sinkhorn_iterations": c["hc_sinkhorn_iters"],
        "hyper_connection.epsilon": c["hc_eps"],
        "swiglu_clamp_exp": [c["swiglu_limit"]] * n_blocks,
        "swiglu_clamp_shexp": [c["swiglu_limit"]] * n_blocks,
    }


def _tokenizer_metadata(model: str, c: Config) -> dict[str, Any]:
    file = json.loads((TINY / model / "tokenizer.json").read_text())
    tokens = {i: (f"[PAD{i}]", gguf.TokenType.UNUSED) for i in range(c["vocab_size"])}
    tokens |= {i: (text, gguf.TokenType.NORMAL) for text, i in file["model"]["vocab"].items()}
    for x in file["added_tokens"]:
        is_control = x["special"] or x["content"].startswith("<|")
        tokens[x["id"]] = x["content"], gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    ends = zip(("eos", "eot", "eom"), c["eos_token_id"], strict=True)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "glm4",
        "tokenizer.ggml.tokens": [text for text, _ in tokens.values()],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in tokens.values()],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in file["model"]["merges"]],
        "tokenizer.chat_template": (TINY / model / "chat_template.jinja").read_text(),
        **{f"tokenizer.ggml.{name}_token_id": token for name, token in ends},
    }


class GgufModel:
    """`type_of` is asked for each matrix. One whose rows are not whole blocks of that type becomes Q8_0."""

    def __init__(self, model: str, type_of: Callable[[str], Type] = lambda _: Type.F32) -> None:
        config, self.dequantised = read_floats(model)
        self._config, self._type_of = text_config(config), type_of
        self.architecture = "glm5-next" if model == "tiny-flash" else "glm-dsa"
        self.model_keys = _metadata(config)
        self.other_keys = _tokenizer_metadata(model, self._config)
        self.tensors: dict[str, tuple[NDArray[Any], Type]] = {}
        for name in self.dequantised:
            self._convert(name, self.dequantised[name])

    def _add(self, official: str, values: Floats, *, is_matrix: bool = True) -> Floats:
        name = _gguf_name(official)
        kind = self._type_of(name) if is_matrix else Type.F32
        kind = kind if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0 else Type.Q8_0
        blocks = quantise(np.array(values, order="C"), kind)
        self.tensors[name] = blocks, kind
        return np.asarray(gguf.dequantize(blocks, kind))

    def _convert(self, name: str, values: Floats) -> None:
        c = self._config
        if ".experts.0." in name:
            names = [name.replace(".experts.0.", f".experts.{e}.") for e in range(c["n_routed_experts"])]
            stack = np.stack([self.dequantised[x] for x in names])
            for x, rounded in zip(
                names, self._add(name.replace(".experts.0.", ".experts."), stack), strict=True
            ):
                self.dequantised[x][:] = rounded
        elif "kv_b_proj" in name:
            heads = values.reshape(c["num_attention_heads"], -1, c["kv_lora_rank"])
            keys, outputs = np.split(heads, [c["qk_nope_head_dim"]], axis=1)
            keys[:] = self._add(name.replace("kv_b", "k_b"), keys.swapaxes(1, 2)).swapaxes(1, 2)
            outputs[:] = self._add(name.replace("kv_b", "v_b"), outputs)
        elif name.endswith("A_log"):
            self._add(name, -np.exp(values), is_matrix=False)
        elif ".experts." not in name:
            values[:] = self._add(name, values, is_matrix=values.ndim == 2 and "mlp.gate." not in name)

    def metadata(self) -> dict[str, Any]:
        return {f"{self.architecture}.{key}": x for key, x in self.model_keys.items()} | self.other_keys

    def write(self, path: Path, names: str = "", **splitting: Any) -> Path:
        """Writes the tensors whose names match a pattern, and returns the first file."""
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        adders: Mapping[type, Callable[[str, Any], None]] = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        for key, value in self.metadata().items():
            adders[type(value)](key, value)
        for name, (blocks, kind) in self.tensors.items():
            if re.match(names, name):
                writer.add_tensor(name, blocks, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(writer.format_shard_names(path)[0])


class SyntheticFlash(GgufModel):
    """Flash at its real widths, by default in the formats of the benchmark's flash-q3.

    It has its first `n_layers`, or else every layer and the MTP layer. A hollow one has holes in its file, in place of its quantised matrices.
    """

    def __init__(
        self,
        n_layers: int | None,
        *,
        is_hollow: bool = False,
        gate_and_up: Type = Type.IQ2_XS,
        down: Type = Type.IQ3_XXS,
    ) -> None:
        self._is_hollow = is_hollow
        config, listed = shortened_flash(n_layers, 1, is_bf16=True) if n_layers else whole_flash()
        c = text_config(config)
        self.architecture = "glm5-next"
        self.model_keys = _metadata(config) | dict.fromkeys(
            ["attention.key_length", "attention.value_length"], c["kv_lora_rank"]
        )
        self.other_keys = _tokenizer_metadata("tiny-flash", c)
        self.tensors = {}
        n_heads, rank = c["num_attention_heads"], c["kv_lora_rank"]
        for name, t in listed.items():
            if ".experts.0." in name:
                kind = down if "down_proj" in name else gate_and_up
                self._invent(
                    name.replace(".experts.0.", ".experts."), (c["n_routed_experts"], *t.shape), kind
                )
            elif "kv_b_proj" in name:
                self._invent(name.replace("kv_b", "k_b"), (n_heads, rank, c["qk_nope_head_dim"]), Type.Q8_0)
                self._invent(name.replace("kv_b", "v_b"), (n_heads, c["v_head_dim"], rank), Type.Q8_0)
            elif len(t.shape) == 1:
                value = (
                    -1 if name.endswith("A_log") else int("norm.weight" in name or name.endswith("_scale"))
                )
                self.tensors[_gguf_name(name)] = np.full(t.shape, value, np.float32), Type.F32
            elif ".experts." not in name:
                self._invent(
                    name, t.shape, Type.F32 if re.search("conv1d|_ape|mlp.gate.w", name) else Type.Q8_0
                )

    def _invent(self, name: str, shape: tuple[int, ...], kind: Type) -> None:
        spread = 1 if "embed_tokens" in name else (0.25 if "down_proj" in name else 1) / shape[-1] ** 0.5
        is_hole = self._is_hollow and kind != Type.F32
        self.tensors[_gguf_name(name)] = (
            _hole(shape, kind) if is_hole else _random_blocks(shape, kind, spread),
            kind,
        )


class _Hole(np.ndarray[Any, np.dtype[np.uint8]]):
    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.truncate(file.seek(self.nbytes, os.SEEK_CUR))


def _hole(shape: tuple[int, ...], kind: Type) -> NDArray[Any]:
    return np.broadcast_to(np.uint8(0), gguf.quant_shape_to_byte_shape(shape, kind)).view(_Hole)


@functools.cache
def _random_blocks(shape: tuple[int, ...], kind: Type, spread: float) -> NDArray[Any]:
    """Quantising takes too long for more than a pool of blocks, from which the rest are drawn."""
    random, n_pooled = np.random.default_rng(shape), 1 << 18
    values = random.normal(0, spread, shape if kind == Type.F32 else (n_pooled // 256, 256)).astype(
        np.float32
    )
    if kind == Type.F32:
        return values
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    pool = quantise(values, kind).reshape(-1, block_bytes)
    drawn = pool.take(random.integers(len(pool), size=math.prod(shape) // block_values), axis=0)
    return drawn.reshape(*shape[:-1], -1)
