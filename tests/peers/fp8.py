"""Block-FP8 weights, and the steps that an engine puts around a library's FP8 product, each one kernel."""

import torch
import triton
import triton.language as tl

from peers.operations import FP8_BLOCK

PROGRAM_ROWS, PROGRAM_COLUMNS = 16, 1024


def random_weights(*shape):
    """Codes and scales whose products keep an input's size."""
    codes = torch.empty(shape, dtype=torch.float8_e4m3fn)
    for part in codes.view(-1, shape[-1]).split(1 << 16):
        part.copy_(64 * torch.randn(part.shape))
    scales = torch.rand(*shape[:-2], shape[-2] // FP8_BLOCK, shape[-1] // FP8_BLOCK) + 0.5
    return codes, scales / (64 * shape[-1] ** 0.5)


@triton.jit
def _round_rows(
    x, sources, places, codes, scales, n_rows, n_places, width, GATED: tl.constexpr, ROWS: tl.constexpr
):
    index = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), n_rows - 1)
    block, source, place = tl.program_id(0), tl.load(sources + index), tl.load(places + index)
    columns = block * 128 + tl.arange(0, 128)[None, :]
    if GATED:
        gate = tl.load(x + source[:, None] * 2 * width + columns).to(tl.float32)
        values = (
            gate * tl.sigmoid(gate) * tl.load(x + (source[:, None] * 2 + 1) * width + columns).to(tl.float32)
        )
    else:
        values = tl.load(x + source[:, None] * width + columns).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(codes + place[:, None] * width + columns, (values * (1 / scale)[:, None]).to(tl.float8e4nv))
    tl.store(scales + block * n_places + place, scale)


class RoundedRows:
    def __init__(self, n_places, width):
        self.codes = torch.zeros(n_places, width, dtype=torch.float8_e4m3fn)
        self.scales = torch.zeros(width // FP8_BLOCK, n_places).t()

    def fill(self, x, sources, places):
        """Row sources[i] of x goes to places[i]. Rows of twice the width are gate and up."""
        n_places, width = self.codes.shape
        _round_rows[width // FP8_BLOCK, triton.cdiv(len(places), PROGRAM_ROWS)](
            x, sources, places, self.codes, self.scales, len(places), n_places, width, x.shape[1] > width,
            PROGRAM_ROWS,
        )  # fmt: skip


@triton.jit
def _combine(results, places, shares, out, width, TOP_K: tl.constexpr, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.load(out + row * width + columns).to(tl.float32)
    for k in tl.static_range(TOP_K):
        result = tl.load(results + tl.load(places + row * TOP_K + k) * width + columns)
        total += tl.load(shares + row * TOP_K + k) * result.to(tl.float32)
    tl.store(out + row * width + columns, total)


def add_shares(out, results, places, shares):
    n_rows, width = out.shape
    _combine[width // PROGRAM_COLUMNS, n_rows](
        results, places, shares, out, width, shares.shape[1], PROGRAM_COLUMNS
    )
