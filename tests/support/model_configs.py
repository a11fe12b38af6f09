"""Configs of every architecture. GLM's have the released widths unless a test changes them."""

from typing import Any

Config = dict[str, Any]

BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}

# The released widths, with a small vocabulary and 16 experts.
COMMON = {
    "vocab_size": 4096, "pad_token_id": None, "eos_token_id": [1], "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5, "num_attention_heads": 64, "kv_lora_rank": 512, "v_head_dim": 256,
    "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
    "intermediate_size": 12288, "moe_intermediate_size": 2048, "n_routed_experts": 16, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "norm_topk_prob": True, "routed_scaling_factor": 2.5,
}  # fmt: skip

# Like the tiny models, these keep the widths that GPU kernels specialise on. All the others differ.
RESIZED = {
    "vocab_size": 1000, "hidden_size": 640, "num_attention_heads": 6, "q_lora_rank": 384, "v_head_dim": 128,
    "index_topk": 192, "intermediate_size": 896, "moe_intermediate_size": 384, "n_routed_experts": 12,
    "num_experts_per_tok": 3,
}  # fmt: skip

# Nothing here is a multiple of a block of scales. Fewer index heads would make scores tie at zero.
AWKWARD = {
    "vocab_size": 333, "hidden_size": 200, "num_attention_heads": 3, "q_lora_rank": 72, "kv_lora_rank": 136,
    "qk_nope_head_dim": 40, "v_head_dim": 56, "index_n_heads": 21, "index_head_dim": 40, "index_topk": 48,
    "intermediate_size": 264, "moe_intermediate_size": 136, "n_routed_experts": 7, "n_shared_experts": 2,
    "num_experts_per_tok": 3, "routed_scaling_factor": 1.7,
}  # fmt: skip


def _text_config(layers: str, fields: Config) -> Config:
    return fields | {
        "num_key_value_heads": fields["num_attention_heads"],
        "num_hidden_layers": len(layers),
        "layer_types": ["linear_attention" if x == "K" else "deepseek_sparse_attention" for x in layers],
        "indexer_types": ["shared" if x == "S" else "full" for x in layers],
        "mlp_layer_types": ["dense"] + ["sparse"] * (len(layers) - 1),
    }


def kda(n_heads: int, head_dim: int = 128, n_taps: int = 4, bound: float = -5.0) -> Config:
    settings = {"num_heads": n_heads, "head_dim": head_dim, "short_conv_kernel_size": n_taps}
    return {"linear_attn_config": settings | {"gate_lower_bound": bound}}


def flash(layers: str, changes: Config | None = None) -> Config:
    """A letter for each layer: K is KDA, F has a full indexer and S shares one. Only the first is dense."""
    fields = {
        "hidden_size": 4096, "q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0,
        "index_kpool": 4, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
        "swiglu_limit": 2.0,  # random weights would never reach the released 10
    }  # fmt: skip
    return {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "text_config": _text_config(layers, COMMON | fields | kda(64) | (changes or {})),
        "quantization_config": BLOCK_FP8,
    }


def dsa(layers: str, changes: Config | None = None) -> Config:
    fields = {
        "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa",
        "hidden_size": 6144, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
        "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
        "rope_interleave": True, "indexer_rope_interleave": True, "quantization_config": BLOCK_FP8,
    }  # fmt: skip
    return _text_config(layers, COMMON | fields | (changes or {}))


def dense(family: str, fields: Config) -> Config:
    """A small model of the family "Qwen3" or "Llama"."""
    return {
        "architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), "vocab_size": 1000,
        "num_hidden_layers": 3, "intermediate_size": 272, "max_position_embeddings": 4096, "eos_token_id": 1,
    } | fields  # fmt: skip


def text_config(config: Config) -> Config:
    text: Config = config.get("text_config", config)
    return text


AWKWARD_FLASH = AWKWARD | kda(5, 24, 3, -4.0) | {"index_kpool": 8, "hc_mult": 3, "hc_sinkhorn_iters": 7}
AWKWARD_DSA = AWKWARD | {
    "qk_rope_head_dim": 24,
    "rope_parameters": {"rope_theta": 5000, "rope_type": "default"},
}
