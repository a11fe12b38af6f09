/* Picks the subcommand, and turns its outcome into an exit status. */
#include "base/common.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/version.h"

#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2, SYNOPSIS_COLUMNS = 40 };

static void print_overview(FILE *out)
{
    fputs("glim is an inference server for the GLM-5 family of models.\n\n", out);
    for (const command *c = command_table; c < command_table + command_count; c++) {
        fputs("  ", out);
        int width = options_print_synopsis(c, out);
        fprintf(out, "%*s%s\n", SYNOPSIS_COLUMNS - width, "", c->summary);
    }
    fputs("\n`glim COMMAND --help` lists a command's options, and `glim --version` prints the version.\n",
          out);
}

static int run_command(const command *c, word_list arguments)
{
    settings s;
    error err;
    int status = EXIT_SUCCESS;
    if (!options_parse(c, arguments, &s, &err))
        status = EXIT_USAGE;
    else if (s.help)
        options_print_help(c, stdout);
    else if (!c->run(&s, &err))
        status = EXIT_FAILURE;
    if (status != EXIT_SUCCESS)
        log_error("%s", err.message);
    settings_free(&s);
    return status;
}

static void set_log_level(void)
{
    static const struct {
        const char *name;
        log_level level;
    } levels[] = {
        {"DEBUG", LOG_LEVEL_INFO},   {"INFO", LOG_LEVEL_INFO},   {"WARNING", LOG_LEVEL_WARNING},
        {"WARN", LOG_LEVEL_WARNING}, {"ERROR", LOG_LEVEL_ERROR}, {"CRITICAL", LOG_LEVEL_ERROR},
    };
    const char *name = getenv("VLLM_LOGGING_LEVEL");
    if (!name || !*name)
        return;
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        if (strcasecmp(name, levels[i].name) == 0) {
            log_set_level(levels[i].level);
            return;
        }
    }
    log_warning("VLLM_LOGGING_LEVEL is ignored, since '%s' is not a level such as INFO or WARNING", name);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    set_log_level();
    const char *name = argv[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0) {
        print_overview(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "--version") == 0) {
        print_version();
        return EXIT_SUCCESS;
    }
    for (const command *c = command_table; c < command_table + command_count; c++)
        if (strcmp(name, c->name) == 0)
            return run_command(c, (word_list){(const char **)argv + 2, (size_t)argc - 2});
    log_error("unknown command '%s'; `glim --help` lists the commands", name);
    return EXIT_USAGE;
}
