"""Makes a layer's indexer select with glim. vLLM still computes the queries, and stores the keys."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v32 import attention as glm5_attention
from vllm.utils.math_utils import round_up
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.mla.indexer import (
    DeepseekV32IndexerMetadata,
    DeepseekV32IndexerMetadataBuilder,
    Glm5NextIndexerBackend,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from glim_vllm import NAME, kernels
from glim_vllm.metadata import GlimMetadataBuilder

SELECTION_SCRATCH_BYTES = 256 << 20  # the most that Hopper's kernel takes


@eager_break_during_capture
def select(name: str, queries: Tensor, weights: Tensor, pool: int, top_k: int, out: Tensor) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:
        # vLLM is measuring its peak memory, to size the cache.
        out.new_empty(SELECTION_SCRATCH_BYTES + 2 * queries.numel(), dtype=torch.uint8)
        return
    cache = context.no_compile_layers[name].kv_cache
    kernels.select(context.attn_metadata[name].batch, queries, weights, cache, pool, top_k, out)


# ---- GLM-5.x ----


class KeysBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return f"{NAME}_KEYS"

    @staticmethod
    def get_builder_cls() -> type[GlimMetadataBuilder]:
        return GlimMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: AttentionSpec | None = None) -> list[int]:
        return [1, 16, 32, 64]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return kernels.PAGE_TOKENS

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        aligned = round_up(spec.page_size_bytes, 16)
        return spec if aligned == spec.page_size_bytes else replace(spec, page_size_padded=aligned)


built_in_selection = glm5_attention.sparse_attn_indexer


def route_selection(*args: Any, **options: Any) -> None:
    """Stands in for the function that GLM-5.x's layers call once their keys are stored."""
    _, name, _, queries, _, _, weights, _, _, top_k, _, _, _, out = args
    if get_forward_context().no_compile_layers[name].get_attn_backend() is KeysBackend:
        select(name, queries, weights, 1, top_k, out)
    else:  # a draft model may have another back end
        built_in_selection(*args, **options)


# ---- Flash ----


@dataclass(kw_only=True)
class PoolsMetadata(DeepseekV32IndexerMetadata):
    batch: kernels.Batch


class PoolsMetadataBuilder(DeepseekV32IndexerMetadataBuilder):
    """One vLLM function both stores pooled keys and scores them, but skips the scoring if every sequence is
    shorter than top-k. glim does the scoring, so this metadata says that they all are."""

    def __init__(self, *args: Any, block_table_width: int, **options: Any) -> None:
        super().__init__(*args, block_table_width=block_table_width, **options)
        self.supports_draft_decode_metadata_update = False
        self.glim = GlimMetadataBuilder(*args, **options)

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec
    ) -> AttentionCGSupport:
        return GlimMetadataBuilder.get_cudagraph_support(vllm_config, kv_cache_spec)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PoolsMetadata:
        built_in = super().build(common_prefix_len, common_attn_metadata, fast_build)
        built_in.max_seq_len = 0
        if built_in.prefill is not None:
            built_in.prefill.max_prefill_seq_len = 0
        batch = self.glim.build(common_prefix_len, common_attn_metadata).batch
        return PoolsMetadata(batch=batch, **{f.name: getattr(built_in, f.name) for f in fields(built_in)})


class PoolsBackend(Glm5NextIndexerBackend):
    @staticmethod
    def get_name() -> str:
        return f"{NAME}_POOLS"

    @staticmethod
    def get_builder_cls() -> type[PoolsMetadataBuilder]:
        return PoolsMetadataBuilder


def select_among_pools(stored: torch.nn.Module, args: tuple[Tensor, ...], options: Any, out: Tensor) -> None:
    """A forward hook of the module that stores pools."""
    _, queries, _, weights = args
    pool, out = options["index_kpool"], stored.topk_indices_buffer
    select(stored.k_cache.prefix, queries, weights, pool, stored.topk_tokens, out)


def adopt_indexer(indexer: torch.nn.Module) -> None:
    if hasattr(indexer, "index_kpool"):
        indexer.k_cache.get_attn_backend = lambda: PoolsBackend
        indexer.indexer_op.register_forward_hook(select_among_pools, with_kwargs=True)
    elif isinstance(indexer, glm5_attention.DeepseekV32Indexer):
        indexer.k_cache.get_attn_backend = lambda: KeysBackend
        # The layers call it by this name, and not through a custom op that a plugin could replace.
        glm5_attention.sparse_attn_indexer = route_selection
    else:
        raise ValueError(f"{NAME} serves GLM-5.x and GLM-5.3-Flash, and cannot drive {type(indexer)}")
