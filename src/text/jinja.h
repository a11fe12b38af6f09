/* Jinja, as transformers sets it up for chat templates: an immutable sandbox with trim_blocks,
 * lstrip_blocks, break and continue, raise_exception(), strftime_now(), and Python's json.dumps as tojson.
 * A compiled template never changes, so many threads may render it at once. */
#pragma once

#include "base/json.h"

typedef struct jinja_template jinja_template;

/* Copies what it needs of the source. Errors begin with the line number. */
jinja_template *jinja_compile(span source, error *err);
void jinja_free(jinja_template *template);

/* Appends the output. The fields of `context`, an object that is only read, are the variables.
 * Recursion, work and memory are bounded. A failure, raise_exception() included, gives the line number
 * and leaves `out` as it was. */
bool jinja_render(const jinja_template *template, const json_object *context, buffer *out, error *err);
