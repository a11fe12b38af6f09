/* Reads the arguments of a tool call in a conversation's history. They are not always a JSON object: the call
 * may have been cut off by max_tokens, or written by another model. */
#pragma once

#include "base/json.h"

/* Returns a new reference to an object, whatever `arguments` is. Truncated JSON is closed where it stops, and
 * anything else that is not an object becomes the value of the key "arguments". Either sets *is_repaired. */
json_object *arguments_as_object(json_object *arguments, bool *is_repaired);
