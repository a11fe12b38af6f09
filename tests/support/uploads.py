"""Makes a matrix's tensors as each quantisation library stores them.

Each maker also returns the matrix that the tensors stand for. Those libraries need torch, so the quick tests
redo their packing in numpy, after the function that each docstring names. quantisers.py calls the real ones.
MXFP4's values come from the `gguf` library.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import gguf
import numpy as np

from .checkpoints import Stored
from .float_models import E4M3, Floats, as_floats, as_stored, read_floats
from .four_bits import Made, by_formula, in_modelopt_spelling
from .model_configs import Config

Maker = Callable[[Floats], Made]
# Its quantization_config or a function that makes one, and the makers of the matrices whose names match. The first
# match wins.
Upload = tuple[Config | Callable[[], Config], Mapping[str, Maker]]


def as_bf16(values: Floats) -> Stored:
    """Rounds towards zero."""
    halves = (np.ascontiguousarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return Stored("BF16", values.shape, halves.tobytes())


def _to_e4m3(values: Floats) -> Any:
    codes = np.searchsorted((E4M3[1:127] + E4M3[:126]) / 2, np.abs(values))
    return (codes | (values < 0) << 7).astype(np.uint8)


def _pack_words(codes: Any, bits: int) -> Any:
    """Packs the last axis into 32-bit words, with the first code in the lowest bits."""
    grouped = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // bits)
    return (grouped << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


# ---- Floats ----


def mxfp4(weight: Floats, name: str = "weight") -> Made:
    """Quark names the codes `weight`, and compressed-tensors `weight_packed`. Even inputs are low nibbles."""
    blocks = gguf.quantize(weight, gguf.GGMLQuantizationType.MXFP4)
    fields = blocks.reshape(len(weight), -1, 17)
    codes = np.concatenate([fields[..., 1:] & 15, fields[..., 1:] >> 4], -1).reshape(weight.shape)
    tensors = {
        name: as_stored(_pack_words(codes, 4).view(np.uint8)),
        "weight_scale": as_stored(fields[..., 0]),
    }
    return tensors, gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)


def mxfp8(weight: Floats) -> Made:
    """As compressed-tensors' MXFP8QuantizationCompressor and ModelOpt: E4M3 codes, and U8 exponents."""
    groups = weight.reshape(len(weight), -1, 32)
    exponents = np.ceil(np.log2(np.abs(groups).max(2, keepdims=True).clip(1e-30) / 448))
    codes = _to_e4m3(groups / np.exp2(exponents))
    tensors = {
        "weight": Stored("F8_E4M3", weight.shape, codes.tobytes()),
        "weight_scale": as_stored((exponents[..., 0] + 127).astype(np.uint8)),
    }
    return tensors, (E4M3[codes] * np.exp2(exponents)).reshape(weight.shape)


def block_fp8(weight: Floats, *, is_modelopt: bool = False) -> Made:
    """ModelOpt's scales keep the two axes over which each block was reduced."""
    n_out, n_in = weight.shape
    blocks = np.pad(weight, [(0, -n_out % 128), (0, 0)]).reshape(-1, 128, n_in // 128, 128)
    scales = np.abs(blocks).max((1, 3), keepdims=True) / np.float32(448)
    codes = _to_e4m3(blocks / scales)
    tensors = {"weight": Stored("F8_E4M3", weight.shape, codes.reshape(-1, n_in)[:n_out].tobytes())}
    tensors |= (
        {"weight_scale": as_stored(scales)}
        if is_modelopt
        else {"weight_scale_inv": as_stored(scales[:, 0, :, 0])}
    )
    return tensors, (E4M3[codes] * scales).reshape(-1, n_in)[:n_out]


def modelopt_nvfp4(weight: Floats) -> Made:
    tensors, restored = by_formula(weight, 16, is_float=True)
    return in_modelopt_spelling(tensors), restored


# ---- Integers ----


def _round_to_integers(
    weight: Floats, bits: int, group: int, *, is_symmetric: bool = True, is_bf16: bool = False
) -> tuple[Any, Floats, Any, Floats]:
    """Returns unsigned codes, scales, zero points and the restored matrix. A group of -1 is a whole row."""
    groups, top = weight.reshape(len(weight), -1, group if group > 0 else weight.shape[1]), 2**bits - 1
    high = (np.abs(groups) if is_symmetric else groups).max(2, keepdims=True)
    low = -high if is_symmetric else groups.min(2, keepdims=True)
    exact = ((high - low) / top).clip(1e-6)
    scales = as_floats(as_bf16(exact)) if is_bf16 else exact.astype(np.float16).astype(np.float32)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if is_symmetric else np.rint(-low / scales).clip(0, top)
    if not is_symmetric:
        zeros[1, 0], zeros[2, 0] = 0, top  # the extremes, at which "less one" wraps around
    codes = (np.rint(groups / scales) + zeros).clip(0, top)
    restored = ((codes - zeros) * scales).astype(np.float32).reshape(weight.shape)
    return codes.astype(int).reshape(weight.shape), scales[..., 0], zeros[..., 0].astype(int), restored


def pack_quantized(weight: Floats, bits: int, group: int) -> Made:
    """As compressed-tensors' pack_to_int32(), for symmetric weights."""
    codes, scales, _, restored = _round_to_integers(weight, bits, group, is_bf16=True)
    return {
        "weight_packed": as_stored(_pack_words(codes, bits)),
        "weight_scale": as_bf16(scales),
        "weight_shape": Stored("I64", (2,), np.array(weight.shape, np.int64).tobytes()),
    }, restored


def gptq(
    weight: Floats, bits: int = 4, group: int = 128, *, is_symmetric: bool = True, version: int = 1
) -> Made:
    """As AutoRound's QuantLinear.pack_248_bits(). Version 1 subtracts from whole words, as GPTQModel does."""
    codes, scales, zeros, restored = _round_to_integers(weight, bits, group, is_symmetric=is_symmetric)
    ones = _pack_words(np.ones(32 // bits), bits)
    return {
        "qweight": as_stored(_pack_words(codes, bits).T),
        "qzeros": as_stored(_pack_words(zeros.T, bits) - ones * (version == 1)),
        "scales": as_stored(scales.T.astype(np.float16)),
        "g_idx": as_stored(
            np.arange(scales.shape[1], dtype=np.int32).repeat(weight.shape[1] // scales.shape[1])
        ),
    }, restored


def awq(weight: Floats, group: int = 64) -> Made:
    """As WQLinear_GEMM.from_linear(), in AutoAWQ and AutoRound."""
    codes, scales, zeros, restored = _round_to_integers(weight, 4, group, is_symmetric=False)

    def pack(values: Any) -> Stored:
        interleaved = values.T.reshape(values.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return as_stored(_pack_words(interleaved.reshape(values.T.shape), 4))

    return {
        "qweight": pack(codes),
        "qzeros": pack(zeros),
        "scales": as_stored(scales.T.astype(np.float16)),
    }, restored


def w4afp8(weight: Floats) -> Made:
    """As SGLang's pack_int4_values_to_int8(): two's complement, with even inputs in the low nibbles."""
    codes, scales, _, restored = _round_to_integers(weight, 4, 128, is_bf16=True)
    signed = (codes - 8).astype(np.int8)
    pairs = signed[:, 1::2] << 4 | signed[:, 0::2] & 15
    return {
        "weight": Stored("I8", pairs.shape, pairs.tobytes()),
        "weight_scale_inv": as_bf16(scales),
        "input_scale": as_bf16(np.ones(1, np.float32)),
    }, restored


# ---- Whole uploads ----

ROUTED, SHARED, ATTENTION = r"\.experts\.", r"mlp\..*_proj", r"(q_a|q_b|kv_b|o)_proj"
ANY = f"{SHARED}|{ATTENTION}"
partial = functools.partial

UPLOADS: dict[str, Upload] = {
    "quark-mxfp4": ({"quant_method": "quark"}, {ANY: mxfp4}),
    "modelopt-mixed": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
        {
            r"layers\.1\..*experts\.": modelopt_nvfp4,
            "q_b_proj|kv_a_proj": partial(block_fp8, is_modelopt=True),
            f"{ANY}|lm_head": mxfp8,
        },
    ),
    "int4-int8-mix": (
        {"quant_method": "compressed-tensors"},
        {
            rf"layers\.1\..*{ROUTED}": partial(pack_quantized, bits=4, group=128),
            "shared_experts": partial(mxfp4, name="weight_packed"),
            SHARED: partial(pack_quantized, bits=8, group=128),
            ATTENTION: partial(pack_quantized, bits=8, group=-1),
        },
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
        {ROUTED: gptq, ANY: partial(gptq, bits=8, group=64)},
    ),
    "gptq-asymmetric": (
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "checkpoint_format": "gptq"},
        {
            SHARED: partial(gptq, group=32, is_symmetric=False),
            ATTENTION: partial(gptq, group=-1, is_symmetric=False),
        },
    ),
    "auto-round": (
        {"quant_method": "auto-round", "bits": 4, "sym": False, "packing_format": "auto_round"},
        {ANY: partial(gptq, is_symmetric=False, version=2)},
    ),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}, {ANY: awq}),
    "w4afp8": ({"quant_method": "w4afp8", "group_size": 128}, {ROUTED: w4afp8, ANY: block_fp8}),
}


def maker_for(makers: Mapping[str, Maker], name: str) -> Maker | None:
    return next((maker for pattern, maker in makers.items() if re.search(pattern, name)), None)


def make_upload(
    model: str, upload: str, table: Mapping[str, Upload] = UPLOADS
) -> tuple[Config, dict[str, Stored], dict[str, Floats]]:
    """A tiny model's config and tensors in an upload's formats, and the arrays that those stand for."""
    config, arrays = read_floats(model)
    settings, makers = table[upload]
    config["quantization_config"] = settings() if callable(settings) else settings
    tensors = {}
    for name, values in arrays.items():
        if maker := maker_for(makers, name):
            parts, arrays[name] = maker(values)
            tensors |= {name.removesuffix("weight") + suffix: t for suffix, t in parts.items()}
        else:
            tensors[name] = as_stored(values)
    return config, tensors, arrays
