/* A request for generation and its results, in terms that belong to no API dialect. */
#pragma once

#include "server/service.h"

/* Bounds on one request, which keep its results' memory and its share of the queue in reason. */
enum { JOB_MAX_CHOICES = 4096, JOB_MAX_PROMPT_TOKENS = 1 << 23 };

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
    buffer text;
    glim_finish finish;
} output;

void output_append(output *o, const glim_event *event);
bool output_is_empty(const output *o);
/* Keeps the memory. */
void output_clear(output *o);
void output_free(output *o);

/* One sequence of the reply. */
typedef struct {
    size_t index;
    const token_list *prompt;
    output unsent;      /* for a reply that is not streamed, everything */
    size_t n_generated; /* tokens, sent or not */
    bool has_begun;     /* a part of it has been sent */
    size_t text_offset; /* characters in the tokens whose log-probabilities have been sent */
} choice;

typedef struct {
    const service *service;
    const tokenizer *tokenizer; /* may be null */
    char id[33];
    int64_t created;

    /* A dialect fills these. */
    glim_request request; /* all but the prompt */
    glim_text *stop;      /* the arrays that `request` points to, owned */
    token_list stop_token_ids;
    token_list *prompts; /* from job_add_prompt() */
    size_t n_prompts;
    int32_t n_samples; /* for each prompt */
    bool is_streamed, ends_with_usage, has_running_usage;
    bool echoes_prompt, returns_token_ids, names_tokens_by_id;

    choice *choices; /* from job_lay_out(): the first prompt's samples, then the second's, and so on */
    size_t n_choices;
} job;

/* One sample, with the engine's defaults. */
void job_init(job *j, const service *s);
void job_free(job *j);

/* A new, empty prompt, valid until the next is added. */
token_list *job_add_prompt(job *j);

/* Makes the choices, if the engine would accept every one of them. */
bool job_lay_out(job *j, error *err);
/* Borrows from the job, and stop strings from whatever the dialect read. */
glim_request job_request(const job *j, const choice *c);

typedef struct {
    size_t prompt_tokens, completion_tokens;
} usage;

/* A prompt counts once, however many samples it has. */
usage job_usage(const job *j);
