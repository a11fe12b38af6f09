"""The plugin's calls against PyTorch, on caches in vLLM's layouts. With --device cuda, at the real sizes."""

import pytest

torch = pytest.importorskip("torch")
kernels = pytest.importorskip("glim_vllm.kernels")

from plugin import reference  # noqa: E402
from plugin.reference import FP8, FP8_ROW_BYTES, KEY_WIDTH, RANK  # noqa: E402

MODELS = {"GLM-5.x": (64, 1), "Flash": (0, 4)}  # the rotary width, and the tokens in a pool
INDEX_HEADS, SCALE, POISON = 32, 1 / 16, 0xFF  # which is NaN in FP8, BF16 and F32


@pytest.fixture(autouse=True)
def top_k(pytestconfig):
    torch.manual_seed(1)
    device = pytestconfig.getoption("--device")
    with torch.device(device):
        yield 2048 if device == "cuda" else 96


def strided_cache(n_blocks, block_rows, row_bytes, block_bytes):
    """Other layers lie between the blocks, as when vLLM packs them."""
    memory = torch.full((n_blocks + 1, block_bytes), POISON, dtype=torch.uint8)
    return memory.as_strided((n_blocks, block_rows, row_bytes), (block_bytes, row_bytes, 1), block_bytes)


def shuffled_table(n_requests, n_blocks):
    """Block 0 is vLLM's null block."""
    return torch.randperm(n_requests * n_blocks, dtype=torch.int32).view(n_requests, n_blocks) + 1


class Layer:
    """Random caches for some requests of up to `limit` tokens, and static tensors to run steps on."""

    def __init__(self, model, block_tokens, row_format, n_heads, n_requests, n_tokens, top_k):
        self.rope_width, self.pool = MODELS[model]
        self.top_k, self.limit, self.n_tokens = top_k, 3 * top_k, n_tokens
        self.fill_latents(n_requests, block_tokens, row_format)
        # vLLM splits Flash's large blocks, for its indexer, into blocks of 32 or 64 pools.
        self.fill_keys(n_requests, min(block_tokens, 32 if block_tokens == 128 else 64))
        self.index_queries = torch.randn(n_tokens, INDEX_HEADS, KEY_WIDTH).to(FP8)
        self.weights = torch.randn(n_tokens, INDEX_HEADS)
        self.queries = (2 * torch.randn(n_heads, n_tokens, RANK + self.rope_width)).bfloat16().transpose(0, 1)
        self.listed = torch.full((n_tokens + 5, top_k + 128 * (self.pool > 1)), 1 << 30, dtype=torch.int32)
        self.writers = [kernels.BatchWriter(n_tokens, self.limit, self.listed.device) for _ in range(2)]

    def fill_latents(self, n_requests, block_tokens, row_format):
        self.table = shuffled_table(n_requests, -(-self.limit // block_tokens))
        values = torch.randn(self.table.numel(), block_tokens, RANK + self.rope_width).bfloat16()
        rows = values.view(torch.uint8)
        if row_format != "bf16":
            sizes = 2.0 ** torch.randint(-3, 1, (*values.shape[:2], 4)).repeat_interleave(RANK // 4, 2)
            rows = torch.cat([*reference.quantise(values[..., :RANK] * sizes), rows[..., 2 * RANK :]], 2)
        row_bytes = FP8_ROW_BYTES if row_format == "fp8" else rows.shape[2]
        cache = strided_cache(len(rows) + 1, block_tokens, row_bytes, (block_tokens + 3) * row_bytes)
        cache[1:, :, : rows.shape[2]] = rows
        self.cache = cache.view(torch.bfloat16) if row_format == "bf16" else cache

    def fill_keys(self, n_requests, block_keys):
        self.key_table = shuffled_table(n_requests, -(-self.limit // self.pool // block_keys))
        shape = (self.key_table.numel(), block_keys)
        keys = torch.randn(*shape, KEY_WIDTH) * 2.0 ** torch.randint(-1, 2, (*shape, 1))
        self.keys = strided_cache(len(keys) + 1, block_keys, KEY_WIDTH + 4, block_keys * 144 + 656)
        blocks = torch.cat([part.flatten(1) for part in reference.quantise(keys)], 1)
        self.keys[1:] = blocks.view(*shape, -1)

    def describe(self, requests):
        """Each request is its count of new tokens, and its length with them."""
        self.requests = requests
        starts = torch.tensor([0] + [n_new for n_new, _ in requests], device="cpu").cumsum(0).int()
        lengths = [length for _, length in requests]
        step = (starts.to(self.listed.device), starts, torch.tensor(lengths).int(), max(lengths))
        self.batch = self.writers[0].write(self.n_tokens, *step, self.table)
        self.key_batch = self.writers[1].write(self.n_tokens, *step, self.key_table)

    def run(self):
        kernels.select(
            self.key_batch, self.index_queries, self.weights, self.keys, self.pool, self.top_k, self.listed
        )
        latent, rope = self.queries[..., :RANK], self.queries[..., RANK:]
        self.out = kernels.attend(self.batch, latent, rope, self.cache, self.listed, SCALE)

    def check(self):
        token = 0
        for request, (n_new, length) in enumerate(self.requests):
            keys = reference.read_keys(self.keys, self.key_table[request], length // self.pool)
            latents = reference.read_latents(self.cache, self.table[request], length, self.rope_width)
            for seen in range(length - n_new + 1, length + 1):
                listed, query = self.listed[token], self.index_queries[token].float()
                reference.assert_selected(
                    listed, query, self.weights[token], keys, seen, self.pool, self.top_k
                )
                expected = reference.attention(self.queries[token], latents, listed, SCALE)
                assert reference.relative_error(self.out[token], expected) < 0.01, (request, seen)
                token += 1
        assert (self.listed[token : self.n_tokens] == -1).all() and (self.out[token:] == 0).all()
        assert (self.listed[self.n_tokens :] == 1 << 30).all()


ROWS = [
    ("GLM-5.x", "bf16"),
    ("GLM-5.x", "fp8"),
    ("Flash", "bf16"),
    ("Flash", "fp8"),
    ("Flash", "fp8-unpadded"),
]


@pytest.mark.parametrize("block_tokens", [1, 16, 64, 128, 1152])
@pytest.mark.parametrize(("model", "row_format"), ROWS)
def test_decodes_drafts_prompts_and_padding_in_one_step(top_k, model, row_format, block_tokens):
    requests = [
        (1, 3 * top_k),
        (1, 1),
        (3, 2 * top_k + 1),
        (21, 21),
        (19, top_k + 9),
        (18, 3 * top_k - 2),
        (0, 0),
    ]
    layer = Layer(model, block_tokens, row_format, 8 if block_tokens == 16 else 64, len(requests), 68, top_k)
    layer.describe(requests)
    layer.run()
    layer.check()


@pytest.mark.parametrize("block_tokens", [16, 64])
@pytest.mark.parametrize("model", MODELS)
def test_a_graph_captured_on_short_sequences_replays_on_long_ones(top_k, model, block_tokens):
    if torch.get_default_device().type != "cuda":
        pytest.skip("graphs need a GPU")
    layer = Layer(model, block_tokens, "fp8", 16, 8, 16, top_k)
    layer.describe([(2, 2)] * 8)
    layer.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.run()
    for n_requests in (8, 5):
        layer.describe([(2, 3 * top_k - 700 * i) for i in range(n_requests)] + [(0, 0)] * (8 - n_requests))
        graph.replay()
        layer.check()


def test_tensors_that_it_cannot_read_are_refused(top_k):
    layer = Layer("Flash", 64, "bf16", 8, 1, 1, top_k)
    layer.describe([(1, 9)])
    for name, wrong, cause in [
        ("keys", layer.keys[:, :, :68], "index keys must be FP8"),
        ("keys", layer.keys[:, :48], "a power of two"),
        ("listed", layer.listed[:, :top_k].contiguous(), f"room for {top_k + 3} positions"),
        ("cache", layer.cache.view(torch.float16), "cannot attend"),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=cause):
            patch.setattr(layer, name, wrong)
            layer.run()
