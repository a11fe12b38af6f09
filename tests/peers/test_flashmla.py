"""Sparse attention against the FlashMLA in vLLM's wheel."""

import pytest
import torch
from vllm.third_party.flashmla import flash_mla_interface as flash_mla

from peers.operations import FP8_BLOCK, PAGE_TOKENS, paged, uniform_batch
from peers.timing import print_speedup, random_bf16, relative_error

HEADS, RANK, LENGTH, SCALE = 64, 512, 8192, 1 / 16
# Rotary width, positions selected, and the list's length as FlashMLA needs it.
SHAPES = {"Flash": (0, 2051, 2176), "GLM-5.x": (64, 2048, 2048)}


class Attention:
    """Random queries and lists, with glim's result."""

    def __init__(self, ops, model, n_seqs, n_new, cache, is_fp8):
        rope, n_selected, n_listed = SHAPES[model]
        batch = uniform_batch(n_seqs, LENGTH - n_new, n_new)
        seqs, last = batch.given["rows"][:, :1], batch.given["rows"][:, 1:2]
        merits = torch.rand(len(last), LENGTH).masked_fill(torch.arange(LENGTH) > last, -1)
        positions = torch.full((len(last), n_listed), LENGTH, dtype=torch.int32)
        positions[:, :n_selected] = merits.topk(n_selected).indices.sort().values
        self.counts = (last[:, 0] + 1).clamp(max=n_selected)
        self.indices = torch.where(positions <= last, positions + seqs * LENGTH, -1)[:, None]
        self.queries = random_bf16(len(last), HEADS, RANK + rope, deviation=2)
        self.out = random_bf16(len(last), HEADS, RANK)
        self.ours = ops.run(
            "attend", batch=batch, q_latent=self.queries[..., :RANK].contiguous(),
            q_rope=self.queries[..., RANK:].contiguous(), out=self.out,
            cache=paged(cache.view(-1, PAGE_TOKENS, cache.shape[1]), cache[0].nbytes, is_fp8), positions=positions,
            counts=self.counts, max_selected=n_listed, n_heads=HEADS, kv_rank=RANK, rope_width=rope,
            q_rope_stride=rope, scale=SCALE,
        )  # fmt: skip


@pytest.mark.parametrize(("n_seqs", "n_new"), [(1, LENGTH), (128, 1)])
@pytest.mark.parametrize("model", SHAPES)
def test_bf16_cache(ops, model, n_seqs, n_new):
    cache = random_bf16(n_seqs * LENGTH, RANK + SHAPES[model][0])
    case = Attention(ops, model, n_seqs, n_new, cache, False)

    def theirs():
        return flash_mla.flash_mla_sparse_fwd(
            case.queries, cache[:, None], case.indices, SCALE, topk_length=case.counts
        )[0]

    assert relative_error(case.out, theirs()) < 0.01
    print_speedup(f"attention, {model}, {n_seqs} x {n_new} rows", case.ours, theirs)


def test_fp8_cache(ops):
    """FlashMLA reads FP8 only in decode, and has no such row of Flash's width."""
    n_seqs, n_tokens = 128, 128 * LENGTH
    codes = random_bf16(n_tokens, RANK, deviation=64).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-7, -5, (n_tokens, RANK // FP8_BLOCK))
    cache = torch.cat([x.view(torch.uint8) for x in (codes, scales, random_bf16(n_tokens, 64))], 1)
    case = Attention(ops, "GLM-5.x", n_seqs, 1, cache, True)
    plan, _ = flash_mla.get_mla_metadata()

    def theirs():
        return flash_mla.flash_mla_with_kvcache(
            case.queries[:, None], cache.view(-1, PAGE_TOKENS, 1, cache.shape[1]), None, None, RANK, plan,
            softmax_scale=SCALE, is_fp8_kvcache=True, indices=case.indices,
        )[0]  # fmt: skip

    assert relative_error(case.out, theirs()) < 0.01
    print_speedup("attention, GLM-5.x, FP8 cache, 128 x 1 rows", case.ours, theirs)
