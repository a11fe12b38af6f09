"""Runs the operations of src/ops/ops.h on PyTorch's tensors."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_void_p
from itertools import count

import torch

PAGE_TOKENS, FP8_BLOCK, MAX_PROJECTIONS = 64, 128, 6
DEVICE_CUDA, DTYPE_BF16 = 2, 0
FORMATS = {torch.bfloat16: 0, torch.float8_e4m3fn: 2}


class Struct(ctypes.Structure):
    """Takes tensors for pointers, and keeps them alive."""

    def __init__(self, **fields):
        self.given = fields
        super().__init__(**{k: x.data_ptr() if torch.is_tensor(x) else x for k, x in fields.items()})


def struct(*runs):
    return type("struct", (Struct,), {"_fields_": [(x, kind) for kind, names in runs for x in names.split()]})


Batch = struct(
    (c_int32, "n_tokens n_seqs n_decode_tokens max_length"),
    (c_void_p, "seqs token_info pages"),
    (c_int32, "verify_width"),
)
Paged = struct(
    (c_void_p, "base"),
    (c_int64, "page_bytes"),
    (c_int32, "row_bytes rows_per_page"),
    (c_bool, "is_fp8 is_bf16"),
)
Slots = struct((c_void_p, "base"), (c_int64, "slot_bytes"))
Matrix = struct((c_int32, "format n_out n_in"), (c_void_p, "data scales"))
ExpertMatrices = struct((Matrix, "arena"), (c_void_p, "table"))
Projection = struct(
    (Matrix, "weight"), (c_void_p, "x out"), (c_int32, "x_stride out_stride n_groups x_group_stride"),
    (c_bool, "out_is_f32"),
)  # fmt: skip
ARGUMENTS = {
    "linear": struct((c_int32, "n_tokens n_parts"), (Projection, "part"), (Projection * (MAX_PROJECTIONS - 1), "others")),
    "experts": struct(
        (c_int32, "n_tokens n_experts top_k"), (c_void_p, "x out ids topk_weights"), (ExpertMatrices, "gate up down"),
        (c_float, "limit"),
    ),
    "kda": struct(
        (Batch, "batch"), (c_void_p, "qkv forget gate beta out conv_weight a_log dt_bias norm"),
        (Slots, "recurrent_state conv_state"), (c_int32, "n_heads head_dim conv_kernel_size"), (c_float, "gate_bound norm_eps"),
        (c_bool, "skips_state_update"),
    ),
    "select": struct(
        (Batch, "batch"), (c_void_p, "queries weights"), (Paged, "cache"), (c_void_p, "positions counts"),
        (c_int32, "n_heads width pool top_k max_selected"),
    ),
    "attend": struct(
        (Batch, "batch"), (c_void_p, "q_latent q_rope out"), (Paged, "cache"), (c_void_p, "positions counts"),
        (c_int32, "max_selected n_heads kv_rank rope_width q_rope_stride"), (c_float, "scale"),
    ),
}  # fmt: skip


def uniform_batch(n_seqs, position, n_new):
    """Sequence i has slot i, and pages that follow those of the one before."""
    n_pages = -(-(position + n_new) // PAGE_TOKENS)
    seqs = [[i * n_new, n_new, position, i] for i in range(n_seqs)]
    rows = [[i, position + j, i, i * n_pages] for i in range(n_seqs) for j in range(n_new)]
    return Batch(
        n_tokens=len(rows), n_seqs=n_seqs, n_decode_tokens=n_seqs if n_new == 1 else 0, max_length=position + n_new,
        seqs=torch.tensor(seqs, dtype=torch.int32), token_info=torch.tensor(rows, dtype=torch.int32),
        pages=torch.arange(n_seqs * n_pages, dtype=torch.int32),
    )  # fmt: skip


def matrix(weight, scales=None):
    n_out, n_in = weight.shape
    return Matrix(format=FORMATS[weight.dtype], n_out=n_out, n_in=n_in, data=weight, scales=scales)


def expert_matrices(weights, scales):
    table = torch.tensor([[w.data_ptr(), s.data_ptr()] for w, s in zip(weights, scales, strict=True)])
    return ExpertMatrices(arena=matrix(weights[0], scales[0]), table=table)


def slots(state):
    return Slots(base=state, slot_bytes=state[0].nbytes)


def paged(cache, row_bytes, is_fp8):
    """`cache` is [pages, anything]."""
    return Paged(
        base=cache, page_bytes=cache[0].nbytes, row_bytes=row_bytes, rows_per_page=PAGE_TOKENS, is_fp8=is_fp8
    )


class Operations:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        for name in ("device_open", "device_stream", "dispatcher_create"):
            getattr(self.library, name).restype = c_void_p
        for name in ("dispatcher_end_planning", "dispatcher_allocate", "device_wait"):
            getattr(self.library, name).restype = c_bool
        self.library.op_name.restype = c_char_p
        self.device = c_void_p(self._checked("device_open", DEVICE_CUDA))
        self.stream = self.library.device_stream(self.device)
        self.dispatcher = c_void_p(self.library.dispatcher_create(self.device, DTYPE_BF16))

    def _checked(self, function, *arguments):
        error = ctypes.create_string_buffer(1024)
        result = getattr(self.library, function)(*arguments, error)
        assert result, error.value.decode()
        return result

    def run(self, name, **fields):
        """Runs an operation on the kernel that a server would choose, and returns what queues it again."""
        op = next(i for i in count() if self.library.op_name(i).decode() == name)
        arguments = ARGUMENTS[name](**fields)

        def queue():
            self.library.dispatcher_run(self.dispatcher, op, ctypes.byref(arguments))

        self.library.dispatcher_begin_planning(self.dispatcher)
        queue()
        self._checked("dispatcher_end_planning", self.dispatcher)
        self._checked("dispatcher_allocate", self.dispatcher)
        queue()
        self._checked("device_wait", self.device)
        return queue
