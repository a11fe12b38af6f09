/* Tools that the client runs, but that a request names only by a type, because the provider's own models were
 * trained on their schemas. GLM was not, so it is offered each as an ordinary function. */
#pragma once

typedef struct {
    const char *type; /* in a request; a trailing underscore stands for any version, as in bash_20250124 */
    const char *name; /* that the model sees, unless the request gives one */
    const char *description;
    const char *parameters; /* a JSON schema */

    /* For Responses, where a call is an item of its own type. Null for Anthropic's tools. */
    const char *item_type;
    const char *payload_key;      /* the item's field that holds the arguments */
    const char *payload_defaults; /* JSON: what that field must have besides the model's arguments */
    const char *item_fields;      /* JSON: the item's further fields, each after a comma */
} builtin_tool;

/* These return null if there is none. */
const builtin_tool *builtin_tool_of_type(const char *type);
const builtin_tool *builtin_tool_of_item(const char *item_type);
