"""Converts vLLM's attention metadata into glim's description of a batch."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from glim_vllm.kernels import Batch, BatchWriter


@dataclass
class GlimMetadata(AttentionMetadata):
    batch: Batch
    # vLLM's layers read the fields below. They call forward_mqa() only for decodes, so prefills count as decodes.
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None


class GlimMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        max_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self.writer = BatchWriter(max_tokens, vllm_config.model_config.max_model_len, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> GlimMetadata:
        step = common_attn_metadata
        n_tokens, n_requests = step.num_actual_tokens, step.num_reqs
        batch = self.writer.write(
            n_tokens,
            step.query_start_loc[: n_requests + 1],
            step.query_start_loc_cpu[: n_requests + 1],
            step.seq_lens[:n_requests],
            step.max_seq_len,
            step.block_table_tensor,
        )
        return GlimMetadata(batch, n_tokens, n_tokens, n_requests)
