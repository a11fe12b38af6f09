"""The installed plugin inside the real vLLM, on the CPU."""

import pickle
import subprocess
import sys

import pytest

pytest.importorskip("glim_vllm.kernels", reason="tests/plugin/run installs the plugin, with vLLM")

from plugin.pretend_hopper import DeviceCapability, PretendHopper  # noqa: E402

# isort: split
import torch  # noqa: E402
from torch.nn.functional import layer_norm, rms_norm  # noqa: E402
from vllm.v1.attention import selector  # noqa: E402
from vllm.v1.attention.backends.registry import AttentionBackendEnum  # noqa: E402

from plugin.hosted_layer import TOP_K, HostedLayer, configured  # noqa: E402
from plugin.reference import relative_error  # noqa: E402


def chosen(cache="auto", head_size=576, dtype=torch.bfloat16):
    selector._cached_get_attn_backend.cache_clear()
    return selector.get_attn_backend(head_size, dtype, cache, use_mla=True, use_sparse=True, num_heads=64)


def test_it_is_off_unless_chosen_and_takes_no_built_in_slot(tmp_path):
    with configured("tiny-dsa", tmp_path):
        assert chosen().__module__.startswith("vllm.")
    assert [x.name for x in AttentionBackendEnum if x.is_overridden()] == ["GLIM"]


def test_the_selector_refuses_what_it_cannot_run(tmp_path, monkeypatch):
    with configured("tiny-dsa", tmp_path, attention_backend="GLIM"):
        assert chosen().get_name() == "GLIM"
        with pytest.raises(ValueError, match="--kv-cache-dtype fp8_ds_mla"):
            chosen("fp8")
        with pytest.raises(ValueError, match="dtype not supported"):
            chosen(dtype=torch.float16)
        monkeypatch.setattr(PretendHopper, "capability", DeviceCapability(10, 0))
        with pytest.raises(ValueError, match="needs a Hopper GPU"):
            chosen()


def test_the_choice_reaches_a_spawned_worker(tmp_path):
    with configured("tiny-dsa", tmp_path, attention_backend="GLIM") as config:
        message = pickle.dumps(config.attention_config.backend)
    worker = [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer))"]
    assert b"AttentionBackendEnum.GLIM" in subprocess.run(worker, input=message, capture_output=True).stdout


class PlainLayer:
    """The layer's formulas on a whole sequence, in F32, with no cache and no absorbed matrices."""

    def __init__(self, layer, hidden):
        def project(module, x):
            return x @ module.weight.float().T

        def normalise(module, x):
            return rms_norm(x, x.shape[-1:], module.weight.float(), module.variance_epsilon)

        hidden, indexer, n, rope = hidden.float(), layer.indexer, len(hidden), layer.qk_rope_head_dim
        q, latent, k_rope = project(layer.fused_qkv_a_proj, hidden).split([layer.q_lora_rank, 512, rope], 1)
        q = normalise(layer.q_a_layernorm, q)
        queries = project(layer.q_b_proj, q).view(n, layer.num_local_heads, -1)
        expanded = project(layer.kv_b_proj, normalise(layer.kv_a_layernorm, latent)).view(
            n, layer.num_local_heads, -1
        )
        keys, self.values = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], 2)
        index_queries = project(indexer.wq_b, q).view(n, indexer.n_head, -1)
        norm = indexer.k_norm
        index_keys = layer_norm(project(indexer.wk, hidden), [128], norm.weight, norm.bias, norm.eps)[:, None]
        self.pool = getattr(indexer, "index_kpool", 1)
        if rope > 0:
            keys = torch.cat([keys, self.rotate(layer, k_rope[:, None]).expand(-1, keys.shape[1], -1)], 2)
            for part in (queries[..., -rope:], index_queries[..., :rope], index_keys[..., :rope]):
                part.copy_(self.rotate(layer, part))
        else:
            gates = (hidden @ indexer.index_kpool_compress_gate.float().T).view(-1, self.pool, 128)
            shares = (gates + indexer.index_kpool_compress_ape).softmax(1)
            index_keys = (shares * index_keys.view_as(shares)).sum(1, keepdim=True)
        products = (index_queries @ index_keys[:, 0].T).relu()
        self.merits = torch.einsum("th,thk->tk", project(indexer.weights_proj, hidden), products)
        self.scores = torch.einsum("thd,khd->thk", queries, keys) / queries.shape[2] ** 0.5
        self.o_proj = layer.o_proj.weight.float()

    @staticmethod
    def rotate(layer, x):
        cos, sin = layer.rotary_emb.cos_sin_cache[: len(x), None].float().chunk(2, 2)
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], 3).flatten(2)

    def check(self, position, listed, out, tolerance):
        listed, n_pools = listed[listed >= 0].long(), (position + 1) // self.pool
        pools = listed[: min(TOP_K, n_pools * self.pool) : self.pool] // self.pool
        expected = [pool * self.pool + i for pool in pools.unique().tolist() for i in range(self.pool)]
        assert listed.tolist() == expected + list(range(n_pools * self.pool, position + 1))
        assert len(pools) == min(n_pools, TOP_K // self.pool)
        if (
            len(pools) < n_pools
        ):  # FP8 queries and keys move each score by about 4% of the scores' standard deviation
            merits = self.merits[position, :n_pools]
            assert merits[pools].min() > merits.index_fill(0, pools, -torch.inf).max() - 0.4 * merits.std()
        heads = torch.einsum("hk,khd->hd", self.scores[position][:, listed].softmax(1), self.values[listed])
        assert relative_error(out, self.o_proj @ heads.flatten()) < tolerance


# A chunk is a request and its new positions. The last step runs as a graph would.
# Flash's pools of 4 keys fill up in both prefill and decode.
STEPS = {
    "tiny-dsa": [[(0, 0, 38), (1, 0, 3)], [(1, 3, 4), (0, 38, 67)], [(0, 67, 68), (1, 4, 5)]],
    "tiny-flash": [
        [(0, 0, 72), (1, 0, 6)],
        [(1, 6, 7), (0, 72, 150), (2, 0, 39)],
        [(0, 150, 151), (2, 39, 40), (1, 7, 8)],
        [(2, 40, 41), (0, 151, 152)],
    ],
}


@pytest.mark.parametrize(
    ("model", "block_size", "cache"),
    [
        ("tiny-dsa", 1, "fp8_ds_mla"),
        ("tiny-dsa", 16, "auto"),
        ("tiny-dsa", None, "fp8_ds_mla"),
        # vLLM's own indexer for Flash takes no smaller blocks, and splits larger ones.
        ("tiny-flash", 128, "auto"),
        ("tiny-flash", None, "fp8_ds_mla"),
    ],
)
def test_vllms_layers_select_and_attend_with_it(tmp_path, model, block_size, cache):
    torch.manual_seed(1)
    flags = {"attention_backend": "GLIM", "block_size": block_size, "kv_cache_dtype": cache}
    with configured(model, tmp_path, **flags) as config:
        host = HostedLayer(config, tmp_path)
        assert host.attention.get_attn_backend().get_name() == "GLIM"
        hidden = torch.randn(3, 152, 256)
        host.forward(None, {}, hidden[0, :4], torch.arange(4))  # as vLLM does to measure memory
        host.make_caches()
        assert host.attention.kv_cache.shape[1] == (block_size or 64) or model == "tiny-flash"
        assert host.attention.kv_cache.shape[2] == 656 or cache == "auto"
        plain = [PlainLayer(host.layer, x) for x in hidden]
        for chunks in STEPS[model]:
            run = host.replay if chunks is STEPS[model][-1] else host.step
            out = run([(request, first, hidden[request, first:end]) for request, first, end in chunks])
            tokens = [(request, position) for request, first, end in chunks for position in range(first, end)]
            for token, (request, position) in enumerate(tokens):
                listed = host.layer.indexer.topk_indices_buffer[token]
                plain[request].check(position, listed, out[token], 0.03 if cache == "auto" else 0.1)
