/* The table of supported architectures. */
#include "model/architectures/architecture.h"

#include "base/common.h"

#include <string.h>

extern const model_architecture ARCH_GLM5_NEXT, ARCH_GLM5_NEXT_TEXT, ARCH_GLM_MOE_DSA, ARCH_QWEN3, ARCH_LLAMA;

static const model_architecture *const architectures[] = {
    &ARCH_GLM5_NEXT, &ARCH_GLM5_NEXT_TEXT, &ARCH_GLM_MOE_DSA, &ARCH_QWEN3, &ARCH_LLAMA,
};

static void append_name(buffer *list, const char *name)
{
    buffer_printf(list, "%s%s", list->length > 0 ? ", " : "", name);
}

/* The name may be spelt as a class, a model_type or a GGUF architecture. */
static bool refuse_glm_loop(const json_object *name, error *err)
{
    static const char *const prefixes[] = {"GlmLoop", "glm_loop", "glm-loop"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncasecmp(json_span(name).data, prefixes[i], strlen(prefixes[i])) == 0)
            return fail(
                err,
                "GLM-5.4 (glm_loop) is not supported, since it has no published reference to test against");
    return true;
}

const model_architecture *architecture_of_config(const json_object *root, error *err)
{
    json_object *names = NULL;
    if (!json_get_array(root, "architectures", &names, err))
        return NULL;
    const json_object *name = names ? json_object_array_get_idx(names, 0) : json_field(root, "model_type");
    if (!refuse_glm_loop(name, err) || !refuse_glm_loop(json_field(root, "model_type"), err))
        return NULL;
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (json_is_text(name, names ? architectures[i]->name : architectures[i]->model_type))
            return architectures[i];

    buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        append_name(&known, architectures[i]->name);
    fail(err, "unknown architecture \"%.200s\"; glim runs %s", json_span(name).data, known.data);
    buffer_free(&known);
    return NULL;
}

const model_architecture *architecture_of_gguf(const json_object *name, error *err)
{
    if (!refuse_glm_loop(name, err))
        return NULL;
    const model_architecture *found = NULL;
    buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        const model_architecture *a = architectures[i];
        for (size_t j = 0; j < COUNT_OF(a->gguf_names) && a->gguf_names[j]; j++) {
            if (json_is_text(name, a->gguf_names[j]))
                found = a;
            append_name(&known, a->gguf_names[j]);
        }
    }
    if (!found)
        fail(err, "unknown architecture \"%.200s\"; in GGUF, glim runs %s", json_span(name).data, known.data);
    buffer_free(&known);
    return found;
}
