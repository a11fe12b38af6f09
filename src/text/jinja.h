/* Jinja, as transformers sets it up for chat templates: an immutable sandbox with trim_blocks,
 * lstrip_blocks, break and continue, raise_exception(), strftime_now(), and Python's json.dumps as tojson.
 * A compiled template never changes, so many threads may render it at once. */
#pragma once

#include "base/json.h"
#include "text/origin.h"

typedef struct jinja_template jinja_template;

/* Copies what it needs of the source. Errors begin with the line number. */
jinja_template *jinja_compile(span source, error *err);
void jinja_free(jinja_template *template);

/* Says where the context's strings come from. `classify` is asked about each field of each object, given the
 * origin of the object itself, and its answer covers everything in that field's value. The context's own
 * origin is ORIGIN_TEMPLATE. */
typedef struct {
    text_origin (*classify)(const void *user, const json_object *object, const char *key,
                            text_origin inherited);
    const void *user;
} jinja_classifier;

/* Appends the output. The fields of `context`, an object that is only read, are the variables. `origins` gets
 * one text_origin for each byte of the output. It and `classifier` may be null.
 *
 * Recursion, work and memory are bounded. A failure, raise_exception() included, gives the line number and
 * leaves `out` as it was. */
bool jinja_render(const jinja_template *template, const json_object *context,
                  const jinja_classifier *classifier, buffer *out, buffer *origins, error *err);
