/* Reads the top-level fields of a request's body, so that a refusal names the field at fault.
 * As in base/json.h, a field that is absent or null leaves *out alone. Keys must be constants. */
#pragma once

#include "server/job.h"

typedef struct {
    json_object *body;
    refusal *why;
} fields;

/* Where to describe a fault in this field: `return fail(blame(f, "n"), ...)`. */
error *blame(fields f, const char *key);

bool read_bool(fields f, const char *key, bool *out);
bool read_int(fields f, const char *key, int32_t min, int32_t max, int32_t *out);
bool read_float(fields f, const char *key, double min, double max, float *out);
bool read_string(fields f, const char *key, span *out);
bool read_array(fields f, const char *key, json_object **out);
bool read_object(fields f, const char *key, json_object **out);

/* Fails if the server has no tokenizer, which the field `key` needs. */
bool need_tokenizer(const job *j, fields f, const char *key);

/* Appends the tokens of a plain `prompt`, following `add_special_tokens`. The server has a tokenizer. */
bool encode_prompt(const job *j, fields f, span text, token_list *out);

/* For objects inside a field. */
bool require_string(const json_object *object, const char *key, span *out, error *err);
bool has_type(const json_object *object, const char *type);

/* Appends the items of `array`, which is in the field `key`, if they are all in the model's vocabulary. */
bool read_token_ids(fields f, const char *key, const json_object *array, const job *j, token_list *out);

/* A field that would change the answer, but that glim does not follow. Ignoring it would mislead. */
typedef struct {
    const char *key;
    const char *neutral; /* compact JSON for the value that changes nothing, or null if all do */
} unsupported_field;

bool refuse_unsupported(fields f, const unsupported_field *table, size_t count);
