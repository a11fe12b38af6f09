#include "cli/model.h"

bool local_model_open(local_model *m, const glim_options *options, error *err)
{
    *m = (local_model){0};
    /* First, so that a fault in it does not wait for minutes of weights. */
    if (!options->skip_tokenizer) {
        m->template = chat_template_open(options->model, err);
        if (!m->template)
            return false;
    }
    glim_error cause;
    m->engine = glim_open(options, &cause);
    if (m->engine)
        return true;
    local_model_close(m);
    return fail(err, "%s", cause.message);
}

void local_model_close(local_model *m)
{
    glim_close(m->engine);
    chat_template_close(m->template);
}
