/* Finds the part of a schema document that a `$ref` names. Nothing is ever fetched. */
#pragma once

#include "base/json.h"
#include "text/grammar/workspace.h"

/* Start it with the first three fields. The rest are filled by the first look-up. */
typedef struct {
    workspace *workspace;
    const json_object *document;
    const char *id_keyword; /* "$id", or "id" in draft 4 */
    bool is_indexed;
    memo named;     /* the parts that have an id or an anchor, by that */
    memo resources; /* for each object with a `$ref`, the nearest around it that has an id */
} reference_index;

/* `holder` is the object with the `$ref`. Returns null if the reference leads nowhere. */
const json_object *reference_resolve(reference_index *index, const json_object *holder);
