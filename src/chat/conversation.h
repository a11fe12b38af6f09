/* The one form of a conversation, which every API dialect builds and every chat template reads.
 * It is OpenAI's form, normalised as vLLM does. Text is copied; JSON that is passed in may be shared. */
#pragma once

#include "base/json.h"

typedef enum {
    CONVERSATION_ASKS,      /* for the assistant's turn */
    CONVERSATION_ENDS,      /* with its last message */
    CONVERSATION_CONTINUES, /* its last message, which is left open */
} conversation_end;

typedef struct {
    json_object *messages; /* array */
    json_object *tools;    /* array */
    json_object *options;  /* object: the template's variables that a request may set */
    conversation_end end;
    size_t n_pictures;
    char picture_mark[40]; /* text that no client could guess; empty until there is a picture */
} conversation;

/* Empty, and asking for the assistant's turn. */
conversation conversation_new(void);
void conversation_free(conversation *c);

/* Whether it is system, developer, user or assistant. */
bool conversation_has_role(span role);
/* Begins a message in one of those roles, without content. */
void conversation_begin(conversation *c, const char *role);
/* Begins the message with a tool's result. An id with null data is left out, here and below. */
void conversation_begin_result(conversation *c, span call_id);
/* Whether there is a last message, and it has this role. */
bool conversation_ends_with(const conversation *c, const char *role);
/* Whether there is no last message, or its content is still empty. */
bool conversation_ends_blank(const conversation *c);
/* Forgets the last message. */
void conversation_retract(conversation *c);

/* These add to the last message. Its content is either set once, as a string, or added in parts. */
void conversation_set_name(conversation *c, span name);
void conversation_set_text(conversation *c, span text);
void conversation_add_text_part(conversation *c, span text);
/* Pictures are numbered as they are added. Since a template may reorder them, each follows a text part of
 * picture_mark, its number and a full stop. `secret` is at most 32 characters. */
void conversation_add_picture(conversation *c, const char *secret);
void conversation_add_tool_reference(conversation *c, span tool_name);
void conversation_add_reasoning(conversation *c, span text);
/* `arguments` is an object, a string of JSON for one, or null or empty for none. */
bool conversation_add_call(conversation *c, span id, span name, json_object *arguments, error *err);

/* `description` and `parameters` may be null. The template lists a deferred tool only where a result
 * refers to it. */
void conversation_add_tool(conversation *c, span name, span description, json_object *parameters,
                           bool is_deferred);

/* The name, description and parameters of one of a conversation's tools, or null. */
const json_object *conversation_find_tool(const json_object *tools, span name);

/* Takes the fields of an object. Only known options pass, so that a request can replace neither the
 * template nor its other variables. */
bool conversation_set_options(conversation *c, json_object *options, error *err);
/* Unless an option has already settled it. */
void conversation_set_thinking(conversation *c, bool is_enabled);
/* Also turns thinking on, or off for "none". */
void conversation_set_effort(conversation *c, span effort);

/* Puts the messages as a template needs them; it changes nothing a second time. `joins_parts` makes a string
 * of all content that is only text. */
void conversation_settle(conversation *c, bool joins_parts);

/* Appends to the last message's text, so that its end can be found in a prompt. False if it ends in no text.
 */
bool conversation_mark_end(conversation *c, const char *mark);
