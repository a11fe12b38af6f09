/* Picks the subcommand, and turns its outcome into an exit status. */
#include "base/log.h"
#include "cli/commands.h"
#include "cli/version.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

/* A server's lines have the time. Those of a command that a person waits for, and usage errors, do not. */
static bool parse_and_start_log(const command *c, word_list arguments, settings *s, error *err)
{
    log_hold();
    const char *inherited = getenv("VLLM_LOGGING_LEVEL");
    if (inherited && *inherited && !log_set_level_by_name(inherited, err))
        log_warning("VLLM_LOGGING_LEVEL is ignored, since %s", err->message);
    bool ok = options_parse(c, arguments, s, err) &&
              (!s->log_level || log_set_level_by_name(s->log_level, err) || error_prefix(err, "--log-level"));
    log_set_format(s->logs_json                   ? LOG_FORMAT_JSON
                   : ok && c->id == COMMAND_SERVE ? LOG_FORMAT_TIMED
                                                  : LOG_FORMAT_PLAIN);
    return ok;
}

static int run_command(const command *c, word_list arguments)
{
    settings s;
    error err;
    int status = EXIT_SUCCESS;
    if (!parse_and_start_log(c, arguments, &s, &err))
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

/* If a standard stream is closed, the next file or socket takes its number and receives the log. */
static void fill_closed_standard_streams(void)
{
    int opened;
    do
        opened = open("/dev/null", O_RDWR);
    while (opened >= 0 && opened <= STDERR_FILENO);
    if (opened >= 0)
        close(opened);
}

int main(int argc, char **argv)
{
    fill_closed_standard_streams();
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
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
