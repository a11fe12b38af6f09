#include "text/grammar/schema/references.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_REFERENCE_BYTES = 4096 };

static void add_name(reference_index *index, const char *prefix, span name, const json_object *part)
{
    buffer key = {0};
    buffer_append_text(&key, prefix);
    buffer_append(&key, name.data, name.length - (name.length > 0 && name.data[name.length - 1] == '#'));
    memo_value *slot = memo_slot(index->workspace, &index->named, key.data, key.length);
    slot->constant = slot->constant ? slot->constant : part;
    buffer_free(&key);
}

static void index_part(reference_index *index, const json_object *part, const json_object *resource)
{
    for (size_t i = 0; i < json_count(part); i++)
        index_part(index, json_object_array_get_idx(part, i), resource);
    if (!json_object_is_type(part, json_type_object) || !workspace_spend(index->workspace, 4))
        return;
    span id = json_span(json_field(part, index->id_keyword)), anchor = json_span(json_field(part, "$anchor"));
    if (id.length > 0)
        add_name(index, "", id, part);
    if (anchor.length > 0)
        add_name(index, "#", anchor, part);
    if (id.length > 0 && id.data[0] != '#')
        resource = part;
    if (json_field(part, "$ref"))
        memo_slot(index->workspace, &index->resources, &part, sizeof part)->constant = resource;
    json_object_object_foreach((json_object *)part, key, value)
    {
        (void)key;
        index_part(index, value, resource);
    }
}

/* The fragment is a JSON pointer, percent-encoded. */
static const json_object *follow_pointer(const json_object *root, const char *fragment)
{
    buffer pointer = {0};
    for (const char *at = fragment; *at; at++) {
        bool is_encoded = *at == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2]);
        buffer_append_byte(&pointer, is_encoded ? (char)strtol((char[]){at[1], at[2], 0}, NULL, 16) : *at);
        at += is_encoded ? 2 : 0;
    }
    json_object *target = NULL;
    bool is_found = root && json_pointer_get((json_object *)root, buffer_span(&pointer).data, &target) == 0;
    buffer_free(&pointer);
    return is_found ? target : NULL;
}

const json_object *reference_resolve(reference_index *index, const json_object *holder)
{
    workspace *w = index->workspace;
    if (!index->is_indexed)
        index_part(index, index->document, index->document);
    index->is_indexed = true;

    span reference = json_span(json_field(holder, "$ref"));
    if (reference.length == 0 || reference.length > MAX_REFERENCE_BYTES)
        return NULL;
    size_t uri_length = strcspn(reference.data, "#");
    const char *fragment = reference.data + uri_length + (reference.data[uri_length] == '#');
    if (*fragment != '\0' && *fragment != '/')
        return memo_find(w, &index->named, fragment - 1, strlen(fragment) + 1).constant;
    if (uri_length > 0)
        return follow_pointer(memo_find(w, &index->named, reference.data, uri_length).constant, fragment);
    /* Many authors give parts an id without meaning to change where their references start. */
    const json_object *target =
        follow_pointer(memo_find(w, &index->resources, &holder, sizeof holder).constant, fragment);
    return target ? target : follow_pointer(index->document, fragment);
}
