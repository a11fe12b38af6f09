#include "cli/bench/workloads.h"

#include <stdlib.h>
#include <string.h>

/* The models have a few more positions than the real ones, so that decoding can follow the longest prompt. */
/* clang-format off */
#define IN_FP8 "\"quantization_config\": {\"quant_method\": \"fp8\"},"

#define COMMON_FIELDS \
    "\"num_nextn_predict_layers\": 1, \"index_share_for_mtp_iteration\": true," \
    "\"max_position_embeddings\": 1049600, \"rms_norm_eps\": 1e-5, \"routed_scaling_factor\": 2.5," \
    "\"kv_lora_rank\": 512, \"index_n_heads\": 32, \"index_head_dim\": 128,"

#define REAL_FIELDS \
    "\"vocab_size\": 154880, \"intermediate_size\": 12288, \"moe_intermediate_size\": 2048," \
    "\"num_experts_per_tok\": 8, \"num_attention_heads\": 64, \"v_head_dim\": 256, \"index_topk\": 2048,"

/* Every fourth layer is MLA, and the others KDA. */
#define FLASH_FIELDS \
    "\"architectures\": [\"Glm5NextForConditionalGeneration\"], \"hc_mult\": 4, \"index_kpool\": 4," \
    "\"swiglu_limit\": 10, \"linear_head_dim\": 128, \"linear_conv_kernel_dim\": 4,"

#define REAL_FLASH_FIELDS \
    COMMON_FIELDS REAL_FIELDS FLASH_FIELDS \
    "\"hidden_size\": 4096, \"q_lora_rank\": 1536, \"qk_nope_head_dim\": 256, \"linear_num_heads\": 64,"

#define DEEP_CONFIG \
    "{" IN_FP8 REAL_FLASH_FIELDS "\"num_hidden_layers\": 45, \"first_k_dense_replace\": 3, \"n_routed_experts\": 32}"

static const bench_model flash_deep = {"flash-deep", DEEP_CONFIG, .step_tokens = 8192};

#define DFLASH2_CONFIG(sizes, target_layers) \
    "{\"architectures\": [\"DFlash2DraftModel\"]," sizes "\"dflash_config\": {\"block_size\": 8," \
    "\"mask_token_id\": 1, \"conv_kernel_size\": 2, \"conv_group_size\": 16, \"selector_rank\": 256," \
    "\"selector_top_k\": 16, \"target_layer_ids\": " target_layers "}}"

/* The draft model has the shape of canada-quant/GLM-5.3-Flash-DFlash2-G. */
static const bench_model flash_deep_dflash = {
    .name = "flash-deep",
    .config_json = DEEP_CONFIG,
    .step_tokens = 8192,
    .draft_config_json = DFLASH2_CONFIG(
        "\"vocab_size\": 154880, \"hidden_size\": 4096, \"intermediate_size\": 12288, \"num_hidden_layers\": 8,"
        "\"num_attention_heads\": 32, \"num_key_value_heads\": 8,", "[5, 9, 14, 19, 24, 28, 33, 38, 42]"),
};

#define DUMMY_FORMATS(experts, down, matrices) \
    "\"quantization_config\": {\"quant_method\": \"dummy\", \"experts\": \"" experts "\"," \
    "\"experts_down\": \"" down "\", \"matrices\": \"" matrices "\"},"
#define QUANTISED_CONFIG(layers, experts, down, matrices) \
    "{" REAL_FLASH_FIELDS DUMMY_FORMATS(experts, down, matrices) \
    "\"num_hidden_layers\": " #layers ", \"first_k_dense_replace\": 3, \"n_routed_experts\": 288}"
#define Q3_CONFIG QUANTISED_CONFIG(45, "iq2_xs", "iq3_xxs", "q8_0")

static const bench_model flash_q3 = {"flash-q3", Q3_CONFIG, .step_tokens = 8192};
static const bench_model flash_q3_skewed = {"flash-q3", Q3_CONFIG, .step_tokens = 8192, .is_skewed = true};
static const bench_model flash_nvfp4 = {"flash-nvfp4", QUANTISED_CONFIG(45, "nvfp4", "nvfp4", "bf16"), .step_tokens = 8192};

/* These have as many of Flash's layers as their names say, so that they fit 80 GB. */
static const bench_model flash_q3_24 = {"flash-q3-24", QUANTISED_CONFIG(24, "iq2_xs", "iq3_xxs", "q8_0"), .step_tokens = 8192};
static const bench_model flash_nvfp4_16 = {"flash-nvfp4-16", QUANTISED_CONFIG(16, "nvfp4", "nvfp4", "bf16"), .step_tokens = 8192};
static const bench_model flash_q4_k_16 = {"flash-q4_k-16", QUANTISED_CONFIG(16, "q4_k", "q4_k", "q8_0"), .step_tokens = 8192};
static const bench_model flash_int4_16 = {"flash-int4-16", QUANTISED_CONFIG(16, "int4_g128", "int4_g128", "bf16"), .step_tokens = 8192};

/* These fit 16 GB. */
#define SMALL_FIELDS REAL_FLASH_FIELDS "\"num_hidden_layers\": 8, \"first_k_dense_replace\": 1, \"n_routed_experts\": 32"
static const bench_model flash_small = {"flash-small", "{" IN_FP8 SMALL_FIELDS "}", .step_tokens = 4096};
static const bench_model flash_small_q4 = {
    "flash-small-q4", "{" DUMMY_FORMATS("q4_k", "q4_k", "q8_0") SMALL_FIELDS "}", .step_tokens = 4096};

static const bench_model flash_wide = {
    .name = "flash-wide",
    .config_json = "{" IN_FP8 REAL_FLASH_FIELDS
        "\"num_hidden_layers\": 8, \"first_k_dense_replace\": 1, \"n_routed_experts\": 288}",
    .step_tokens = 8192,
};

#define DSA_FIELDS \
    IN_FP8 COMMON_FIELDS REAL_FIELDS \
    "\"architectures\": [\"GlmMoeDsaForCausalLM\"], \"hidden_size\": 6144, \"q_lora_rank\": 2048," \
    "\"qk_nope_head_dim\": 192, \"qk_rope_head_dim\": 64, \"rope_theta\": 8000000,"

static const bench_model dsa_wide = {
    .name = "dsa-wide",
    .config_json = "{" DSA_FIELDS
        "\"indexer_types\": [\"full\", \"full\", \"full\", \"shared\", \"shared\", \"shared\"],"
        "\"num_hidden_layers\": 6, \"first_k_dense_replace\": 1, \"n_routed_experts\": 256}",
    .step_tokens = 8192,
};

#define WHOLE_FLASH_CONFIG(layers, experts) \
    "{" IN_FP8 REAL_FLASH_FIELDS \
    "\"num_hidden_layers\": " #layers ", \"first_k_dense_replace\": 3, \"n_routed_experts\": " #experts "}"

#define ONE_INDEXER_IN_FOUR ", \"full\", \"shared\", \"shared\", \"shared\""
#define THREE_TIMES(text) text text text
#define INDEXERS_OF_36_LAYERS THREE_TIMES(THREE_TIMES(ONE_INDEXER_IN_FOUR))
#define INDEXERS_OF_76_LAYERS ONE_INDEXER_IN_FOUR INDEXERS_OF_36_LAYERS INDEXERS_OF_36_LAYERS
#define WHOLE_DSA_CONFIG(layers, later_indexers, experts) \
    "{" DSA_FIELDS "\"num_hidden_layers\": " #layers ", \"first_k_dense_replace\": 3," \
    "\"n_routed_experts\": " #experts ", \"indexer_types\": [\"full\", \"full\"" later_indexers "]}"

/* One tensor-parallel rank's share of a model. The whole shares need an H200. To fit 80 GB, those for decode
 * have fewer experts, since a few tokens read only a few, and those for prefill have fewer layers. */
#define ONE_RANK_OF(n_ranks) .step_tokens = 8192, .tp_size = n_ranks
static const bench_model flash_tp4 = {"flash-tp4", WHOLE_FLASH_CONFIG(45, 288), ONE_RANK_OF(4)};
static const bench_model flash_tp4_192e = {"flash-tp4-192e", WHOLE_FLASH_CONFIG(45, 192), ONE_RANK_OF(4)};
static const bench_model flash_tp4_24 = {"flash-tp4-24", WHOLE_FLASH_CONFIG(24, 288), ONE_RANK_OF(4)};
static const bench_model dsa_tp8 = {"dsa-tp8", WHOLE_DSA_CONFIG(78, INDEXERS_OF_76_LAYERS, 256), ONE_RANK_OF(8)};
static const bench_model dsa_tp8_160e = {"dsa-tp8-160e", WHOLE_DSA_CONFIG(78, INDEXERS_OF_76_LAYERS, 160), ONE_RANK_OF(8)};
static const bench_model dsa_tp8_38 = {"dsa-tp8-38", WHOLE_DSA_CONFIG(38, INDEXERS_OF_36_LAYERS, 256), ONE_RANK_OF(8)};

/* For trying the benchmark itself. */
#define TOY_CONFIG \
    "{" IN_FP8 COMMON_FIELDS FLASH_FIELDS \
    "\"vocab_size\": 1024, \"intermediate_size\": 512, \"moe_intermediate_size\": 256," \
    "\"num_experts_per_tok\": 2, \"num_attention_heads\": 4, \"v_head_dim\": 128, \"index_topk\": 64," \
    "\"hidden_size\": 256, \"q_lora_rank\": 128, \"qk_nope_head_dim\": 128, \"linear_num_heads\": 2," \
    "\"num_hidden_layers\": 4, \"first_k_dense_replace\": 1, \"n_routed_experts\": 8}"

static const bench_model toy = {"toy", TOY_CONFIG, .step_tokens = 64, .runs_on_cpu = true};
static const bench_model toy_tp2 = {"toy-tp2", TOY_CONFIG, .step_tokens = 64, .tp_size = 2, .runs_on_cpu = true};

static const bench_model toy_dflash = {
    .name = "toy",
    .config_json = TOY_CONFIG,
    .step_tokens = 64,
    .runs_on_cpu = true,
    .draft_config_json = DFLASH2_CONFIG(
        "\"vocab_size\": 1024, \"hidden_size\": 256, \"intermediate_size\": 256, \"num_hidden_layers\": 2,"
        "\"num_attention_heads\": 4, \"num_key_value_heads\": 2,", "[0, 2]"),
};

static const bench_model *const models[] = {
    &flash_deep, &flash_wide, &dsa_wide, &flash_q3, &flash_nvfp4,
    &flash_q3_24, &flash_nvfp4_16, &flash_q4_k_16, &flash_int4_16, &flash_small, &flash_small_q4,
    &flash_tp4, &flash_tp4_192e, &flash_tp4_24, &dsa_tp8, &dsa_tp8_160e, &dsa_tp8_38, &toy, &toy_tp2,
};

const workload workloads[] = {
    {"deep",              &flash_deep, WORKLOAD_DECODE,    1,   4096, 32, .is_default = true},
    {"deep-128k",         &flash_deep, WORKLOAD_DECODE,    1, 131072, 32, .is_default = false},
    {"deep-mtp",          &flash_deep, WORKLOAD_DECODE,    1,   4096, 16, false, .n_drafts = 3},
    {"deep-dflash", &flash_deep_dflash, WORKLOAD_DECODE,   1,   4096, 16, false, .n_drafts = 7},
    {"q3-decode",         &flash_q3,   WORKLOAD_DECODE,    1,   4096, 32, .is_default = false},
    {"q3-prefill",        &flash_q3,   WORKLOAD_PREFILL,   1,   8192,  0, .is_default = false},
    {"q3-skewed",  &flash_q3_skewed,   WORKLOAD_DECODE,    1,   4096, 32, .is_default = false},
    {"nvfp4-decode",     &flash_nvfp4, WORKLOAD_DECODE,    1,   4096, 32, .is_default = false},
    {"nvfp4-prefill",    &flash_nvfp4, WORKLOAD_PREFILL,   1,   8192,  0, .is_default = false},
    {"wide-decode",       &flash_wide, WORKLOAD_DECODE,  128,   1536, 12, .is_default = true},
    {"wide-decode-8k",    &flash_wide, WORKLOAD_DECODE,  128,   8192, 12, .is_default = false},
    {"wide-decode-1m",    &flash_wide, WORKLOAD_DECODE,    1, 1048704, 32, .is_default = false},
    {"wide-prefill",      &flash_wide, WORKLOAD_PREFILL,   1,   8192,  0, .is_default = true},
    {"wide-prefill-128k", &flash_wide, WORKLOAD_PREFILL,   1, 131072,  0, .is_default = false},
    {"wide-http",         &flash_wide, WORKLOAD_HTTP,    128,   1536, 12, .is_default = false},
    {"dsa-decode",        &dsa_wide,   WORKLOAD_DECODE,  128,   8192, 12, .is_default = true},
    {"dsa-prefill",       &dsa_wide,   WORKLOAD_PREFILL,   1,   8192,  0, .is_default = true},
    {"dsa-http",          &dsa_wide,   WORKLOAD_HTTP,    128,   1536, 12, .is_default = false},
    {"flash-tp4",        &flash_tp4,   WORKLOAD_DECODE,    1,   4096, 32, .is_default = false},
    {"dsa-tp8",           &dsa_tp8,    WORKLOAD_DECODE,    1,   4096, 32, .is_default = false},
    {"toy-decode",        &toy,        WORKLOAD_DECODE,    3,     96,  4, .is_default = false},
    {"toy-mtp",           &toy,        WORKLOAD_DECODE,    1,     96,  4, false, .n_drafts = 3},
    {"toy-dflash",        &toy_dflash, WORKLOAD_DECODE,    1,     96,  4, false, .n_drafts = 7},
    {"toy-prefill",       &toy,        WORKLOAD_PREFILL,   1,     96,  0, .is_default = false},
    {"toy-http",          &toy,        WORKLOAD_HTTP,      3,     48,  4, .is_default = false},
};
/* clang-format on */

const size_t n_workloads = COUNT_OF(workloads);

const workload *workload_find(const char *name, error *err)
{
    for (size_t i = 0; i < n_workloads; i++)
        if (strcmp(name, workloads[i].name) == 0)
            return &workloads[i];
    buffer names = {0};
    for (size_t i = 0; i < n_workloads; i++)
        buffer_printf(&names, "%s%s", i > 0 ? ", " : "", workloads[i].name);
    fail(err, "unknown workload '%.200s'; there are %s, sweep:MODEL and agents:MODEL", name, names.data);
    buffer_free(&names);
    return NULL;
}

const bench_model *bench_model_find(const char *name, error *err)
{
    for (size_t i = 0; i < COUNT_OF(models); i++)
        if (strcmp(name, models[i]->name) == 0)
            return models[i];
    buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(models); i++)
        buffer_printf(&names, "%s%s", i > 0 ? ", " : "", models[i]->name);
    fail(err, "unknown benchmark model '%.200s'; there are %s", name, names.data);
    buffer_free(&names);
    return NULL;
}
