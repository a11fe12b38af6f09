/* Configs of models and draft models with a few thousand weights, for tests that run thousands of steps. */
#pragma once

enum { VOCABULARY = 48 };

/* clang-format off */
#define SHARED_FIELDS \
    "\"vocab_size\": 48, \"hidden_size\": 16, \"intermediate_size\": 16, \"moe_intermediate_size\": 8," \
    "\"n_routed_experts\": 3, \"num_experts_per_tok\": 2, \"num_attention_heads\": 1, \"q_lora_rank\": 16," \
    "\"kv_lora_rank\": 16, \"qk_nope_head_dim\": 16, \"v_head_dim\": 16, \"index_n_heads\": 4," \
    "\"index_head_dim\": 16, \"index_topk\": 16, \"first_k_dense_replace\": 1," \
    "\"num_nextn_predict_layers\": 1, \"max_position_embeddings\": 1024"

#define FLASH_CONFIG(n_layers, types) \
    "{\"architectures\": [\"Glm5NextForConditionalGeneration\"], \"hc_mult\": 2, \"hc_sinkhorn_iters\": 2," \
    "\"index_kpool\": 4, \"linear_num_heads\": 1, \"linear_head_dim\": 16," \
    "\"num_hidden_layers\": " #n_layers ", \"layer_types\": [" types "]," SHARED_FIELDS "}"
#define DSA_CONFIG(n_layers, types) \
    "{\"architectures\": [\"GlmMoeDsaForCausalLM\"], \"qk_rope_head_dim\": 8," \
    "\"num_hidden_layers\": " #n_layers ", \"indexer_types\": [" types "]," SHARED_FIELDS "}"
#define FLASH_PAIR "\"linear_attention\", \"deepseek_sparse_attention\""

#define DRAFT_FIELDS \
    "\"vocab_size\": 48, \"hidden_size\": 16, \"intermediate_size\": 16, \"num_hidden_layers\": 1," \
    "\"num_attention_heads\": 2, \"num_key_value_heads\": 1, \"head_dim\": 4, \"mask_token_id\": 3," \
    "\"block_size\": 4"

static const char *const DRAFT_CONFIGS[] = {
    "{\"architectures\": [\"DFlashDraftModel\"], \"target_layer_ids\": [0, 1], \"draft_vocab_size\": 40,"
    DRAFT_FIELDS "}",
    "{\"architectures\": [\"DFlash2DraftModel\"], \"target_layer_ids\": [1], \"conv_kernel_size\": 2,"
    "\"conv_group_size\": 4, \"selector_rank\": 8, \"selector_top_k\": 20," DRAFT_FIELDS "}",
    "{\"architectures\": [\"Qwen3DSparkModel\"], \"target_layer_ids\": [0], \"markov_rank\": 8,"
    "\"layer_types\": [\"sliding_attention\"], \"sliding_window\": 70," DRAFT_FIELDS "}",
};
/* clang-format on */
