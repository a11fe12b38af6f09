"""Top-k selection and sparse attention on KV caches that are laid out as vLLM lays them out. This needs PyTorch, not vLLM.

Nothing here waits for the GPU, so graphs can capture it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from glim_vllm import bridge
from glim_vllm.structs import AttendArgs, BatchView, PagedView, SelectArgs

PAGE_TOKENS, NO_SLOT = 64, -1
SEQUENCE, POSITION, SLOT, FIRST_PAGE = range(4)  # the columns of a batch_token
KEY_SCALE_BYTES = 4
# Up to this many tokens of each request are drafts to verify, which glim scores as decode tokens.
MAX_VERIFY_TOKENS = 8


@dataclass
class Batch:
    rows: Tensor  # [tokens, 4]
    block_table: Tensor  # [requests, blocks]
    n_decode_tokens: int
    longest: int
    context_limit: int

    def view(self, rows: Tensor, pages: Tensor) -> BatchView:
        # A graph is replayed on longer sequences than it was captured with.
        max_length = self.context_limit if bridge.is_capturing(rows.device) else self.longest
        return BatchView(
            n_tokens=len(rows),
            n_seqs=len(self.block_table),
            n_decode_tokens=self.n_decode_tokens,
            max_length=max_length,
            token_info=rows.data_ptr(),
            pages=pages.data_ptr(),
        )


class BatchWriter:
    """Describes each step in the same memory, where graphs that were captured earlier will find it."""

    def __init__(self, max_tokens: int, context_limit: int, device: torch.device) -> None:
        self.rows = torch.zeros(max_tokens, 4, dtype=torch.int32, device=device)
        self.tokens = torch.arange(max_tokens, dtype=torch.int32, device=device)
        self.context_limit = context_limit

    def write(
        self,
        n_tokens: int,
        starts: Tensor,
        starts_on_host: Tensor,
        lengths: Tensor,
        longest: int,
        block_table: Tensor,
    ) -> Batch:
        """Request i has tokens starts[i] to starts[i + 1], the last of its lengths[i]. Others are padding."""
        rows, tokens, ends = self.rows[:n_tokens], self.tokens[:n_tokens], starts[1:]
        request = torch.searchsorted(ends, tokens, right=True).clamp_(max=len(ends) - 1)
        position = tokens + (lengths - ends)[request]
        is_padding = (tokens >= ends[-1]) | (position < 0)
        rows[:, SEQUENCE] = request
        rows[:, POSITION] = position.masked_fill(is_padding, 0)
        rows[:, SLOT] = request.masked_fill(is_padding, NO_SLOT)
        rows[:, FIRST_PAGE] = request * block_table.shape[1]

        prompts = (starts_on_host.diff() > MAX_VERIFY_TOKENS).nonzero()
        n_decode_tokens = int(starts_on_host[prompts[0]]) if len(prompts) > 0 else n_tokens
        return Batch(rows, block_table[: len(ends)], n_decode_tokens, longest, self.context_limit)


def select(
    batch: Batch, queries: Tensor, weights: Tensor, cache: Tensor, pool: int, top_k: int, out: Tensor
) -> None:
    """Fills `out`, [tokens, room], with the positions that each token attends to, and then with -1.

    queries: [tokens, heads, width]; weights: [tokens, heads]. A block of `cache`, [blocks, keys, width + 4],
    holds all its keys' FP8 codes and then their scales. Each key stands for `pool` tokens.
    """
    n_tokens, (_, n_heads, width), block_keys = len(batch.rows), queries.shape, cache.shape[1]
    if cache.dtype != torch.uint8 or cache.shape[2] != width + KEY_SCALE_BYTES:
        raise ValueError(f"glim: index keys must be FP8 with one scale, not {cache.shape[2]} x {cache.dtype}")
    if block_keys.bit_count() != 1 or cache.stride(0) % 16 != 0 or cache.data_ptr() % 16 != 0:
        raise ValueError(
            "glim: a block of index keys must hold a power of two of them, and start on 16 bytes"
        )
    if not out.is_contiguous() or out.shape[1] < top_k + pool - 1:
        raise ValueError(f"glim: each token needs room for {top_k + pool - 1} positions, in one dense tensor")
    if n_tokens == 0:
        return

    pages, out = batch.block_table.contiguous(), out[:n_tokens]
    queries = queries[:n_tokens].to(torch.bfloat16).contiguous()
    weights = weights[:n_tokens].float().contiguous()
    counts = out.new_empty(n_tokens)
    args = SelectArgs(
        batch=batch.view(batch.rows, pages),
        queries=queries.data_ptr(),
        weights=weights.data_ptr(),
        cache=PagedView(cache.data_ptr(), cache.stride(0), width, block_keys, is_fp8=True),
        positions=out.data_ptr(),
        counts=counts.data_ptr(),
        n_heads=n_heads,
        width=width,
        pool=pool,
        top_k=top_k,
        max_selected=out.shape[1],
    )
    bridge.run(args, out.device)
    out.masked_fill_(torch.arange(out.shape[1], device=out.device) >= counts[:, None], -1)


def as_pages(batch: Batch, positions: Tensor, cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Attention reads pages of 64 tokens. Gives its rows, its positions, and each page's first cache row."""
    n_blocks, block_tokens, _ = cache.shape
    block_rows, table, rows = cache.stride(0) // cache.stride(1), batch.block_table, batch.rows.clone()

    def page_starts(end: int) -> Tensor:
        return torch.arange(0, end, PAGE_TOKENS, dtype=torch.int32, device=cache.device)

    if block_tokens % PAGE_TOKENS == 0:
        rows[:, FIRST_PAGE] *= block_tokens // PAGE_TOKENS
        return rows, positions, torch.add(page_starts(block_tokens), table[:, :, None], alpha=block_rows)

    # Other blocks make no pages, so the whole cache is presented as one sequence.
    listed = positions.clamp(min=0)
    blocks = table.flatten()[rows[:, FIRST_PAGE, None] + listed // block_tokens]
    rows[:, FIRST_PAGE] = 0
    rows[:, POSITION] = positions.shape[1]  # beyond any count: a list as long as its sequence goes unread
    return rows, blocks * block_rows + listed % block_tokens, page_starts(n_blocks * block_rows)


def attend(
    batch: Batch, q_latent: Tensor, q_rope: Tensor, cache: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """Gives [tokens, heads, rank], from queries of that shape and their rotary parts.

    `cache` is [blocks, tokens, row], in BF16, or in bytes for fp8_ds_mla. `positions` is as select() left it.
    """
    (n_tokens, n_heads, rank), rope_width = q_latent.shape, q_rope.shape[2]
    if q_latent.dtype != torch.bfloat16 or cache.dtype not in (torch.bfloat16, torch.uint8):
        raise ValueError(f"glim: cannot attend with {q_latent.dtype} queries to a {cache.dtype} cache")
    if cache.stride(0) % cache.stride(1) != 0:
        raise ValueError("glim: the cache's blocks must be a whole number of rows apart")
    if n_tokens != len(batch.rows):
        raise ValueError(f"glim: there are {n_tokens} queries for a batch of {len(batch.rows)} tokens")
    out = q_latent.new_empty(q_latent.shape)
    if n_tokens == 0:
        return out

    rows, listed, pages = as_pages(batch, positions[:n_tokens].contiguous(), cache)
    q_latent, q_rope = q_latent.contiguous(), q_rope.contiguous()
    # This comes last because a kernel may start, and read its rows and pages, while the one before it runs.
    counts = (positions[:n_tokens] >= 0).sum(1, dtype=torch.int32)
    row_bytes = cache.stride(1) * cache.itemsize
    args = AttendArgs(
        batch=batch.view(rows, pages),
        q_latent=q_latent.data_ptr(),
        q_rope=q_rope.data_ptr(),
        out=out.data_ptr(),
        cache=PagedView(cache.data_ptr(), row_bytes, row_bytes, PAGE_TOKENS, cache.dtype == torch.uint8),
        positions=listed.data_ptr(),
        counts=counts.data_ptr(),
        max_selected=listed.shape[1],
        n_heads=n_heads,
        kv_rank=rank,
        rope_width=rope_width,
        q_rope_stride=rope_width,
        scale=scale,
    )
    bridge.run(args, out.device)
    return out
