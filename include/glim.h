/* glim's engine: load a model, submit requests as token ids, and receive their tokens as they are made.
 *
 * An engine owns one thread, which runs the model and calls the callbacks. Between glim_open() and
 * glim_close(), every other function may be called from any thread, and from a callback. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct glim_engine glim_engine;

typedef struct {
    char message[1024];
    const char *field; /* for an invalid request, the member at fault, such as "top_p"; else null */
} glim_error;

/* Borrowed bytes, which need not end in a NUL. */
typedef struct {
    const char *data;
    size_t length;
} glim_text;

/* The library's, such as "0.1.0". */
const char *glim_version(void);

/* ---- Opening ---- */

typedef enum { GLIM_DEVICE_AUTO, GLIM_DEVICE_CPU, GLIM_DEVICE_CUDA, GLIM_DEVICE_ROCM } glim_device;
/* Of activations; weights stay as they are stored. AUTO is BFLOAT16. */
typedef enum { GLIM_DTYPE_AUTO, GLIM_DTYPE_BFLOAT16, GLIM_DTYPE_FLOAT32 } glim_dtype;
/* The number format of the KV cache. AUTO is the activations' type. */
typedef enum { GLIM_CACHE_AUTO, GLIM_CACHE_FP8, GLIM_CACHE_BFLOAT16 } glim_cache_dtype;
/* AUTO keeps weights as they are stored. FP8 converts the large matrices that have 16 bits or more. */
typedef enum { GLIM_QUANTIZE_AUTO, GLIM_QUANTIZE_FP8 } glim_quantization;
/* DUMMY makes random weights on the device, and reads none. */
typedef enum { GLIM_LOAD_AUTO, GLIM_LOAD_SAFETENSORS, GLIM_LOAD_DUMMY } glim_load_format;
/* Where a small batch runs the experts that are in host memory. AUTO shares them by measured speed. */
typedef enum { GLIM_MISSES_AUTO, GLIM_MISSES_CPU, GLIM_MISSES_GPU } glim_misses;

/* FCFS ignores each request's `priority`. */
typedef enum { GLIM_SCHEDULE_FCFS, GLIM_SCHEDULE_PRIORITY } glim_scheduling_policy;

/* Where speculative decoding gets its drafts. AUTO is the kind of `draft_model` if there is one, and
 * otherwise the checkpoint's MTP layer. NGRAM is prompt lookup alone. */
typedef enum { GLIM_DRAFT_AUTO, GLIM_DRAFT_NGRAM, GLIM_DRAFT_DFLASH, GLIM_DRAFT_DSPARK } glim_draft_method;

enum { GLIM_MAX_DRAFTS = 15, GLIM_MAX_PROMPT_LOOKUP = 256 };

/* Give `model` or `config_json`. Zero is the default of every other field. */
typedef struct {
    const char *model;       /* a checkpoint's folder, or a GGUF file */
    const char *config_json; /* the text of a config.json; needs GLIM_LOAD_DUMMY and skip_tokenizer */
    glim_device device;
    glim_dtype dtype;
    glim_cache_dtype cache_dtype;
    glim_quantization quantization;
    glim_load_format load_format;
    bool skip_tokenizer;            /* events then carry no text, and stop strings are refused */
    int32_t max_model_len;          /* prompt plus output; by default, as much of the model's as fits */
    int32_t max_num_seqs;           /* requests that run at once; lowered if their state does not fit */
    int32_t max_num_batched_tokens; /* tokens in one step; longer prompts are prefilled in chunks */
    double gpu_memory_utilization;  /* the share of a GPU's memory for everything; by default 0.9 */
    const char *kernels;            /* "OPERATION=NAME,..." or a tier's name, in place of the fastest */
    bool enforce_eager;             /* no CUDA graphs */
    int32_t num_pages;              /* pages of 64 tokens in the cache, in place of as many as fit */
    bool disable_prefix_caching;    /* every prompt is then computed from its start */
    int64_t host_cache_bytes; /* for cached prefixes; by default a share of the host's, negative for none */
    uint64_t seed;            /* if not 0, or with has_seed: decides the seeds of requests that bring none */
    int32_t num_speculative_tokens; /* the most that draft_method drafts in a step; to GLIM_MAX_DRAFTS */
    bool fixed_draft_length;        /* always that many, even where fewer measure faster */
    bool language_model_only;       /* leaves out the vision encoder, and so refuses images */
    int32_t host_experts;           /* of each layer's, in host memory; by default, those that do not fit */
    int64_t offload_bytes;          /* the most host memory for experts; negative for none */
    glim_misses missed_experts;
    bool deterministic; /* no bit of a seeded request's results depends on other requests, or on limits */
    bool has_seed;      /* without a seed, those requests are seeded by the operating system */
    glim_scheduling_policy scheduling_policy;
    /* While any request is decoding, prefill chunks are sized so that a step takes about this long. By
     * default 80 on a GPU and 8 on the CPU, or no limit if experts are in host memory. Negative for no
     * limit. */
    double target_step_ms;
    const char *mtp_file; /* for a GGUF model, the file with its MTP layer; by default, the closest in bits */
    /* Give both for a prefix cache on disk, which outlasts the engine. It needs one in host memory too. */
    const char *disk_cache_folder;
    int64_t disk_cache_bytes;
    const char *emulate_arch; /* such as "sm_120": the GPU then runs the kernels that such a card would */
    glim_draft_method draft_method;
    /* A folder, or with config_json the text of the draft model's config. num_speculative_tokens is then by
     * default what the model was trained for. */
    const char *draft_model;
    /* The shortest match that prompt lookup takes, and the longest that it looks for. Each is by default the
     * other, or 5. With another method than NGRAM, any of these three adds prompt lookup to that method. */
    int32_t prompt_lookup_min, prompt_lookup_max;
    int32_t prompt_lookup_tokens; /* the most that it then drafts; by default 7, or the method's if more */
    /* Device memory for the KV cache and the recurrent state. It replaces gpu_memory_utilization. */
    int64_t kv_cache_bytes;
    const char *tokenizer; /* a folder with a tokenizer.json, or a GGUF file, in place of the model's */
    /* Where the sampling defaults come from: "auto" for the checkpoint, "vllm" for nowhere, or a folder. */
    const char *generation_config;
    /* JSON objects, whose keys replace those of config.json, generation_config.json and the image processor.
     */
    const char *hf_overrides, *generation_overrides, *image_processor_overrides;
} glim_options;

/* Loads the model, logs the memory plan, and starts the thread. Null on failure. */
glim_engine *glim_open(const glim_options *options, glim_error *err);
/* Cancels what is unfinished, waits for those final events, and frees everything. Accepts null. */
void glim_close(glim_engine *engine);

/* ---- The model ---- */

typedef struct {
    float temperature; /* 0 for the most likely token */
    float top_p;       /* in (0, 1] */
    int32_t top_k;     /* 0 or -1 for all */
} glim_sampling;

/* Only glim's own server can make a grammar, read a tokenizer, run several ranks or hand state over. */
struct handover_ticket;
struct grammar;
struct tokenizer;

typedef struct {
    const char *architecture, *device_name;
    int32_t vocab_size;
    int32_t selection_limit; /* tokens that sparse attention selects; 0 for a model that attends to all */
    int32_t max_model_len, max_num_seqs, max_num_batched_tokens; /* as start-up settled them */
    int32_t num_speculative_tokens; /* the most that a step verifies for a request */
    int32_t max_model_drafts;       /* the most that the MTP layer or a draft model makes in a step */
    bool has_prompt_lookup;
    int32_t host_experts; /* of each layer's routed experts */
    int32_t tensor_parallel_size, data_parallel_size;
    bool has_expert_parallelism, gives_state, takes_state;
    bool has_prefix_caching, is_on_gpu, is_deterministic;
    glim_sampling sampling;            /* the checkpoint's defaults */
    const struct tokenizer *tokenizer; /* null with skip_tokenizer */
    int32_t picture_token_id;          /* GLIM_NO_TOKEN for a model that takes no images */
    int32_t pipeline_parallel_size;
} glim_model;

/* Constant, and valid until glim_close(). */
const glim_model *glim_describe(const glim_engine *engine);

/* The ids of UTF-8 text, in which tokens such as <|user|> are recognised; nothing is added before them.
 * Release *ids with free(). On failure it is null. */
bool glim_encode(const glim_engine *engine, glim_text text, int32_t **ids, size_t *n_ids, glim_error *err);

/* ---- Images. The names in this interface say "picture". ---- */

/* Scaled and padded as the model's processor would. Any number of requests may share one. */
typedef struct glim_picture glim_picture;

/* How many tokens an image of that size takes. 0, with an error, if the model cannot take it. */
int32_t glim_picture_tokens(const glim_engine *engine, int32_t width, int32_t height, glim_error *err);
/* From RGB bytes, row by row, for this engine's requests. Null on failure. */
glim_picture *glim_picture_create(const glim_engine *engine, const uint8_t *rgb, int32_t width,
                                  int32_t height, glim_error *err);
/* Requests keep their own references. Accepts null. */
void glim_picture_release(glim_picture *released);

typedef struct {
    glim_picture *picture;
    int32_t position; /* from which the prompt holds picture_token_id for each of its tokens */
} glim_placed_picture;

/* ---- Requests ---- */

enum { GLIM_MAX_LOGPROBS = 20, GLIM_NO_LOGPROBS = -1, GLIM_REST_OF_CONTEXT = -1 };
enum { GLIM_MAX_LOGIT_BIAS = 1024, GLIM_MAX_STOP_TOKEN_IDS = 1024 };
enum { GLIM_NO_TOKEN = -1, GLIM_NO_BUDGET = -1 };

typedef struct {
    int32_t id;
    float bias; /* from -100 to 100, added to the token's logit */
} glim_logit_bias;

enum { GLIM_MAX_PATTERN_SIZE = 1024 };

/* Ends an output whose last tokens are min_count copies, at least 2, of a pattern whose size is in this
 * range. A max_pattern_size of 0 turns it off. */
typedef struct {
    int32_t min_pattern_size, max_pattern_size, min_count;
} glim_repetition_detection;

/* Start from glim_request_defaults(). */
typedef struct {
    const int32_t *prompt;
    size_t n_prompt;
    int32_t max_tokens;   /* 0 only reads the prompt; or GLIM_REST_OF_CONTEXT */
    int32_t min_tokens;   /* until there are so many, no stop token is chosen and no stop string counts */
    glim_text cache_salt; /* only requests with the same salt share cached prefixes */

    glim_sampling sampling;
    float min_p; /* from 0 to 1: drops tokens that are less likely than this share of the best */
    /* From -2 to 2, and taken from the logit of a token in the output: once, and for each time. */
    float presence_penalty, frequency_penalty;
    float repetition_penalty; /* above 0, and 1 for none: scales the logits of the prompt's tokens too */
    const glim_logit_bias *logit_bias; /* no id twice */
    size_t n_logit_bias;
    bool has_seed;
    uint64_t seed;

    /* Null, or what the output must match once any reasoning has ended. The engine takes a reference. */
    struct grammar *grammar;
    /* If the prompt leaves the model reasoning, that lasts up to and including reasoning_end_id, which is
     * forced after thinking_token_budget tokens unless that is GLIM_NO_BUDGET. It also ends just before
     * answer_start_id, unless that is GLIM_NO_TOKEN; a grammar bars that token unless it requires a call.
     * Without a grammar, GLM's <tool_call> only suspends the budget, while what follows reads as a call. */
    bool starts_in_reasoning;
    int32_t reasoning_end_id, answer_start_id, thinking_token_budget;

    const glim_text *stop; /* the output's text ends before the first of these */
    size_t n_stop;
    bool include_stop_str_in_output; /* the text ends after the stop string instead */
    const int32_t *stop_token_ids;   /* these end the output even with ignore_eos */
    size_t n_stop_token_ids;
    bool ignore_eos;
    bool skip_special_tokens;
    /* GLIM_NO_LOGPROBS, or how many alternatives to report beside each token's own log-probability. */
    int32_t logprobs, prompt_logprobs;

    const glim_placed_picture *pictures; /* by rising position */
    size_t n_pictures;

    int32_t replica; /* the data-parallel group that must serve it, counted from 1; or 0 */
    bool hands_over; /* with max_tokens 0: the prompt's state is held, and the final event may bring a ticket
                        for it */
    const struct handover_ticket *ticket; /* null, or where the prompt's state can be fetched */

    /* If there are any, only these tokens are sampled, and the request may not have a grammar. An
     * end-of-sequence token must be listed too. A thinking_token_budget still forces reasoning_end_id. */
    const int32_t *allowed_token_ids;
    size_t n_allowed_token_ids;
    /* If there are any, at most GLIM_MAX_LOGPROBS, each output token reports these as its alternatives, in
     * this order, in place of the likeliest tokens. */
    const int32_t *logprob_token_ids;
    size_t n_logprob_token_ids;
    glim_repetition_detection repetition_detection;
    int32_t priority; /* with GLIM_SCHEDULE_PRIORITY, lower runs first and may preempt higher */
    /* Separates cached prefixes as cache_salt does. Unlike the salt, it never appears in KV events. */
    glim_text cache_tenant;
    int32_t n_replicas; /* if above 1, any of so many groups may serve it, of which `replica` is the first */
} glim_request;

/* The checkpoint's sampling, the rest of the context, special tokens skipped, and nothing else. */
glim_request glim_request_defaults(const glim_engine *engine);

/* Log-probabilities are the model's own, before temperature, and are set only when asked for. */
typedef struct {
    int32_t id;
    float logprob;
    int32_t n_top;
    int32_t top_ids[GLIM_MAX_LOGPROBS]; /* best first, or as logprob_token_ids lists them */
    float top_logprobs[GLIM_MAX_LOGPROBS];
    /* Of an output token: the bytes of whole characters that it completes in the output's text, which is 0
     * for a stop token. A stop string may cut the text short of them. */
    int32_t text_length;
} glim_token;

typedef enum {
    GLIM_UNFINISHED,
    GLIM_FINISH_STOP,   /* an end-of-sequence token, a stop token or a stop string */
    GLIM_FINISH_LENGTH, /* max_tokens */
    GLIM_FINISH_CANCELLED,
    GLIM_FINISH_ERROR,
    GLIM_FINISH_REPETITION, /* only with repetition_detection */
} glim_finish;

/* In seconds of CLOCK_MONOTONIC; 0 for what has not happened. */
typedef struct {
    double queued, first_scheduled, first_token;
} glim_times;

/* Everything it points to is valid only during the callback. */
typedef struct {
    /* With prompt_logprobs, the first event scores the prompt from its second token: n_prompt - 1 entries. */
    const glim_token *prompt_scores;
    size_t n_prompt_scores;
    /* New output. A token that ends the output is listed here, but adds no text. */
    const glim_token *tokens;
    size_t n_tokens;
    /* New text, in whole UTF-8 characters; often behind `tokens`, since what may become a stop string is
     * held back. Joined, the events' texts are the output's. */
    glim_text text;
    glim_finish finish; /* anything but GLIM_UNFINISHED marks the request's last event */
    const char *error;  /* with GLIM_FINISH_ERROR, the cause */
    /* With GLIM_FINISH_STOP, what ended the output; the other is empty, or GLIM_NO_TOKEN. */
    glim_text stop_string;
    int32_t stop_token_id;
    int32_t n_cached_tokens; /* of the prompt, which came from the prefix cache; in every event */
    glim_times times;
    const struct handover_ticket *ticket;
    size_t n_grammar_bytes; /* of host memory that the request's grammar state takes */
} glim_event;

/* Runs on the engine's thread, so it must not block. */
typedef void glim_callback(void *user, const glim_event *event);

/* Never 0, and never used twice by one engine. */
typedef uint64_t glim_request_id;

/* Whether the request is one that glim_submit() takes. The error says what is wrong with it. */
bool glim_validate(const glim_engine *engine, const glim_request *asked, glim_error *err);

/* Copies and queues the request. Its events, which may begin before this returns, end with exactly one
 * that is final; on a failed engine that is an error. Returns 0, and sends no event, if it is invalid. */
glim_request_id glim_submit(glim_engine *engine, const glim_request *asked, glim_callback *callback,
                            void *user, glim_error *err);

typedef struct {
    glim_request request;
    void *user;
    glim_request_id id; /* set by glim_submit_group() */
} glim_submission;

/* Submits several requests of one client, such as the samples of a prompt: all of them, or none if one is
 * invalid. Together they get the share of the engine that one request would, when others are waiting.
 * Neighbours with the same prompt, images and salt prefill it once. */
bool glim_submit_group(glim_engine *engine, glim_submission *submissions, size_t count,
                       glim_callback *callback, glim_error *err);

/* Ends the request at the next step. Its final event still comes. Harmless if it has already ended. */
void glim_cancel(glim_engine *engine, glim_request_id id);

/* ---- Watching ---- */

/* False, with the cause, once the device has failed. Every request then ends in an error. */
bool glim_healthy(glim_engine *engine, glim_error *err);

typedef struct {
    int32_t n_running, n_waiting;
    int32_t n_pages, n_free_pages; /* a page that only the prefix cache keeps is free */
    int32_t n_slots, n_free_slots; /* a running request holds one slot */
    /* Since the engine opened. Tokens computed again after a preemption are not counted again. */
    uint64_t n_steps, n_preemptions, n_prompt_tokens, n_generated_tokens;
    uint64_t n_prefix_queries, n_prefix_hits; /* prompt tokens looked for in the prefix cache, and found */
    /* Times that a request's drafts were verified, those drafts, and the accepted ones by their place. */
    uint64_t n_rounds, n_drafts, n_accepted_drafts[GLIM_MAX_DRAFTS];
    uint64_t n_encoded_pictures; /* runs of the vision encoder */
    /* With experts in host memory: tokens' uses of any expert, those that found it there, and swaps. */
    uint64_t n_expert_uses, n_expert_misses, n_expert_swaps;
    int32_t n_held_prompts; /* now, for other servers to fetch */
    uint64_t n_given_prompts, n_unclaimed_prompts, n_fetched_prompts, n_lost_prompts;
    uint64_t n_prefill_tokens; /* that prefill has computed, those after a preemption included */
    /* Cached tokens that were loaded from host memory to the device, and from the disk to host memory. */
    uint64_t n_host_hits, n_disk_hits;
    /* The part of n_rounds, n_drafts and all n_accepted_drafts that came from prompt lookup. */
    uint64_t n_lookup_rounds, n_lookup_drafts, n_accepted_lookup_drafts;
} glim_stats;

/* As of the latest step. A request's resources are counted as free before its final event is sent. */
glim_stats glim_read_stats(glim_engine *engine);

#ifdef __cplusplus
}
#endif
