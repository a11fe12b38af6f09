/* What template.c, which opens a chat template, shares with prompt.c, which renders it. */
#pragma once

#include "chat/effort.h"
#include "chat/template.h"
#include "text/jinja.h"

typedef enum { PARSER_DEFAULT, PARSER_OFF, PARSER_ON } parser_choice;

struct chat_template {
    buffer source;
    jinja_template *jinja;       /* null if the checkpoint has no template */
    json_object *config;         /* tokenizer_config.json, or null */
    json_object *default_kwargs; /* from --default-chat-template-kwargs, or null */
    parser_choice reasoning_parser, tool_call_parser;

    /* Found at start-up, by rendering small conversations. */
    bool joins_parts, explains_images;
    effort_support efforts;
};

/* Appends the prompt's text and, unless `origins` is null, the origin of each of its bytes. */
bool chat_template_render(const chat_template *t, const conversation *c, buffer *text, buffer *origins,
                          error *err);
/* Adds bos_token and the like to an object, as strings. */
void chat_template_add_special_tokens(const chat_template *t, json_object *object);
