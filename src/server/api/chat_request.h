/* A request for the assistant's next turn, in the form that the three chat dialects share. */
#pragma once

#include "server/api/fields.h"
#include "server/request/images.h"

typedef enum { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED } tool_mode;

typedef struct {
    generation_request *generation;
    const api_error *why;
    conversation conversation;
    image_list images;

    tool_mode mode;
    span tool_name;   /* with TOOLS_REQUIRED, the one tool to call; or null data for any */
    bool is_parallel; /* the reply may have several calls; true at first */
    bool has_skipped_tools;
    bool lists_deferred_tools;  /* because the tool that would search them was skipped */
    json_object *allowed_tools; /* OpenAI's subset of the tools that may be called, or null */

    bool disables_thinking;
    const json_object *updated_format; /* in Responses, an output format that an item of the input has set */

    /* While messages are read. */
    const char *role;   /* of the message, which a tool's result may interrupt */
    bool is_in_history; /* the assistant has answered since this message */
    size_t n_later_user_messages;
} chat_request;

typedef bool chat_request_reader(chat_request *chat, fields f);

/* Has `read` fill in a chat request, and then gives `gen` its prompt and all that it needs to parse the
 * reply. `key` is the field that holds the conversation. Read the request's other fields first. */
bool chat_request_read(generation_request *gen, fields f, const char *key, chat_request_reader *read);

/* ---- For the dialects. Errors gain the path to the fault, as in "messages[2]: content[0]: ...". ---- */

typedef bool item_reader(chat_request *chat, const json_object *item, error *err);

/* Reads each object of the array in a field, if there is one. */
bool chat_read_items(chat_request *chat, const json_object *holder, const char *key, item_reader *read,
                     error *err);
/* The same for the body's list of messages. It keeps is_in_history and n_later_user_messages up to date. */
bool chat_read_messages(chat_request *chat, fields f, const char *key, item_reader *read);
/* Reads the object in a field of the body, if there is one. */
bool chat_read_setting(chat_request *chat, fields f, const char *key, item_reader *read);

/* Reads the effort level in a field of `holder`, if there is one. */
bool chat_read_effort(chat_request *chat, const json_object *holder, const char *key, error *err);
/* Reads the object that Anthropic and Z.ai call `thinking`, and the one that OpenAI calls `reasoning`. */
item_reader chat_read_thinking, chat_read_reasoning;

void chat_count_substitution(const chat_request *chat, substitution_kind kind, const char *detail);
