#include "server/service.h"

#include "base/common.h"
#include "commit.h"

#include <stdio.h>
#include <time.h>

bool service_open(service *s, glim_engine *engine, const chat_template *template,
                  const server_options *options, error *err)
{
    *s = (service){.engine = engine, .options = *options, .started = time(NULL), .template = template};
    const glim_model *model = glim_describe(engine);
    snprintf(s->fingerprint, sizeof s->fingerprint, "glim-" GLIM_VERSION "-" GLIM_COMMIT "-tp%d-pp%d-dp%d%s",
             model->tensor_parallel_size, model->pipeline_parallel_size, model->data_parallel_size,
             model->has_expert_parallelism ? "-ep" : "");
    if (options->names.count == 0)
        s->options.names = (word_list){&s->options.model_id, 1};
    s->endpoint.n_replicas = model->data_parallel_size;
    s->metrics = metrics_open(service_name(s), 0);
    const tokenizer *vocabulary = model->tokenizer;
    if (!vocabulary)
        return true;
    s->grammars = grammar_compiler_create(vocabulary);
    return chat_template_reply_format(template, vocabulary, &s->format, err);
}

void service_close(service *s)
{
    grammar_compiler_free(s->grammars);
    metrics_close(s->metrics);
}

span service_name(const service *s)
{
    return span_of(s->options.names.words[0]);
}

bool service_check_name(const service *s, span name, error *err)
{
    bool is_served = span_equal(name, span_of(s->options.model_id));
    for (size_t i = 0; i < s->options.names.count; i++)
        is_served |= span_equal(name, span_of(s->options.names.words[i]));
    return is_served || fail(err, "The model `%.*s` does not exist. This server has `%s`.",
                             (int)MIN(name.length, 256), name.data, service_name(s).data);
}
