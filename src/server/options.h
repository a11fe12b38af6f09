/* The server's options. Zero is the default of every field but max_logprobs, and the strings are borrowed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char **words;
    size_t count;
} word_list;

/* In the order of Python's ssl.CERT_ constants, which --ssl-cert-reqs takes. */
typedef enum {
    CLIENT_CERTIFICATE_NONE,
    CLIENT_CERTIFICATE_OPTIONAL,
    CLIENT_CERTIFICATE_REQUIRED
} client_certificate_rule;

typedef struct {
    const char *certificate_file; /* null for plain HTTP */
    const char *key_file;         /* null if the key is in certificate_file */
    const char *authorities_file; /* for clients' certificates */
    const char *ciphers;
    client_certificate_rule client_certificates;
} tls_options;

typedef struct {
    const char *model_id;      /* the folder or Hub id as it was typed; requests may always name it */
    word_list names;           /* replies carry the first; by default, model_id */
    word_list api_keys;        /* any one of them opens the routes that use the model */
    word_list allowed_origins; /* of other sites' pages that may call the server; "*" stands for all */
    const char *host;          /* --host as it was typed */
    bool is_on_loopback;
    tls_options tls;
    const char *root_path;      /* a prefix under which every route is served too */
    int32_t keep_alive_seconds; /* of silence on a stream; 0 for no keep-alives */
    word_list media_domains;    /* the only hosts that images may be fetched from */
    bool limits_images;
    int max_images;           /* in one request, if limits_images */
    int32_t max_queued;       /* sequences that may be waiting or being prepared; 0 for no limit */
    int32_t max_connections;  /* with a request under way; by default, as many as descriptors allow */
    double max_request_gib;   /* host memory for all requests; see memory_budget_limit() */
    int32_t shutdown_timeout; /* seconds that requests get to finish after SIGTERM */
    int32_t step_timeout;     /* seconds; see watchdog_create() */
    bool disable_access_log, disable_log_stats, disable_request_id_headers;
    const char *unlogged_paths; /* with commas between them */
    double log_stats_seconds;   /* 0 for no periodic line */
    const char *otlp_traces_endpoint;
    bool enable_prompt_tokens_details; /* OpenAI's usage then reports cached tokens */
    bool enable_tokenizer_info_endpoint;
    int32_t max_logprobs;            /* the most alternatives that a request may ask for; 0 allows none */
    bool return_tokens_as_token_ids; /* the default of the request field with that name */
    bool enable_force_include_usage; /* every event of OpenAI's streams then reports usage */
    bool excludes_unused_tools;      /* a prompt then has no tools if tool_choice is none */
    bool is_dev_mode;                /* /reset_prefix_cache exists */
} server_options;
