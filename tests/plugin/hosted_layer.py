"""One of vLLM's own attention layers, with random weights, on caches and metadata that vLLM's own code makes."""

import json
from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn.functional import pad
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.models.glm5next.common.attention import Glm5NextMLAAttention
from vllm.models.glm5next.common.model import get_sparse_topk_buffer_width
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.workspace import init_workspace_manager

from glim_vllm import bridge
from plugin import reference
from support import TINY

TOP_K, MAX_TOKENS, MAX_REQUESTS, CONTEXT = 32, 128, 4, 384
CPU, NAME = torch.device("cpu"), "model.layers.0.self_attn"


@torch.library.impl("_C_cache_ops::concat_and_cache_mla", "CPU")
def store_latents(latents, rope, cache, slots, kv_cache_dtype, *unused):
    """Flash's one writer that is CUDA, and not Triton. Its FP8 rows are padded with zeros."""
    rows = latents[: len(slots)][slots >= 0]
    if kv_cache_dtype == "fp8_ds_mla":
        rows = torch.cat([*reference.quantise(rows), torch.zeros(len(rows), 128, dtype=torch.uint8)], 1)
    slots = slots[slots >= 0]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


@torch.library.impl("deep_gemm::get_paged_mqa_logits_metadata", "CPU")
def schedule_scoring(lengths, block_size, n_multiprocessors, *unused):
    """Stands in for the schedule of vLLM's own scoring, which glim replaces, so nothing reads it."""
    return torch.zeros(n_multiprocessors + 1, 2, dtype=torch.int32)


indexer.get_num_sms = lambda: 132  # for that schedule; DeepGEMM would ask the GPU


@contextmanager
def configured(model, folder, **flags):
    config = json.loads((TINY / model / "config.json").read_text())
    del config["quantization_config"]
    config.get("text_config", config)["index_topk"] = TOP_K
    (folder / "config.json").write_text(json.dumps(config))
    vllm_config = EngineArgs(
        model=str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=CONTEXT,
        max_num_batched_tokens=MAX_TOKENS, max_num_seqs=MAX_REQUESTS, language_model_only=True,
        kernel_config={"enable_jit_warmup": False}, compilation_config={"custom_ops": ["none"]}, **flags,
    ).create_engine_config()  # fmt: skip
    with set_current_vllm_config(vllm_config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        yield vllm_config


def make_layer(config):
    text = config.model_config.hf_text_config
    if text.model_type == "glm_moe_dsa":
        return DeepseekV32Attention(config, text, NAME, torch.zeros(MAX_TOKENS, TOP_K, dtype=torch.int32))
    widths = [
        text.qk_nope_head_dim,
        text.qk_rope_head_dim,
        text.v_head_dim,
        text.q_lora_rank,
        text.kv_lora_rank,
    ]
    return Glm5NextMLAAttention(
        config, text, text.hidden_size, text.num_attention_heads, *widths, CONTEXT, config.cache_config,
        prefix=NAME, skip_rope=True,
        topk_indices_buffer=torch.zeros(MAX_TOKENS, get_sparse_topk_buffer_width(text), dtype=torch.int32),
    )  # fmt: skip


class HostedLayer:
    def __init__(self, config, folder):
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        init_workspace_manager(CPU)
        self.config, self.layer, self.inputs = config, make_layer(config), {}
        for name, values in self.layer.named_parameters():
            if "_scale" not in name:
                values.copy_(
                    torch.randn(values.shape) / values.shape[1] ** 0.5
                    if values.ndim == 2
                    else 1 + torch.randn(values.shape) / 4
                )
        self.layer.indexer.process_weights_after_loading()
        self.attention = config.compilation_config.static_forward_context[f"{NAME}.attn"]
        self.attention.process_weights_after_loading()

    def make_caches(self):
        config, layers = self.config, self.config.compilation_config.static_forward_context
        current_platform.update_block_size_for_backend(config)
        needs = attn_utils.get_kv_cache_layer_configs(config)
        layouts = get_supported_kv_cache_layouts([layer.get_attn_backend() for layer in layers.values()])
        resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], needs.values())
        groups = get_global_kv_cache_groups(config, [needs])
        _, (self.caches,) = plan_kv_cache(config, [needs], [16 << 20], groups)
        self.groups, _, self.block_sizes = attn_utils.init_attn_backend(self.caches, config, CPU)
        every_group = [group for groups in self.groups for group in groups]
        attn_utils.init_kv_cache(layers, self.caches, CPU, self.block_sizes, config, attn_groups=every_group)

        # Groups overlay one another, so no two get the same block.
        free, self.tables = torch.randperm(self.caches.num_blocks - 1, dtype=torch.int32) + 1, []
        for group, kernel_size in zip(self.caches.kv_cache_groups, self.block_sizes, strict=True):
            count, parts = (
                MAX_REQUESTS * group.max_num_blocks_per_req(config),
                group.block_size // kernel_size,
            )
            table, free = free[:count, None] * parts + torch.arange(parts, dtype=torch.int32), free[count:]
            self.tables.append(table.view(MAX_REQUESTS, -1))

    def describe(self, chunks, n_padding=0, is_capture=False):
        """A chunk is a request's number, its first new position, and its new hidden states. As in vLLM's
        runner, each step's inputs are written to the same memory, and a padding request has no tokens."""
        requests, hidden = [request for request, _, _ in chunks], torch.cat([x for _, _, x in chunks])
        counts = torch.tensor([len(x) for _, _, x in chunks] + [0] * n_padding)
        positions = torch.cat([torch.arange(first, first + len(x)) for _, first, x in chunks])
        starts = pad(counts.cumsum(0), (1, 0)).int()
        lengths = pad(positions[starts[1 : len(chunks) + 1] - 1].int() + 1, (0, n_padding))
        owners = torch.tensor(requests).repeat_interleave(counts[: len(chunks)])
        slots = torch.stack([
            table[owners, positions // size % table.shape[1]] * size + positions % size
            for table, size in zip(self.tables, self.block_sizes, strict=True)
        ])  # fmt: skip
        inputs = [starts, lengths, pad(slots, (0, n_padding), value=-1), pad(positions, (0, n_padding))]
        inputs += [pad(table[requests], (0, 0, 0, n_padding)) for table in self.tables]
        memory = self.inputs.setdefault(tuple(x.shape for x in inputs), inputs)
        starts, lengths, slots, positions, *tables = (x.copy_(y) for x, y in zip(memory, inputs, strict=True))
        metadata = attn_utils.build_attn_metadata(
            self.groups, len(counts), len(positions), starts, starts.clone(), int(counts.max()), lengths,
            int(lengths.max()), tables, slots, self.caches, seq_lens_cpu_upper_bound=lengths.clone(),
            positions=positions, is_prefilling=counts > 1, for_cudagraph_capture=is_capture,
        )  # fmt: skip
        slots = attn_utils.build_slot_mappings_by_layer(slots, self.caches)
        return metadata, slots, pad(hidden, (0, 0, 0, n_padding)), positions

    def step(self, chunks):
        return self.forward(*self.describe(chunks))

    def replay(self, chunks):
        """Decodes as a full CUDA graph does: with the metadata objects of its capture, whose tensors each
        later step must have refreshed in place."""
        dummies = [(request, 0, chunks[0][2]) for request in range(MAX_REQUESTS)]
        captured, slots, _, positions = self.describe(dummies, is_capture=True)
        _, _, hidden, _ = self.describe(chunks, n_padding=MAX_REQUESTS - len(chunks))
        with mock.patch.object(bridge, "is_capturing", return_value=True):
            return self.forward(captured, slots, hidden, positions)

    def forward(self, metadata, slots, hidden, positions):
        with set_forward_context(metadata, self.config, slot_mapping=slots):
            return self.layer(hidden_states=hidden, positions=positions)
