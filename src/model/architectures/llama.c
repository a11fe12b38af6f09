/* LlamaForCausalLM: GQA and a dense MLP in every layer. */
#include "model/architectures/dense_common.h"

static bool read_config(checkpoint_config *c, const json_object *root, const json_object *text, error *err)
{
    (void)root;
    c->vocab_size = 32000;
    c->hidden_size = 4096;
    c->dense_width = 11008;
    c->max_positions = 2048;
    c->n_layers = 32;
    c->gqa = (gqa_config){.n_heads = 32};
    return dense_decoder_read(c, text, err);
}

const model_architecture ARCH_LLAMA = {
    .name = "LlamaForCausalLM",
    .model_type = "llama",
    .tensor_prefix = "model.",
    .read_config = read_config,
};
