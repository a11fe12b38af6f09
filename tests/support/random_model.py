"""Random checkpoints in the official layout. No tensor is neutral, so ignoring one changes the logits."""

import hashlib
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

from .checkpoints import Stored, write_checkpoint
from .model_configs import Config, text_config

CODE_DEVIATION = 150.0  # E4M3 ends three deviations out


@dataclass(frozen=True)
class Normal:
    """A tensor of normally distributed values."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    mean: float
    deviation: float


def _matrix(name: str, n_out: int, n_in: int, gain: float = 1.0, fp8: bool = False) -> Iterator[Normal]:
    deviation = gain / math.sqrt(n_in)
    if not fp8:
        yield Normal(name, "BF16", (n_out, n_in), 0, deviation)
        return
    scale, blocks = deviation / CODE_DEVIATION, (math.ceil(n_out / 128), math.ceil(n_in / 128))
    yield Normal(name, "F8_E4M3", (n_out, n_in), 0, CODE_DEVIATION)
    yield Normal(name + "_scale_inv", "F32", blocks, scale, scale / 4)


def _norm(name: str, width: int) -> Normal:
    return Normal(name + ".weight", "BF16", (width,), 1, 0.15)


def _mhc(p: str, c: Config) -> Iterator[Normal]:
    n_mixes = c["hc_mult"] * (2 + c["hc_mult"])
    yield from _matrix(p + "fn", n_mixes, c["hc_mult"] * c["hidden_size"])
    yield Normal(p + "base", "F32", (n_mixes,), 0, 1)
    yield Normal(p + "scale", "F32", (3,), 0.5, 0.15)


def _kda(p: str, c: Config) -> Iterator[Normal]:
    hidden, kda = c["hidden_size"], c["linear_attn_config"]
    heads, head = kda["num_heads"], kda["head_dim"]
    for x in "qkv":
        yield from _matrix(f"{p}{x}_proj.weight", heads * head, hidden)
        yield Normal(
            f"{p}{x}_conv1d.weight", "BF16", (heads * head, 1, kda["short_conv_kernel_size"]), 0, 0.5
        )
    for x in "fg":
        yield from _matrix(f"{p}{x}_a_proj.weight", head, hidden)
        yield from _matrix(f"{p}{x}_b_proj.weight", heads * head, head)
    yield from _matrix(p + "b_proj.weight", heads, hidden)
    yield from _matrix(p + "o_proj.weight", hidden, heads * head, 0.7)
    yield _norm(p + "o_norm", head)
    yield Normal(p + "A_log", "F32", (heads,), 0, 0.3)
    yield Normal(p + "dt_bias", "F32", (heads * head,), -4, 2.5)  # memories of one token to thousands


def _mla(p: str, c: Config, fp8: bool, is_flash: bool) -> Iterator[Normal]:
    hidden, heads, q_rank, kv_rank = (
        c[key] for key in ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    yield from _matrix(p + "q_a_proj.weight", q_rank, hidden, fp8=fp8)
    # Sharp attention: a flat average over 2,048 tokens would hardly show which were selected.
    yield from _matrix(p + "q_b_proj.weight", heads * (nope + rope), q_rank, 2, fp8)
    yield from _matrix(p + "kv_a_proj_with_mqa.weight", kv_rank + rope, hidden, fp8=fp8)
    yield from _matrix(p + "kv_b_proj.weight", heads * (nope + value), kv_rank, fp8=fp8 and not is_flash)
    yield from _matrix(p + "o_proj.weight", hidden, heads * value, 0.7, fp8)
    yield _norm(p + "q_a_layernorm", q_rank)
    yield _norm(p + "kv_a_layernorm", kv_rank)


def _indexer(p: str, c: Config, fp8: bool, is_flash: bool) -> Iterator[Normal]:
    hidden, heads, head = c["hidden_size"], c["index_n_heads"], c["index_head_dim"]
    yield from _matrix(p + "wq_b.weight", heads * head, c["q_lora_rank"], fp8=fp8 and not is_flash)
    yield from _matrix(p + "wk.weight", head, hidden, fp8=fp8 and not is_flash)
    yield from _matrix(p + "weights_proj.weight", heads, hidden)
    yield _norm(p + "k_norm", head)
    yield Normal(p + "k_norm.bias", "BF16", (head,), 0, 0.2)
    if is_flash:
        yield from _matrix(p + "index_kpool_compress_gate", head, hidden)
        yield Normal(p + "index_kpool_compress_ape", "BF16", (c["index_kpool"], head), 0, 0.7)


def _gqa(p: str, c: Config, fp8: bool) -> Iterator[Normal]:
    hidden, heads = c["hidden_size"], c["num_attention_heads"]
    kv_heads, head = c.get("num_key_value_heads", heads), c.get("head_dim", hidden // heads)
    yield from _matrix(p + "q_proj.weight", heads * head, hidden, 2, fp8)
    yield from _matrix(p + "k_proj.weight", kv_heads * head, hidden, fp8=fp8)
    yield from _matrix(p + "v_proj.weight", kv_heads * head, hidden, fp8=fp8)
    yield from _matrix(p + "o_proj.weight", hidden, heads * head, 0.7, fp8)
    if c["model_type"] == "qwen3":
        yield Normal(p + "q_norm.weight", "BF16", (head,), 2, 0.3)
        yield _norm(p + "k_norm", head)


def _mlp(p: str, hidden: int, width: int, fp8: bool) -> Iterator[Normal]:
    yield from _matrix(p + "gate_proj.weight", width, hidden, fp8=fp8)
    yield from _matrix(p + "up_proj.weight", width, hidden, fp8=fp8)
    yield from _matrix(p + "down_proj.weight", hidden, width, 0.5, fp8)


def _experts(p: str, c: Config, fp8: bool) -> Iterator[Normal]:
    hidden, width, count = c["hidden_size"], c["moe_intermediate_size"], c["n_routed_experts"]
    yield from _matrix(p + "gate.weight", count, hidden)
    # Large and closely spaced, as released: in BF16 it would choose other experts.
    yield Normal(p + "gate.e_score_correction_bias", "F32", (count,), 12, 0.03)
    yield from _mlp(p + "shared_experts.", hidden, width * c["n_shared_experts"], fp8)
    for expert in range(count):
        yield from _mlp(f"{p}experts.{expert}.", hidden, width, fp8)


def model_tensors(config: Config) -> Iterator[Normal]:
    """The language model, with no MTP layer and no vision encoder."""
    c, is_flash, fp8 = text_config(config), "text_config" in config, bool(config.get("quantization_config"))
    model, hidden = "model.language_model." if is_flash else "model.", c["hidden_size"]
    is_dense = config["model_type"] in ("qwen3", "llama")
    yield Normal(model + "embed_tokens.weight", "BF16", (c["vocab_size"], hidden), 0, 0.2 if is_dense else 1)
    yield _norm(model + "norm", hidden)
    if not c.get("tie_word_embeddings"):
        yield from _matrix("lm_head.weight", c["vocab_size"], hidden, 2)
    for i in range(c["num_hidden_layers"]):
        p = f"{model}layers.{i}."
        yield _norm(p + "input_layernorm", hidden)
        yield _norm(p + "post_attention_layernorm", hidden)
        if is_dense:
            yield from _gqa(p + "self_attn.", c, fp8)
            yield from _mlp(p + "mlp.", hidden, c["intermediate_size"], fp8)
            continue
        if is_flash:
            yield from _mhc(p + "hc_attn_", c)
            yield from _mhc(p + "hc_ffn_", c)
        if is_flash and c["layer_types"][i] == "linear_attention":
            yield from _kda(p + "self_attn.", c)
        else:
            yield from _mla(p + "self_attn.", c, fp8, is_flash)
            if c["indexer_types"][i] == "full":
                yield from _indexer(p + "self_attn.indexer.", c, fp8, is_flash)
        if c["mlp_layer_types"][i] == "dense":
            yield from _mlp(p + "mlp.", hidden, c["intermediate_size"], fp8)
        else:
            yield from _experts(p + "mlp.", c, fp8)


def mtp_tensors(config: Config) -> Iterator[Normal]:
    c, is_flash, fp8 = text_config(config), "text_config" in config, bool(config.get("quantization_config"))
    hidden = c["hidden_size"]
    p = f"model.{'language_model.' if is_flash else ''}layers.{c['num_hidden_layers']}."
    for name in ("enorm", "hnorm", "input_layernorm", "post_attention_layernorm", "shared_head.norm"):
        yield _norm(p + name, hidden)
    yield from _matrix(p + "eh_proj.weight", hidden, 2 * hidden)
    yield from _mla(p + "self_attn.", c, fp8, is_flash)
    yield from _indexer(p + "self_attn.indexer.", c, fp8, is_flash)
    yield from _experts(p + "mlp.", c, fp8)


_QUANTILES = [round(NormalDist().inv_cdf((i + 0.5) / 256), 6) for i in range(256)]


def _encode(value: float, dtype: str) -> bytes:
    """Rounds towards zero. For E4M3 the value must be a normal number."""
    single = struct.pack("<f", value)
    if dtype != "F8_E4M3":
        return single if dtype == "F32" else single[2:]
    bits = int.from_bytes(single, "little")
    return bytes([bits >> 24 & 0x80 | (bits >> 20 & 0x7FF) - (120 << 3)])


def sample_from_name(t: Normal) -> bytes:
    """Values that depend on the tensor's description alone, whatever the machine. For small models."""
    values = [_encode(t.mean + t.deviation * z, t.dtype) for z in _QUANTILES]
    return b"".join(map(values.__getitem__, hashlib.shake_128(t.name.encode()).digest(math.prod(t.shape))))


def write_random_model(
    folder: Path, config: Config, sample: Callable[[Normal], bytes | memoryview] = sample_from_name
) -> Path:
    tensors = {t.name: Stored(t.dtype, t.shape, sample(t)) for t in model_tensors(config)}
    return write_checkpoint(folder, config, tensors)


def random_prompt(config: Config, length: int) -> list[int]:
    noise = hashlib.shake_128(b"prompt").digest(4 * length)
    return [word % text_config(config)["vocab_size"] for word in struct.unpack(f"<{length}I", noise)]
