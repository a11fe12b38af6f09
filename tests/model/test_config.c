/* Configs: the defaults and schedules of transformers, and an error for each setting that glim does not
 * implement. */
#include "model/config/config.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

/* JSON below is written with single quotes. */
#define DSA(fields) "{'architectures':['GlmMoeDsaForCausalLM']," fields "}"
#define FLASH(fields) "{'architectures':['Glm5NextForConditionalGeneration'],'text_config':{" fields "}}"
#define QWEN3(fields) "{'architectures':['Qwen3ForCausalLM']," fields "}"
#define LLAMA(fields) "{'architectures':['LlamaForCausalLM']," fields "}"

static bool parse(model_config *config, const char *json, error *err)
{
    buffer text = {0};
    for (; *json; json++)
        buffer_append_byte(&text, *json == '\'' ? '"' : *json);
    bool ok = config_parse(config, buffer_span(&text), err);
    buffer_free(&text);
    return ok;
}

static checkpoint_config parsed(const char *json)
{
    model_config config;
    error err;
    if (!parse(&config, json, &err))
        fail_msg("%s: %s", json, err.message);
    return config.checkpoint;
}

/* K is KDA, F has a full indexer and S shares one; in lower case when the feed-forward block is dense. */
static void assert_layers(checkpoint_config config, const char *expected)
{
    char letters[MAX_LAYERS + 1] = "";
    for (int32_t i = 0; i < config.n_layers; i++) {
        layer_config layer = config.layers[i];
        const char *cases = layer.has_indexer ? "Ff" : layer.mixer == MIXER_KDA ? "Kk" : "Ss";
        letters[i] = cases[layer.feed_forward == FEED_FORWARD_DENSE];
    }
    assert_string_equal(letters, expected);
}

static void reads_the_tiny_models(void **state)
{
    (void)state;
    model_config config;
    error err;
    assert_true(config_read(&config, "tiny/tiny-flash", &err));
    checkpoint_config c = config.checkpoint;
    assert_layers(c, "kFKF");
    assert_true(c.formats.experts == FORMAT_FP8_BLOCK && c.swiglu_limit == 2 && c.indexer.pool == 4 &&
                c.kda.n_heads == 4);
    assert_true(c.generation.top_p == 0.95F && c.generation.n_eos_ids == 3 && c.generation.eos_ids[2] == 909);

    assert_true(config_read(&config, "tiny/tiny-dsa", &err));
    c = config.checkpoint;
    assert_layers(c, "fFS");
    assert_true(isinf(c.swiglu_limit) && c.rope.theta == 8e6F && c.residual.n_streams == 1);

    assert_false(config_read(&config, "tiny/sums", &err));
    assert_non_null(strstr(err.message, "tiny/sums/config.json"));
}

static void absent_fields_take_the_defaults_of_transformers(void **state)
{
    (void)state;
    checkpoint_config c = parsed("{'model_type':'glm5_next'}");
    assert_layers(c, "kkkFKKKFKKKFKKKFKKKFKKKFKKKFKKKFKKKFKKKFKKKFK");
    assert_true(c.indexer.pool == 16 && c.moe.n_experts == 288 && c.mla.rope_dim == 0 &&
                c.formats.experts == FORMAT_BF16);

    c = parsed(DSA("'head_dim':192,'n_shared_experts':2"));
    assert_true(c.n_layers == 78 && c.mla.rope_dim == 64 && c.moe.shared_width == 4096);
    assert_true(c.mla.rope_interleaved && c.indexer.rope_interleaved && c.rope.theta == 10000);
    assert_true(c.generation.temperature == 1 && c.generation.top_p == 1 && c.generation.n_eos_ids == 0);
}

static void indexers_follow_a_list_then_a_pattern_then_a_frequency(void **state)
{
    (void)state;
    assert_layers(parsed(DSA("'num_hidden_layers':4")), "fffF");
    assert_layers(parsed(DSA("'num_hidden_layers':8,'index_topk_freq':3")), "ffsSFSSF");
    assert_layers(parsed(DSA("'num_hidden_layers':11,'index_topk_freq':4,'index_skip_topk_offset':3")),
                  "fffSSSFSSSF");
    assert_layers(parsed(DSA("'num_hidden_layers':4,'index_topk_freq':4,'index_topk_pattern':'FSFS'")),
                  "fsfS");
    assert_layers(parsed(DSA("'num_hidden_layers':2,'index_topk_pattern':['full','shared']")), "fs");
    assert_layers(parsed(DSA("'num_hidden_layers':2,'index_topk_pattern':'FS','first_k_dense_replace':0,"
                             "'indexer_types':['full','full','shared']")),
                  "FF");
}

static void reads_each_alternative_name_of_a_setting(void **state)
{
    (void)state;
    checkpoint_config c = parsed(FLASH("'linear_num_heads':3,'linear_head_dim':32,'linear_lower_bound':null,"
                                       "'linear_attn_config':{'num_heads':5}"));
    assert_true(c.kda.n_heads == 5 && c.kda.head_dim == 32 && c.kda.gate_bound == -5);
    assert_layers(parsed(FLASH("'num_hidden_layers':2,'layer_types':['full_attention','linear_attention']")),
                  "fk");

    c = parsed(DSA("'rope_theta':500,'rope_scaling':null,'indexer_rope_interleave':false,'num_experts':9,"
                   "'vocab_size':10,'eos_token_id':[154820,7]"));
    assert_true(c.rope.theta == 500 && c.mla.rope_interleaved && !c.indexer.rope_interleaved);
    assert_true(c.moe.n_experts == 9 && c.generation.n_eos_ids == 1 && c.generation.eos_ids[0] == 7);
}

static void dense_heads_follow_the_defaults_of_transformers(void **state)
{
    (void)state;
    checkpoint_config c =
        parsed(LLAMA("'hidden_size':576,'num_attention_heads':9,'head_dim':null,'rope_scaling':null"));
    assert_true(c.gqa.n_kv_heads == 9 && c.gqa.head_dim == 64 && c.rope.width == 64 && !c.gqa.has_norms);
    assert_true(c.norm_eps == 1e-6F && c.rope.theta == 10000 && c.rope.factor == 0);

    c = parsed(QWEN3("'hidden_size':1024,'num_attention_heads':16,'num_key_value_heads':null,"
                     "'sliding_window':4096,'use_sliding_window':false,'rope_theta':1000000"));
    assert_true(c.gqa.n_kv_heads == 16 && c.gqa.head_dim == 128 && c.gqa.has_norms && c.rope.theta == 1e6F);
    assert_true(c.layers[31].mixer == MIXER_GQA && c.layers[31].feed_forward == FEED_FORWARD_DENSE);
}

static void sparse_attention_has_one_name_in_each_version_of_transformers(void **state)
{
    (void)state;
    assert_layers(parsed(FLASH("'num_hidden_layers':4,'layer_types':['indexed_attention','linear_attention',"
                               "'deepseek_sparse_attention','full_attention']")),
                  "fkfF");
    assert_layers(parsed(DSA("'num_hidden_layers':1,'layer_types':['indexed_attention']")), "f");
}

static bool same_fingerprint(const model_config *a, const model_config *b)
{
    block_hash first = config_fingerprint(a);
    block_hash second = config_fingerprint(b);
    return memcmp(&first, &second, sizeof first) == 0;
}

static void the_fingerprint_covers_the_arithmetic_and_nothing_else(void **state)
{
    (void)state;
    static const struct {
        const char *a, *b;
        bool is_same;
    } cases[] = {
        {FLASH("'hc_mult':4"), "{'model_type':'glm5_next_text'}", true},
        {FLASH("'hc_mult':4"), FLASH("'quantization_config':{'quant_method':'fp8'},'eos_token_id':3"), true},
        {DSA("'max_position_embeddings':4096"), DSA("'max_position_embeddings':8192"), true},
        {FLASH("'hc_mult':4"), FLASH("'vocab_size':154881"), false},
        {FLASH("'hc_mult':4"), FLASH("'hc_eps':1e-5"), false},
        {FLASH("'hc_mult':4"), FLASH("'norm_topk_prob':false"), false},
        {FLASH("'hc_mult':4"), FLASH("'linear_lower_bound':-4"), false},
        {DSA("'rope_theta':10000"), DSA("'rope_theta':10001"), false},
        {DSA("'num_hidden_layers':2,'index_topk_pattern':'FF'"),
         DSA("'num_hidden_layers':2,'index_topk_pattern':'FS'"), false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        model_config a;
        model_config b;
        error err;
        memset(&a, 0x00, sizeof a);
        memset(&b, 0xFF, sizeof b);
        assert_true(parse(&a, cases[i].a, &err) && parse(&b, cases[i].b, &err));
        b.parallel = (parallel_config){.tp_size = 2, .tp_rank = 1, .is_split[SPLIT_MLA] = true};
        b.options.cache = CACHE_FP8;
        if (same_fingerprint(&a, &b) != cases[i].is_same)
            fail_msg("%s and %s", cases[i].a, cases[i].b);
    }
}

static void every_expert_belongs_to_exactly_one_rank(void **state)
{
    (void)state;
    model_config config;
    error err;
    assert_true(parse(&config, DSA("'n_routed_experts':13"), &err));
    for (int32_t tp_size = 1; tp_size <= 4; tp_size++)
        for (int32_t dp_size = 1; dp_size <= 5; dp_size++) {
            int32_t end = 0;
            for (int32_t rank = 0; rank < tp_size * dp_size; rank++) {
                config.parallel = (parallel_config){.tp_size = tp_size,
                                                    .dp_size = dp_size,
                                                    .tp_rank = rank % tp_size,
                                                    .dp_rank = rank / tp_size,
                                                    .expert_parallel = true};
                assert_int_equal(config_local_experts(&config).first, end);
                end = config_local_experts(&config).end;
            }
            assert_int_equal(end, 13);
        }
}

static void refuses_by_name(void **state)
{
    (void)state;
    static const struct {
        const char *json, *cause;
    } cases[] = {
        {"{'architectures':['MistralForCausalLM'],'model_type':'glm5_next'}",
         "architecture \"MistralForCausalLM\""},
        {"{'architectures':[]}", "unknown architecture"},
        {"{}", "unknown architecture"},
        {DSA("'n_group':8"), "n_group is 8"},
        {DSA("'attention_bias':true"), "attention_bias is true"},
        {DSA("'hidden_act':'gelu'"), "hidden_act is \"gelu\""},
        {DSA("'scoring_func':'softmax'"), "scoring_func"},
        {DSA("'rope_parameters':{'rope_type':'yarn'}"), "rope_parameters: rope_type is \"yarn\""},
        {DSA("'rope_scaling':{'type':'linear'}"), "rope_scaling: type is \"linear\""},
        {DSA("'quantization_config':{'quant_method':'bitsandbytes'}"), "quant_method is \"bitsandbytes\""},
        {DSA("'quantization_config':{}"), "quant_method"},
        {DSA("'quantization_config':{'quant_method':'fp8','weight_block_size':[64,64]}"),
         "weight_block_size"},
        {DSA("'q_lora_rank':null"), "q_lora_rank"},
        {DSA("'qk_rope_head_dim':63"), "qk_rope_head_dim"},
        {DSA("'index_head_dim':32"), "index_head_dim"},
        {DSA("'hidden_size':0"), "hidden_size"},
        {DSA("'hidden_size':'6144'"), "hidden_size"},
        {DSA("'num_hidden_layers':257"), "num_hidden_layers"},
        {DSA("'num_attention_heads':4294967297"), "num_attention_heads"},
        {DSA("'n_routed_experts':4"), "num_experts_per_tok"},
        {DSA("'eos_token_id':[-1]"), "eos_token_id"},
        {DSA("'indexer_types':['full']"), "indexer_types has 1 entries for 78 layers"},
        {DSA("'index_topk_pattern':'FS'"), "index_topk_pattern"},
        {DSA("'num_hidden_layers':1,'indexer_types':['shared']"), "indexer_types[0]"},
        {DSA("'num_hidden_layers':1,'mlp_layer_types':['moe']"), "mlp_layer_types[0] is \"moe\""},
        {DSA("'num_hidden_layers':1,'layer_types':['linear_attention']"), "layer_types[0]"},
        {FLASH("'num_hidden_layers':4,'index_topk_pattern':'FFFS'"), "indexer_types[3]"},
        {FLASH("'qk_rope_head_dim':64"), "qk_rope_head_dim"},
        {FLASH("'index_kpool':3,'index_topk':12"), "index_kpool"},
        {FLASH("'index_kpool':4,'index_topk':6"), "index_kpool"},
        {FLASH("'index_kpool_always_select_tail':false"), "index_kpool_always_select_tail"},
        {DSA("'rope_scaling':{'rope_type':'llama3'}"), "rope_type is \"llama3\""},
        {LLAMA("'attention_bias':true"), "attention_bias"},
        {LLAMA("'mlp_bias':true"), "mlp_bias"},
        {LLAMA("'num_key_value_heads':5"), "num_key_value_heads is 5"},
        {LLAMA("'head_dim':63"), "head_dim is 63"},
        {LLAMA("'hidden_size':8"), "head_dim is 0"},
        {LLAMA("'partial_rotary_factor':0.5"), "partial_rotary_factor"},
        {LLAMA("'rope_interleaved':true"), "rope_interleaved"},
        {LLAMA("'rope_scaling':{'rope_type':'llama3','factor':8}"), "low_freq_factor"},
        {LLAMA("'rope_scaling':{'type':'llama3','factor':8,'low_freq_factor':4,'high_freq_factor':4}"),
         "high_freq_factor must be above"},
        {QWEN3("'rope_scaling':{'rope_type':'yarn','factor':4}"), "rope_scaling: rope_type is \"yarn\""},
        {QWEN3("'use_sliding_window':true"), "use_sliding_window"},
        {QWEN3("'layer_types':['full_attention','sliding_attention']"), "layer_types[1]"},
        {FLASH("'hc_mult':1"), "hc_mult"},
        {DSA("'per_layer_config':{'3':{'intermediate_size':64}}"), "per_layer_config"},
        {FLASH("'linear_lower_bound':null"), "linear_lower_bound"},
        {FLASH("'linear_attn_config':{'gate_lower_bound':null,'safe_gate':false}"), "gate_lower_bound"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        model_config config;
        error err = {"it was accepted"};
        if (parse(&config, cases[i].json, &err) || !strstr(err.message, cases[i].cause))
            fail_msg("%s: \"%s\" does not mention \"%s\"", cases[i].json, err.message, cases[i].cause);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_the_tiny_models),
        cmocka_unit_test(absent_fields_take_the_defaults_of_transformers),
        cmocka_unit_test(indexers_follow_a_list_then_a_pattern_then_a_frequency),
        cmocka_unit_test(reads_each_alternative_name_of_a_setting),
        cmocka_unit_test(dense_heads_follow_the_defaults_of_transformers),
        cmocka_unit_test(sparse_attention_has_one_name_in_each_version_of_transformers),
        cmocka_unit_test(the_fingerprint_covers_the_arithmetic_and_nothing_else),
        cmocka_unit_test(every_expert_belongs_to_exactly_one_rank),
        cmocka_unit_test(refuses_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
