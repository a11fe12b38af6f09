"""The structs of src/ops/ops.h that the plugin fills. A test holds their layouts against the header."""

from ctypes import Structure, c_bool, c_float, c_int32, c_int64, c_void_p
from typing import Any


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class BatchView(Structure):
    _fields_ = (
        fields(c_int32, "n_tokens n_seqs n_decode_tokens max_length")
        + fields(c_void_p, "seqs token_info pages")
        + fields(c_int32, "verify_width")
    )


class PagedView(Structure):
    _fields_ = [
        ("base", c_void_p),
        ("page_bytes", c_int64),
        *fields(c_int32, "row_bytes rows_per_page"),
        *fields(c_bool, "is_fp8 is_bf16"),
    ]


class SelectArgs(Structure):
    _fields_ = [
        ("batch", BatchView),
        *fields(c_void_p, "queries weights"),
        ("cache", PagedView),
        *fields(c_void_p, "positions counts"),
        *fields(c_int32, "n_heads width pool top_k max_selected"),
        ("has_logits", c_bool),
        ("logits", c_void_p),
    ]


class AttendArgs(Structure):
    _fields_ = [
        ("batch", BatchView),
        *fields(c_void_p, "q_latent q_rope out"),
        ("cache", PagedView),
        *fields(c_void_p, "positions counts"),
        *fields(c_int32, "max_selected n_heads kv_rank rope_width q_rope_stride"),
        ("scale", c_float),
        ("has_lse", c_bool),
        ("lse", c_void_p),
        ("has_old_keys", c_bool),
    ]
