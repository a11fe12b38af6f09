/* The command line. One table of options yields parsing, defaults and help, in vLLM's spellings. */
#pragma once

#include "base/json.h"
#include "chat/options.h"
#include "cli/options/data_parallel.h"
#include "cluster/kv_events/publisher.h"
#include "cluster/kv_transfer/handover.h"
#include "cluster/launch.h"
#include "glim.h"
#include "server/options.h"

#include <stdio.h>

/* Bits, so that an option can name the commands that take it. */
typedef enum {
    COMMAND_SERVE = 1 << 0,
    COMMAND_CHAT = 1 << 1,
    COMMAND_BENCH = 1 << 2,
    COMMAND_CHECK = 1 << 3,
    COMMAND_MANUAL = 1 << 4,
    COMMAND_KERNELS = 1 << 5,
    COMMAND_SELFTEST = 1 << 6,
    COMMAND_PLAN = 1 << 7,
} command_id;

typedef enum { MANUAL_MAN, MANUAL_MARKDOWN, MANUAL_BASH, MANUAL_ZSH, MANUAL_FISH } manual_format;

/* A server that `glim check` probes. */
typedef struct {
    const char *url, *model, *api_key;
} check_target;

typedef struct {
    check_target target, comparison_target;
    int32_t selection_limit, max_tokens, timeout_s;
    double tolerance;
} check_options;

/* The values of all options. Their strings are borrowed from the arguments, the environment and `owned`. */
typedef struct {
    glim_options engine;
    double offload_gib;                /* NaN if absent; settings_derive() passes it on to `engine` */
    double kv_offloading_gib;          /* likewise */
    int64_t host_cache_bytes_per_rank; /* likewise, unless it is 0 */
    char disk_cache_folder[4096];      /* what engine.disk_cache_folder points to */
    cluster_options cluster;
    data_parallel_options data_parallel;
    handover_options handovers;
    kv_events_options kv_events;
    chat_options chat;
    const char *revision, *tokenizer_revision, *download_folder, *hub_token;
    const char *draft_revision; /* of a draft model on the Hub */
    const char *config_file;
    const char *log_level;
    bool logs_json;
    bool help;

    const char *host;
    int32_t port;
    const char *api_server_count; /* this and block_size are ignored, except by settings_derive() */
    int32_t block_size;
    endpoint_list endpoints; /* settings_derive() works these out */
    server_options server;

    const char *system_prompt, *reasoning_effort;
    double temperature; /* NaN for the checkpoint's */

    const char *chat_url, *chat_api_key;
    bool disable_history;

    word_list workloads;
    bool json, report, print_sessions;

    const char *gpu, *arch;   /* of a GPU that is not present */
    double gpu_gib, host_gib; /* of a machine that is not present; NaN to use this one's */

    check_options check;
    manual_format manual_format;

    void **owned;
    size_t n_owned;
} settings;

typedef struct {
    command_id id;
    const char *name;
    const char *operand; /* the option that a bare argument sets, or null */
    bool needs_operand;
    const char *summary;
    bool (*run)(const settings *s, error *err);
} command;

/* Reads the arguments that follow the command's name, and the file that --config names. In the array of
 * arguments, `--a=v` is replaced by `v`. Free the settings even on failure. */
bool options_parse(const command *c, word_list arguments, settings *s, error *err);
void settings_free(settings *s);

/* Prints "glim NAME OPERAND", and returns its width. */
int options_print_synopsis(const command *c, FILE *out);
void options_print_help(const command *c, FILE *out);
