/* Glm5NextForCausalLM, the text-only variant of GLM-5.3-Flash. It has the same language model, but no vision
 * encoder, and its tensors' names lack the "language_model." level. */
#include "model/architectures/glm5_next.h"

static bool read_config(checkpoint_config *c, const json_object *root, const json_object *text, error *err)
{
    (void)root;
    return glm5_next_read_text(c, text, err);
}

const model_architecture ARCH_GLM5_NEXT_TEXT = {
    .name = "Glm5NextForCausalLM",
    .model_type = "glm5_next_text",
    .tensor_prefix = "model.",
    .has_mtp = true,
    .read_config = read_config,
};
