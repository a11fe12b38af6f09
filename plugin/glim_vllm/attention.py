"""The attention back end. vLLM writes the cache, and glim reads it."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, MLAAttentionImpl
from vllm.v1.kv_cache_interface import AttentionSpec

from glim_vllm import NAME, bridge, kernels
from glim_vllm.indexer import adopt_indexer
from glim_vllm.metadata import GlimMetadata, GlimMetadataBuilder

logger = init_logger("vllm.glim")


class GlimAttention(MLAAttentionImpl, SharedTopkIndicesBuffer):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        indexer: torch.nn.Module | None,
        topk_indices_buffer: Tensor | None,
        **unused: Any,
    ) -> None:
        logger.warning_once("The attention back end %s is experimental.", NAME)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)
        bridge.bridge_to(self.topk_indices_buffer.device)  # Opening allocates, so do it before graph capture.
        if indexer is not None:  # Layers without an indexer reuse an earlier layer's top-k.
            adopt_indexer(indexer)

    def record_logical_topk_ready(self) -> None:
        """Selection and attention share a stream, so there is nothing to wait for."""

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, metadata: GlimMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        rank = self.kv_lora_rank
        latent, rope = q if isinstance(q, tuple) else (q[..., :rank], q[..., rank:])
        return kernels.attend(metadata.batch, latent, rope, cache, self.topk_indices_buffer, self.scale), None


class GlimBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "fp8_ds_mla"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[GlimAttention]:
        return GlimAttention

    @staticmethod
    def get_builder_cls() -> type[GlimMetadataBuilder]:
        return GlimMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [512, 576]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return kernels.PAGE_TOKENS

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return replace(spec, block_stride_alignment=spec.state_content_size_bytes)

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: DeviceCapability,
    ) -> str | None:
        if device_capability.major != 9:
            return f"{NAME} needs a Hopper GPU"
        if not cls.supports_kv_cache_dtype(kv_cache_dtype):
            return f"{NAME}'s FP8 cache is --kv-cache-dtype fp8_ds_mla"
        return None
