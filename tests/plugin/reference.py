"""vLLM's cache formats, and selection and attention over them, in plain PyTorch."""

import torch

FP8 = torch.float8_e4m3fn
RANK, KEY_WIDTH, SCALE_GROUP, FP8_ROW_BYTES = 512, 128, 128, 656


def quantise(values):
    """Codes, and a power of two for each SCALE_GROUP of them, both as bytes."""
    groups = values.float().unflatten(-1, (-1, SCALE_GROUP))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (groups / scales).to(FP8).flatten(-2).view(torch.uint8), scales.flatten(-2).view(torch.uint8)


def dequantise(codes, scales):
    return codes.view(FP8).float() * scales.contiguous().view(torch.float32).repeat_interleave(
        SCALE_GROUP, -1
    )


def read_keys(cache, blocks, count):
    """A block holds all its codes, and then all its scales."""
    codes, scales = cache[blocks].flatten(1).split(cache.shape[1] * KEY_WIDTH, 1)
    return dequantise(codes.reshape(-1, KEY_WIDTH), scales.reshape(-1, 4))[:count]


def read_latents(cache, blocks, count, rope_width):
    rows = cache[blocks].flatten(0, 1)[:count]
    if rows.dtype == torch.bfloat16:
        return rows.float()
    rope = (
        rows[:, RANK + 16 :][:, : 2 * rope_width].contiguous().view(torch.bfloat16)
        if rope_width
        else rows[:, :0]
    )
    return torch.cat([dequantise(rows[:, :RANK], rows[:, RANK : RANK + 16]), rope.float()], 1)


def assert_selected(listed, query, weights, keys, length, pool, top_k):
    """`listed` is one token's row of the buffer. Scores that differ only by rounding may change places."""
    n_pools = length // pool
    n_best = min(n_pools, top_k // pool)
    chosen = listed[: n_best * pool : pool].long() // pool
    tokens = (chosen[:, None] * pool + torch.arange(pool, device=listed.device)).flatten().tolist()
    expected = tokens + list(range(n_pools * pool, length))
    assert listed.tolist() == expected + [-1] * (len(listed) - len(expected))
    assert (chosen.diff() > 0).all() and ((chosen >= 0) & (chosen < n_pools)).all()
    if n_best < n_pools:
        scores = weights.double() @ (query.double() @ keys[:n_pools].double().T).relu()
        best_left = scores.index_fill(0, chosen, -torch.inf).max()
        assert scores[chosen].min() >= best_left - 1e-5 * scores.abs().max()


def attention(query, latents, listed, scale):
    rows = latents[listed[listed >= 0].long()].double()
    return (scale * query.double() @ rows.T).softmax(1) @ rows[:, :RANK]


def relative_error(ours, expected):
    return float((ours.double() - expected).norm() / expected.norm())
