/* The command line. One table of options yields parsing, defaults and help, in vLLM's spellings. */
#pragma once

#include "base/json.h"
#include "chat/options.h"
#include "cluster/handover.h"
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
    check_target target, rival;
    int32_t selection_limit, max_tokens, timeout_s;
    double tolerance;
} check_options;

/* What the options say. Its text is borrowed from the arguments, the environment and `owned`. */
typedef struct {
    glim_options engine;
    double offload_gib; /* NaN if absent; options_parse() passes it on to `engine` */
    cluster_options cluster;
    handover_options handovers;
    chat_options chat;
    const char *revision, *download_folder;
    const char *config_file;
    bool help;

    const char *host;
    int32_t port;
    server_options server;

    const char *system_prompt, *reasoning_effort;
    double temperature; /* NaN for the checkpoint's */

    word_list workloads;
    bool json;

    const char *arch;         /* of a GPU that is not present */
    double gpu_gib, host_gib; /* of a machine that is not; NaN for this one */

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

/* Reads the arguments that follow the command's name, and the file that --config names. In their array,
 * `--a=v` is replaced by `v`. Free the settings in either case. */
bool options_parse(const command *c, word_list arguments, settings *s, error *err);
void settings_free(settings *s);

/* Prints "glim NAME OPERAND", and returns its width. */
int options_print_synopsis(const command *c, FILE *out);
void options_print_help(const command *c, FILE *out);
