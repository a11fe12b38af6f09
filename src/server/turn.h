/* A request for the assistant's next turn, as every dialect of chat states it. */
#pragma once

#include "server/fields.h"
#include "server/pictures.h"

typedef enum { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED } tool_mode;

typedef struct {
    job *job;
    conversation conversation;
    picture_list pictures;
    tool_mode mode;
    span tool_name;   /* with TOOLS_REQUIRED, the one tool to call; or null data for any */
    bool is_parallel; /* there may be several calls; true at first */
} turn;

typedef bool turn_reader(turn *t, fields f);

/* Has `read` fill in a turn, and gives the job its prompt and all that it needs to parse the reply.
 * `key` is the field with the conversation. Read the job's other fields first. */
bool read_turn(job *j, fields f, const char *key, turn_reader *read);

/* ---- For readers. Errors gain the path to the fault, as in "messages[2]: content[0]: ...". ---- */

typedef bool item_reader(turn *t, const json_object *item, error *err);

/* Reads each object in the array in a field, if there is one. */
bool read_items(turn *t, const json_object *holder, const char *key, item_reader *read, error *err);
/* Reads the last message's content from a field: a string, or an array of parts. */
bool read_content(turn *t, const json_object *holder, const char *key, item_reader *read_part, error *err);
/* Reads a part that is text or an image, by any of OpenAI's and Anthropic's names, or a tool_reference. */
bool read_content_part(turn *t, const json_object *part, error *err);

/* Reads a tool from its `name`, `description`, `defer_loading` and the schema in `schema_key`.
 * The model sees `prefix` before the name. */
bool read_tool(turn *t, const json_object *tool, span prefix, const char *schema_key, error *err);
/* Reads OpenAI's `tool_choice` and `parallel_tool_calls`. */
bool read_openai_tool_choice(turn *t, fields f);
/* Reads the string in a field of `holder`, which is the body or an object in the field `key`. */
bool read_effort(turn *t, fields f, const char *key, const json_object *holder, const char *effort_key);
