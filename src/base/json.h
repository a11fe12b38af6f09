/* JSON in json-c's trees: a strict reader, typed access to fields, and a writer that matches Python's.
 *
 * As in json-c, the value null is a null pointer, and json_object_put() releases a tree. Many threads may
 * read one tree, provided that none calls json_object_get() or json-c's own serialiser on it. */
#pragma once

#include "base/buffer.h"

#include <json-c/json.h>
#include <stdint.h>

enum { JSON_MAX_DEPTH = 128 }; /* of arrays and objects inside one another */

/* Accepts RFC 8259 in valid UTF-8 and nothing else. An escaped lone surrogate becomes U+FFFD. It refuses
 * U+0000 in a key, numbers beyond a double's range, nesting beyond JSON_MAX_DEPTH, and trees above about 512
 * MiB. Of two equal keys the last wins. An integer beyond 64 signed bits becomes a double that is written as
 * it was spelled. The caller owns *value, which is null after a failure. */
bool json_parse(span text, json_object **value, error *err);

/* These need an object at the top, and return null on failure. A file may open with a byte-order mark, and
 * its errors name the path. */
json_object *json_parse_object(span text, error *err);
json_object *json_read_file(const char *path, error *err);
/* As json_parse_object(). On success it also says how many lone surrogates it replaced. */
json_object *json_parse_object_counting(span text, size_t *n_lone_surrogates, error *err);

/* A field of an object, borrowed. Null if it is absent or null, or if `object` is not an object. */
json_object *json_field(const json_object *object, const char *key);
/* An array's length. 0 for any other value. */
size_t json_count(const json_object *value);
/* An estimate of the memory that a value takes, with all that it holds. */
size_t json_tree_bytes(const json_object *value);
/* A string's bytes, which may hold NULs and are followed by one. Empty for any other value. */
span json_span(const json_object *value);
/* Whether the value is this string. */
bool json_is_text(const json_object *value, const char *text);
/* "null", "a boolean", "an integer", "a number", "a string", "an array" or "an object". */
const char *json_describe(const json_object *value);

/* Optional fields. One that is absent or null leaves *out, the default, alone. One of the wrong type or
 * outside [min, max] fails, naming the key. An integer may be spelled 3.0. Results borrow from the tree. */
bool json_get_bool(const json_object *object, const char *key, bool *out, error *err);
bool json_get_int(const json_object *object, const char *key, int64_t min, int64_t max, int64_t *out,
                  error *err);
bool json_get_int32(const json_object *object, const char *key, int32_t min, int32_t max, int32_t *out,
                    error *err);
bool json_get_number(const json_object *object, const char *key, double min, double max, double *out,
                     error *err);
bool json_get_string(const json_object *object, const char *key, span *out, error *err);
bool json_get_array(const json_object *object, const char *key, json_object **out, error *err);
bool json_get_object(const json_object *object, const char *key, json_object **out, error *err);

/* Fails if the field is absent or null. Call it before a getter to make the field mandatory. */
bool json_require(const json_object *object, const char *key, error *err);

/* As json_get_int(), for a value that is not a field, such as an array's item. Errors call it `name`. */
bool json_to_int(const json_object *value, const char *name, int64_t min, int64_t max, int64_t *out,
                 error *err);

/* The options of Python's json.dumps. Zeroed, they give one line without spaces, in UTF-8. */
typedef struct {
    const char *item_separator; /* "," if null */
    const char *key_separator;  /* ":" if null */
    const char *indent;         /* null for one line */
    bool ensure_ascii;
    bool sort_keys;
} json_style;

/* Appends a value. A null style is a zeroed one. */
void json_write(buffer *out, const json_object *value, const json_style *style);
/* Appends a quoted string, with U+FFFD for bytes that are not UTF-8. */
void json_write_string(buffer *out, span text);
/* Appends the shortest digits that read back exactly, laid out like Python's repr(): 1000.0, 1e-05.
 * JSON has no infinity or NaN, so those become null. */
void json_write_double(buffer *out, double value);
