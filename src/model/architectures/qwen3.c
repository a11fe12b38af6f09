/* Qwen3ForCausalLM: a Llama-style decoder that also normalises each query head and key head. */
#include "model/architectures/dense_common.h"

static bool read_config(checkpoint_config *c, const json_object *root, const json_object *text, error *err)
{
    (void)root;
    c->vocab_size = 151936;
    c->hidden_size = 4096;
    c->dense_width = 22016;
    c->max_positions = 32768;
    c->n_layers = 32;
    c->gqa = (gqa_config){.n_heads = 32, .n_kv_heads = 32, .head_dim = 128, .has_norms = true};
    return dense_decoder_read(c, text, err);
}

const model_architecture ARCH_QWEN3 = {
    .name = "Qwen3ForCausalLM",
    .model_type = "qwen3",
    .tensor_prefix = "model.",
    .read_config = read_config,
};
