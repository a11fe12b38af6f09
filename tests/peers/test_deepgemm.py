"""Experts and the indexer against the DeepGEMM in vLLM's wheel."""

import math

import pytest
import torch
from vllm.third_party import deep_gemm

from peers.fp8 import RoundedRows, add_shares, random_weights
from peers.operations import PAGE_TOKENS, expert_matrices, paged, uniform_batch
from peers.timing import print_speedup, random_bf16, relative_error

N_EXPERTS, TOP_K, WIDTH, INNER = 288, 8, 4096, 2048
GROUP_ROWS = 128
INDEX_HEADS, INDEX_WIDTH, N_SELECTED = 32, 128, 2048


def group_by_expert(ids):
    """Each pair's place, and each place's expert. The peer is not charged for this."""
    ids = ids.flatten().long()
    counts, order = ids.bincount(minlength=N_EXPERTS), ids.argsort(stable=True)
    padding = -counts % GROUP_ROWS
    places = torch.empty_like(ids)
    places[order] = torch.arange(len(ids)) + (padding.cumsum(0) - padding)[ids[order]]
    experts = torch.full((int((counts + padding).sum()),), -1, dtype=torch.int32)
    experts[places] = ids.int()
    return places, experts


@pytest.mark.parametrize("n_tokens", [128, 1024, 8192])
def test_experts(ops, n_tokens):
    gate, up, down = (random_weights(N_EXPERTS, *shape) for shape in [(INNER, WIDTH)] * 2 + [(WIDTH, INNER)])
    x, shares = random_bf16(n_tokens, WIDTH), torch.rand(n_tokens, TOP_K)
    ids = torch.rand(n_tokens, N_EXPERTS).topk(TOP_K).indices.int()
    out, their_out = torch.zeros_like(x), torch.zeros_like(x)
    ours = ops.run(
        "experts", n_tokens=n_tokens, n_experts=N_EXPERTS, top_k=TOP_K, x=x, out=out, ids=ids, topk_weights=shares,
        gate=expert_matrices(*gate), up=expert_matrices(*up), down=expert_matrices(*down), limit=math.inf,
    )  # fmt: skip

    gate_up = tuple(torch.cat(pair, 1) for pair in zip(gate, up, strict=True))
    (places, experts), sources = group_by_expert(ids), torch.arange(ids.numel()) // TOP_K
    inputs, inner = RoundedRows(len(experts), WIDTH), RoundedRows(len(experts), INNER)
    gated, results = random_bf16(len(experts), 2 * INNER), random_bf16(len(experts), WIDTH)

    def multiply(rows, weights, to):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((rows.codes, rows.scales), weights, to, experts)

    def products():
        multiply(inputs, gate_up, gated)
        multiply(inner, down, results)

    def theirs():
        inputs.fill(x, sources, places)
        multiply(inputs, gate_up, gated)
        inner.fill(gated, places, places)
        multiply(inner, down, results)
        add_shares(their_out, results, places, shares)

    theirs()
    # Three roundings to FP8, which glim spares experts that get few rows.
    assert relative_error(out, their_out) < 0.06
    print_speedup(f"experts, {n_tokens} rows", ours, theirs, products)


@pytest.mark.parametrize(("n_seqs", "length", "n_new"), [(128, 8192, 1), (1, 8192, 6144), (1, 65536, 4096)])
def test_indexer(ops, n_seqs, length, n_new):
    n_tokens, n_pages = n_seqs * n_new, n_seqs * length // PAGE_TOKENS
    keys = torch.randn(n_seqs * length, INDEX_WIDTH).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-1, 1, (n_seqs * length,))
    cache = torch.cat([x.view(torch.uint8).view(n_pages, -1) for x in (keys, scales)], 1)
    # Queries are exact in FP8, so that both sides score the same numbers.
    queries = torch.randn(n_tokens, INDEX_HEADS, INDEX_WIDTH).to(torch.float8_e4m3fn)
    weights, batch = torch.randn(n_tokens, INDEX_HEADS), uniform_batch(n_seqs, length - n_new, n_new)
    positions, counts = (
        torch.zeros(n_tokens, N_SELECTED, dtype=torch.int32),
        torch.zeros(n_tokens, dtype=torch.int32),
    )
    ours = ops.run(
        "select", batch=batch, queries=queries.bfloat16(), weights=weights, cache=paged(cache, INDEX_WIDTH, True),
        positions=positions, counts=counts, n_heads=INDEX_HEADS, width=INDEX_WIDTH, pool=1, top_k=N_SELECTED,
        max_selected=N_SELECTED,
    )  # fmt: skip

    ends = batch.given["rows"][:, 1] + 1
    starts, tables = torch.zeros_like(ends), batch.given["pages"].view(n_seqs, -1)
    if n_new == 1:
        plan = deep_gemm.get_paged_mqa_logits_metadata(ends[:, None], PAGE_TOKENS, deep_gemm.get_num_sms())

    def score():
        if n_new > 1:
            return deep_gemm.fp8_fp4_mqa_logits(
                (queries, None), (keys, scales), weights, starts, ends, clean_logits=True
            )
        return deep_gemm.fp8_fp4_paged_mqa_logits(
            (queries[:, None], None), cache.view(n_pages, PAGE_TOKENS, 1, -1), weights, ends[:, None], tables, plan,
            length, clean_logits=False,
        )  # fmt: skip

    def theirs():
        return score().topk(N_SELECTED, sorted=False).indices

    chosen = torch.zeros(n_tokens, length, dtype=torch.bool).scatter_(1, theirs(), True)
    assert (counts == N_SELECTED).all() and (positions.diff() > 0).all()
    assert chosen.gather(1, positions.long()).float().mean() > 0.998
    print_speedup(f"indexer, {n_seqs} x {n_new} rows up to {length}", ours, theirs, score)
