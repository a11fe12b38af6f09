/* A request for generation and its results, in terms that belong to no API dialect. */
#pragma once

#include "cluster/handover.h"
#include "server/service.h"

/* Bounds on one request, which keep its results' memory and its share of the queue in reason. */
enum { JOB_MAX_CHOICES = 4096, JOB_MAX_PROMPT_TOKENS = 1 << 23 };
enum { JOB_MAX_BIAS = 100 };

/* The statuses that evhttp has no names for. */
enum { STATUS_UNAUTHORIZED = 401, STATUS_FORBIDDEN = 403, STATUS_TOO_MANY = 429 };

/* Why a request gets no answer, or no more of one. */
typedef struct {
    int status;        /* HTTP */
    const char *param; /* the field at fault, a constant; or null */
    error cause;
} refusal;

typedef struct {
    glim_token *items;
    size_t count, capacity;
} scored_tokens;

/* Any number of the engine's events, joined. Starts zeroed. */
typedef struct {
    scored_tokens prompt_scores, tokens;
    buffer text, stop_string;
    glim_finish finish;
    size_t n_cached;         /* tokens of the prompt */
    handover_ticket *ticket; /* owned; for the prompt's state, or null */
} output;

void output_append(output *o, const glim_event *event);
bool output_is_empty(const output *o);
void output_free(output *o);

/* One sequence of the reply. */
typedef struct {
    size_t index;
    const token_list *prompt;
    output unsent;      /* for a reply that is not streamed, everything */
    size_t n_generated; /* tokens, sent or not */
    size_t n_cached;
    bool has_begun;      /* a part of it has been sent */
    size_t text_offset;  /* characters in the tokens whose log-probabilities have been sent */
    reply_parser parser; /* in a chat; otherwise zeroed */
    reply_cursor sent;
} choice;

/* In a chat, gives the unsent output to the parser. Call it once, before writing that output. */
void choice_parse(choice *c);
/* Clears the unsent output, keeping its memory. */
void choice_mark_sent(choice *c);

typedef enum {
    CONSTRAINT_NONE,
    CONSTRAINT_SCHEMA,
    CONSTRAINT_ANY_OBJECT,
    CONSTRAINT_REGEX,
    CONSTRAINT_CHOICES,
    CONSTRAINT_CALLS,
} constraint_kind;

/* A grammar that is still to be compiled. It borrows from the request's body. */
typedef struct {
    constraint_kind kind;
    const char *field;        /* that asked for it */
    const json_object *value; /* the schema, pattern, choices or tools */
    span tool_name;           /* null data for any */
    bool is_parallel;
} constraint;

/* It must not move once it has choices. */
typedef struct {
    const service *service;
    const tokenizer *tokenizer; /* may be null */
    char id[33];
    int64_t created;
    buffer object_head; /* the fields that each of OpenAI's chunks repeats, once the first is written */

    /* A dialect fills these. */
    glim_request
        request; /* all but the prompt and the stop tokens; the job owns its arrays and its grammar */
    glim_text *stop;
    glim_logit_bias *logit_bias;
    token_list stop_token_ids;
    token_list *prompts; /* from job_add_prompt() */
    size_t n_prompts;
    glim_placed_picture *pictures; /* of a chat's prompt; request.n_pictures of them */
    int32_t n_samples;             /* for each prompt */
    constraint constraint;
    parser_setup parsing; /* in a chat; the job owns its tools */
    struct {
        const char *prompt, *max_tokens, *stop;
    } names; /* what the dialect calls these members of `request` */
    bool is_streamed;

    /* For OpenAI's completions and chat. */
    bool ends_with_usage, has_running_usage;
    bool echoes_prompt, returns_token_ids, names_tokens_by_id, shows_reasoning;
    int32_t prompt_logprobs; /* as that field asks; `echo` may need more */

    /* For /v1/responses. */
    json_object *namespaces; /* of the tools that have one, by the names that the model sees */
    buffer settings;         /* the request's fields that a response repeats, as JSON */
    size_t n_events;

    /* For kv_transfer_params. */
    bool is_prefill;
    handover_ticket *tickets; /* of the first choices; one without sources stands for none */
    size_t n_tickets;

    /* For /tokenize. */
    bool returns_token_texts;

    choice *choices; /* from job_lay_out(): the first prompt's samples, then the second's, and so on */
    size_t n_choices;
} job;

/* One sample, with the engine's defaults. */
void job_init(job *j, const service *s);
void job_free(job *j);

/* A new, empty prompt, valid until the next is added. */
token_list *job_add_prompt(job *j);

/* Replaces any earlier bias of that token. */
void job_bias_token(job *j, int32_t id, float bias);

/* Makes the choices, if the engine would accept every one of them. */
bool job_lay_out(job *j, refusal *why);
/* Borrows from the job, and stop strings from whatever the dialect read. */
glim_request job_request(const job *j, const choice *c);

typedef struct {
    size_t prompt_tokens, completion_tokens;
    size_t cached_tokens, reasoning_tokens; /* parts of those */
} usage;

usage choice_usage(const choice *c);
/* A prompt counts once, however many samples it has. */
usage job_usage(const job *j);

/* Appends, as a JSON string, an id that no other block of any reply has. */
void job_write_block_id(buffer *out, const char *prefix, const job *j, const choice *c, size_t block);
