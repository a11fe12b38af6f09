/* Reads the top-level fields of a request's body, so that an error names the field at fault.
 * As in base/json.h, a field that is absent or null leaves *out alone. Keys must be constants. */
#pragma once

#include "server/request/generation_request.h"

typedef struct {
    json_object *body;
    api_error *why;
} fields;

/* Names the field at fault, and returns where to describe the fault: `fail(set_error_param(f, "n"), ...)`. */
error *set_error_param(fields f, const char *key);

bool field_read_bool(fields f, const char *key, bool *out);
bool field_read_int(fields f, const char *key, int32_t min, int32_t max, int32_t *out);
bool field_read_float(fields f, const char *key, float *out);
bool field_read_string(fields f, const char *key, span *out);
bool field_read_array(fields f, const char *key, json_object **out);
bool field_read_object(fields f, const char *key, json_object **out);

/* Fails if the server has no tokenizer, which the field `key` needs. */
bool field_require_tokenizer(const generation_request *gen, fields f, const char *key);

/* Appends the tokens of a plain `prompt`, following `add_special_tokens`. *n_added is the number that the
 * tokenizer put before the text. The server must have a tokenizer. */
bool field_encode_prompt(const generation_request *gen, fields f, span text, token_list *out,
                         size_t *n_added);

/* For objects inside a field. */
bool field_require_string(const json_object *object, const char *key, span *out, error *err);
bool field_has_type(const json_object *object, const char *type);
bool text_ends_with(const char *text, const char *suffix);

/* Appends the items of `array`, which is in the field `key`, if they are all in the model's vocabulary. */
bool field_read_token_ids(fields f, const char *key, const json_object *array, const generation_request *gen,
                          token_list *out);

/* A field that would change the answer, but that glim does not follow. Ignoring it would mislead. */
typedef struct {
    const char *key;
    const char *neutral; /* compact JSON for the value that changes nothing, or null if all do */
} unsupported_field;

bool fields_reject_unsupported(fields f, const unsupported_field *table, size_t count);
