/* A request for generation and its results, in terms that belong to no API dialect. */
#pragma once

#include "cluster/kv_transfer/handover.h"
#include "server/service.h"

/* These limit the memory of one request's results, and its share of the queue. */
enum { REQUEST_MAX_CHOICES = 4096, REQUEST_MAX_PROMPT_TOKENS = 1 << 23 };
enum { REQUEST_MAX_BIAS = 100 };

/* The statuses that evhttp has no names for. */
enum { STATUS_UNAUTHORIZED = 401, STATUS_FORBIDDEN = 403, STATUS_TOO_MANY = 429 };

/* The error with which a request is refused, or with which its stream ends. */
typedef struct {
    int status;        /* HTTP */
    const char *param; /* the field at fault, a constant; or null */
    error cause;
} api_error;

typedef struct {
    glim_token *items;
    size_t count, capacity;
} scored_tokens;

/* The output of any number of the engine's events, joined together. It starts zeroed. */
typedef struct {
    scored_tokens prompt_scores, tokens;
    buffer text, stop_string;
    glim_finish finish;
    size_t n_cached;         /* prompt tokens that came from the prefix cache */
    handover_ticket *ticket; /* owned; lets a decode server fetch the prompt's KV cache; may be null */
} choice_output;

/* `prompt_scores` is null, or the event's scores in memory that the output takes over. */
void choice_output_append(choice_output *o, const glim_event *event, glim_token *prompt_scores);
bool choice_output_is_empty(const choice_output *o);
void choice_output_free(choice_output *o);

/* One sequence of the reply. */
typedef struct {
    size_t index;
    const token_list *prompt;
    choice_output unsent; /* for a reply that is not streamed, everything */
    size_t n_generated;   /* tokens, sent or not */
    size_t n_cached;
    bool has_begun;      /* a part of it has been sent */
    size_t text_offset;  /* characters in the tokens whose log-probabilities have been sent */
    reply_parser parser; /* in a chat; otherwise zeroed */
    reply_cursor sent;
} choice;

/* In a chat, gives the unsent output to the parser. Call it once, before writing that output. */
void choice_parse(choice *c);
/* Clears the unsent output. */
void choice_mark_sent(choice *c);

typedef enum {
    CONSTRAINT_NONE,
    CONSTRAINT_SCHEMA,
    CONSTRAINT_ANY_OBJECT,
    CONSTRAINT_REGEX,
    CONSTRAINT_CHOICES,
    CONSTRAINT_GRAMMAR,
    CONSTRAINT_CALLS,         /* a tool must be called */
    CONSTRAINT_TEXT_OR_CALLS, /* text is free, and only calls are constrained */
} constraint_kind;

/* A grammar that is still to be compiled. It borrows from the rest of the request. */
typedef struct {
    constraint_kind kind;
    const char *field;        /* that asked for it */
    const json_object *value; /* the schema, regex, choices or grammar */
    bool allows_calls;        /* of the tools that the reply's parser has */
    span tool_name;           /* the one that may be called, or null data for any */
    bool is_parallel;
} constraint;

/* It must not move once it has choices. */
typedef struct {
    const service *service;
    const tokenizer *tokenizer; /* may be null */
    char id[33];                /* random */
    const char *request_id;     /* what X-Request-Id and the log call it; the client may have chosen it */
    int64_t created;
    buffer object_head; /* the fields that each of OpenAI's chunks repeats, once the first is written */

    /* A dialect fills these. */
    glim_request
        request; /* all but the prompt and the stop tokens; this struct owns its arrays and its grammar */
    glim_text *stop;
    glim_logit_bias *logit_bias;
    token_list stop_token_ids, allowed_token_ids, logprob_token_ids;
    token_list *prompts; /* from generation_add_prompt() */
    size_t n_prompts;
    glim_placed_picture *images; /* of a chat's prompt; request.n_pictures of them */
    int32_t n_samples;           /* for each prompt */
    constraint constraint;
    reply_parser_config parsing; /* in a chat; this struct owns its tools */
    struct {
        const char *prompt, *max_tokens, *stop;
    } names; /* what the dialect calls these members of `request` */
    bool is_streamed;

    /* For OpenAI's completions and chat. */
    bool ends_with_usage, has_running_usage;
    bool echoes_prompt, returns_prompt_text, returns_token_ids, names_tokens_by_id, shows_reasoning;
    int32_t prompt_logprobs; /* as that field asks; `echo` may need more */

    /* In a chat: for the name by which the model knows each tool, its "strict", "namespace" and "type". */
    json_object *tool_info;

    /* For /v1/responses. */
    buffer settings; /* the request's fields that a response repeats, as JSON */
    size_t n_events;

    const char *api_key; /* the one that the request came with, or null */

    /* For kv_transfer_params. */
    bool is_prefill;
    handover_ticket *tickets; /* of the first choices; one without sources stands for none */
    size_t n_tickets;

    /* For /tokenize. */
    bool returns_token_texts;

    /* For /reset_prefix_cache. */
    bool has_reset_cache;

    choice *choices; /* from generation_create_choices(): the first prompt's samples, then the second's, and
                        so on */
    size_t n_choices;
} generation_request;

/* Starts a request for one sample, with the engine's defaults. */
void generation_request_init(generation_request *gen, const service *s);
void generation_request_free(generation_request *gen);

/* Returns a new, empty prompt, which is valid until the next is added. */
token_list *generation_add_prompt(generation_request *gen);

/* Replaces any earlier bias of that token. */
void generation_bias_token(generation_request *gen, int32_t id, float bias);

/* Makes the choices, if the engine would accept every one of them. */
bool generation_create_choices(generation_request *gen, api_error *why);
/* The engine's request for one choice. It borrows from `gen`, and its stop strings from the parsed body. */
glim_request generation_engine_request(const generation_request *gen, const choice *c);

typedef struct {
    size_t prompt_tokens, completion_tokens;
    size_t cached_tokens, reasoning_tokens; /* these are included in the two counts above */
} usage;

usage choice_usage(const choice *c);
/* A prompt counts once, however many samples it has. */
usage generation_usage(const generation_request *gen);

/* Appends, as a JSON string, an id that no other block of any reply has. */
void generation_write_block_id(buffer *out, const char *prefix, const generation_request *gen,
                               const choice *c, size_t block);
