#include "text/jinja.h"

#include "base/common.h"
#include "text/jinja/syntax.h"

#include <stdlib.h>

struct jinja_template {
    run compilation; /* owns the tree */
    const statement *body;
};

typedef struct {
    span source;
    jinja_template *template;
} compile_job;

typedef struct {
    const jinja_template *template;
    const json_object *context;
    const jinja_classifier *classifier;
} render_job;

static void compile(run *r, void *data)
{
    const compile_job *job = data;
    job->template->body = jinja_parse(r, job->source);
}

jinja_template *jinja_compile(span source, error *err)
{
    jinja_template *template = xcalloc(1, sizeof *template);
    if (jinja_attempt(&template->compilation, compile, &(compile_job){source, template}, err))
        return template;
    jinja_free(template);
    return NULL;
}

void jinja_free(jinja_template *template)
{
    if (template)
        jinja_run_free(&template->compilation);
    free(template);
}

static void render(run *r, void *data)
{
    const render_job *job = data;
    value variables = jinja_from_json(r, job->context, ORIGIN_TEMPLATE, job->classifier);
    jinja_execute(r, job->template->body, jinja_as_dict(r, variables));
}

bool jinja_render(const jinja_template *template, const json_object *context,
                  const jinja_classifier *classifier, buffer *out, buffer *origins, error *err)
{
    run r = {0};
    bool ok = jinja_attempt(&r, render, &(render_job){template, context, classifier}, err);
    if (ok)
        buffer_append(out, r.text.data, r.text.length);
    if (ok && origins)
        buffer_append(origins, r.origins.data, r.origins.length);
    jinja_run_free(&r);
    return ok;
}
