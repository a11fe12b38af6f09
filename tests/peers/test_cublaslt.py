"""Dense products against cuBLASLt, as PyTorch calls it, at Flash's shapes."""

import pytest
import torch

from peers.fp8 import RoundedRows, random_weights
from peers.operations import Projection, matrix
from peers.timing import print_speedup, random_bf16, relative_error

WITHIN_5_PERCENT = 1 / 1.05
BF16_SHAPES = {"KDA input": (24576, 4096), "KDA output": (4096, 8192)}
FP8_SHAPES = {"MLA queries": (16384, 1536), "MLA output": (4096, 16384)}
ROWS = [4, 16, 32, 64, 128, 512, 2048, 8192]  # cuBLASLt's block FP8 needs a multiple of 4


def project(ops, x, weight, scales=None):
    out = torch.full((len(x), len(weight)), torch.nan, dtype=torch.bfloat16)
    part = Projection(
        weight=matrix(weight, scales), x=x, out=out, x_stride=x.shape[1], out_stride=len(weight)
    )
    return out, ops.run("linear", n_tokens=len(x), n_parts=1, part=part)


@pytest.mark.parametrize("n_tokens", [1, *ROWS])
@pytest.mark.parametrize("name", BF16_SHAPES)
def test_bf16(ops, name, n_tokens):
    torch.backends.cuda.preferred_blas_library("cublaslt")
    n_out, n_in = BF16_SHAPES[name]
    x, weight = random_bf16(n_tokens, n_in), random_bf16(n_out, n_in, deviation=n_in**-0.5)
    out, ours = project(ops, x, weight)

    def theirs():
        return x @ weight.t()

    assert relative_error(out, theirs()) < 0.005
    print_speedup(f"BF16, {name}, {n_tokens} rows", ours, theirs, goal=WITHIN_5_PERCENT)


@pytest.mark.parametrize("n_tokens", ROWS)
@pytest.mark.parametrize("name", FP8_SHAPES)
def test_block_fp8(ops, name, n_tokens):
    n_out, n_in = FP8_SHAPES[name]
    x, (weight, scales) = random_bf16(n_tokens, n_in), random_weights(n_out, n_in)
    out, ours = project(ops, x, weight, scales)
    rounded, rows = RoundedRows(n_tokens, n_in), torch.arange(n_tokens)

    def product():
        return torch._scaled_mm(
            rounded.codes, weight.t(), rounded.scales, scales.t(), out_dtype=torch.bfloat16
        )

    def theirs():
        rounded.fill(x, rows, rows)
        return product()

    # Rounding activations to FP8 errs by 0.027, and glim spares few rows that.
    assert relative_error(out, theirs()) < 0.035
    print_speedup(f"FP8, {name}, {n_tokens} rows", ours, theirs, product, goal=WITHIN_5_PERCENT)
