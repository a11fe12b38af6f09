/* The one form of a conversation, which every API dialect builds and every chat template reads.
 * It is OpenAI's form, checked and normalised. Inputs are only read; parts of them may be shared. */
#pragma once

#include "base/json.h"

typedef struct {
    json_object *messages; /* array */
    json_object *tools;    /* array */
    json_object *options;  /* object: the template's variables that a request may set */
    bool add_generation_prompt;
} conversation;

/* Empty, and asking for the assistant's turn. */
conversation conversation_new(void);
void conversation_free(conversation *c);

void conversation_add_text(conversation *c, const char *role, span text);
/* Adds the assistant's turn. */
void conversation_add_reply(conversation *c, span reasoning, span content);
/* Forgets the last message. */
void conversation_retract(conversation *c);

/* These take arrays in OpenAI's form. Errors name the item, as in "messages[2]: ...". */
bool conversation_add_messages(conversation *c, const json_object *messages, error *err);
bool conversation_add_tools(conversation *c, const json_object *tools, error *err);

/* Takes the fields of an object. Only known options pass, so that a request can replace neither the
 * template nor its other variables. */
bool conversation_set_options(conversation *c, json_object *options, error *err);
/* Also turns thinking on, or off for "none", unless an option has already settled that. */
void conversation_set_effort(conversation *c, span effort);
