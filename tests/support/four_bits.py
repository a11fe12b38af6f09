"""Makes a matrix's tensors in NVFP4 or INT4. Each maker also returns the matrix that they stand for."""

import re
from typing import Any

import numpy as np

from .checkpoints import Stored
from .float_models import E4M3, Floats, as_floats, as_stored, read_floats

Made = tuple[dict[str, Stored], Floats]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def _nearest(values: Any, levels: Floats) -> Any:
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)


def _pack(nibbles: Any) -> Any:
    return np.ascontiguousarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4, np.uint8)


def by_formula(weight: Floats, group: int, *, is_float: bool = False, is_symmetric: bool = True) -> Made:
    """The tensors of compressed-tensors, for hosts without torch. Its INT4 scales are F16."""
    groups = weight.reshape(len(weight), -1, group)
    greatest = np.abs(groups).max(2, keepdims=True)
    if is_float:
        whole = np.float32(448 * 6) / greatest.max()
        scale_codes = _nearest(greatest * whole / 6, E4M3[1:127]) + 1
        levels = _nearest(np.abs(groups) * whole / E4M3[scale_codes], E2M1)
        tensors = {
            "weight_packed": as_stored(_pack((levels | (groups < 0) << 3).reshape(weight.shape))),
            "weight_scale": Stored("F8_E4M3", groups.shape[:2], scale_codes.astype(np.uint8).tobytes()),
            "weight_global_scale": as_stored(np.array([whole], np.float32)),
        }
        return tensors, np.copysign(E2M1[levels] * E4M3[scale_codes] / whole, groups).reshape(weight.shape)
    least = -greatest if is_symmetric else groups.min(2, keepdims=True)
    scales = (((greatest if is_symmetric else groups.max(2, keepdims=True)) - least) / 15).astype(np.float16)
    zeros = np.full(scales.shape, 8) if is_symmetric else np.rint(-least / scales).clip(0, 15).astype(int)
    nibbles = (np.rint(groups / scales) + zeros).clip(0, 15).astype(int)
    tensors = {
        "weight_packed": as_stored(_pack(nibbles.reshape(weight.shape)).view(np.int32)),
        "weight_scale": as_stored(scales[..., 0]),
    }
    if not is_symmetric:
        tensors["weight_zero_point"] = as_stored(_pack(zeros[..., 0].T).view(np.int32).T)
    return tensors, ((nibbles - zeros).astype(np.float32) * scales).reshape(weight.shape)


SCHEMES = {
    "modelopt": {"group": 16, "is_float": True},
    "nvfp4": {"group": 16, "is_float": True},
    "int4-128": {"group": 128},
    "int4-32-asymmetric": {"group": 32, "is_symmetric": False},
}
# One layer's experts are left as they are, though the config excludes nothing.
QUANTISED = r"(?!.*layers\.2\.mlp\.experts).*(mlp\..*_proj|q_b_proj|kv_b_proj|o_proj)\.weight"


def in_modelopt_spelling(tensors):
    return {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": as_stored(np.array(1 / as_floats(tensors["weight_global_scale"])[0])),
        "input_scale": as_stored(np.array(0.02, np.float32)),
    }


def quantised(model, scheme, maker=by_formula):
    config, arrays = read_floats(model)
    config["quantization_config"] = {"quant_method": scheme if scheme == "modelopt" else "compressed-tensors"}
    tensors = {}
    for name, x in arrays.items():
        if not re.match(QUANTISED, name):
            tensors[name] = as_stored(x)
            continue
        if model == "tiny-dsa":  # which has no clamp, so up's global scale can be moved far from gate's
            x *= 0.25 if "up_proj" in name else 4 if "down_proj" in name else 1
        parts, arrays[name] = maker(x, **SCHEMES[scheme])
        parts = in_modelopt_spelling(parts) if scheme == "modelopt" else parts
        tensors |= {name.removesuffix("weight") + suffix: t for suffix, t in parts.items()}
    return config, tensors, arrays
