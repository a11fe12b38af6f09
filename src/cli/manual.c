/* `glim manual`: the table of options as a man page, as Markdown, or as a shell's completions. */
#include "base/common.h"
#include "cli/commands.h"
#include "cli/options/differing_defaults.h"
#include "cli/options/table.h"

#include <string.h>

#define FOR_EACH_COMMAND(c)                                                                                  \
    for (const command *(c) = command_table; (c) < command_table + command_count; (c)++)
#define FOR_EACH_OPTION(o, c)                                                                                \
    for (const option *(o) = option_table; (o) < option_table + option_count; (o)++)                         \
        if ((o)->commands & (c)->id)

/* Puts a backslash before each of `specials`. */
static void put_escaped(const char *text, const char *specials)
{
    for (; *text; text++) {
        if (strchr(specials, *text))
            putchar('\\');
        putchar(*text);
    }
}

/* ---- Pages ---- */

static void put_roff(const char *text)
{
    put_escaped(text, "-");
}

static void put_man_option(const option *o)
{
    fputs(".TP\n\\fB\\-\\-", stdout);
    put_roff(o->name);
    if (o->alias)
        printf("\\fR, \\fB\\-%s", o->alias);
    printf("\\fR \\fI%s\\fR\n\\&", o->value ? o->value : "");
    put_roff(o->help);
    if (o->default_text)
        printf(". The default is %s", o->default_text);
    puts(".");
}

static void print_man_page(void)
{
    printf(".TH GLIM 1 \"\" \"glim %s\"\n.nh\n.ad l\n", glim_version());
    puts(".SH NAME\nglim \\- an inference server for the GLM\\-5 family of models\n.SH SYNOPSIS");
    FOR_EACH_COMMAND(c) {
        options_print_synopsis(c, stdout);
        puts(" [OPTION...]\n.br");
    }
    puts("glim \\-\\-version");
    FOR_EACH_COMMAND(c) {
        printf(".SH \"glim %s\"\n%s.\n", c->name, c->summary);
        FOR_EACH_OPTION(o, c)
            if (o->role == ROLE_HONOURED)
                put_man_option(o);
    }
    puts(".SH \"DEFAULTS THAT DIFFER FROM VLLM\"");
    for (const differing_default *d = differing_defaults; d->name; d++) {
        fputs(".TP\n\\fB\\-\\-", stdout);
        put_roff(d->name);
        fputs("\\fR\nvLLM: ", stdout);
        put_roff(d->in_vllm);
        fputs(".\n.br\nglim: ", stdout);
        put_roff(d->in_glim);
        puts(".");
    }
    puts(".SH \"EXIT STATUS\"\n0 on success, 2 if the command line is refused, and 1 for any other failure.");
    puts(".SH FILES\nUnder the prefix, \\fIshare/doc/glim\\fR has the manual, and "
         "\\fIshare/glim/tiny\\-flash\\fR a toy\\-sized model to try.");
}

static void put_markdown_name(const option *o, bool with_value)
{
    printf("`--%s", o->name);
    if (with_value && o->value) {
        putchar(' ');
        put_escaped(o->value, "|");
    }
    putchar('`');
    if (o->alias)
        printf(", `-%s`", o->alias);
}

static void put_markdown_option(const option *o, unsigned commands)
{
    putchar('|');
    put_markdown_name(o, true);
    putchar('|');
    const char *separator = "";
    FOR_EACH_COMMAND(c)
        if (commands & c->id) {
            printf("%s%s", separator, c->name);
            separator = ", ";
        }
    printf("|%s|", o->default_text ? o->default_text : "");
    put_escaped(o->help, "|<*");
    puts("|");
}

static void put_markdown_defaults(void)
{
    puts("\n## Defaults that differ from vLLM's\n\n|Flag|In vLLM|In glim|\n|---|---|---|");
    for (const differing_default *d = differing_defaults; d->name; d++)
        printf("|`--%s`|%s|%s|\n", d->name, d->in_vllm, d->in_glim);
}

static void put_markdown_ignored(void)
{
    fputs(
        "\n## Ignored\n\nThese flags of vLLM cannot change an answer or a guarantee. glim accepts them, and "
        "lists those that you gave in one warning.\n\n|Topic|Flags|\n|---|---",
        stdout);
    for (const option *o = vllm_flag_table; o < vllm_flag_table + vllm_flag_count; o++) {
        if (o->role == ROLE_HEADING)
            printf("|\n|%s|", o->help);
        if (o->role == ROLE_IGNORED) {
            fputs(o[-1].role == ROLE_HEADING ? "" : ", ", stdout);
            put_markdown_name(o, false);
        }
    }
    puts("|");
}

static void put_markdown_refused(void)
{
    puts("\n## Refused\n\nThese flags of vLLM ask for something that glim does not do. They stop start-up, "
         "with "
         "exit status 2.\n\n|Flag|Unless it is|Because|\n|---|---|---|");
    for (const option *o = vllm_flag_table; o < vllm_flag_table + vllm_flag_count; o++)
        if (o->role == ROLE_REFUSED) {
            putchar('|');
            put_markdown_name(o, false);
            printf("|%s|%s|\n", o->default_text ? o->default_text : "", o->help);
        }
}

static void print_markdown(void)
{
    puts("# Flags\n\n`glim manual markdown` writes this page. [Options](operations.md#options) explains how "
         "to spell flags.");
    puts("\n|Command|Does|\n|---|---|");
    FOR_EACH_COMMAND(c) {
        printf("|`glim %s`|%s|\n", c->name, c->summary);
    }
    const option *end = option_table + option_count;
    for (const option *o = option_table; o < end; o++) {
        if (o->role == ROLE_HEADING)
            printf("\n## %s\n\n|Flag|Commands|Default|Meaning|\n|---|---|---|---|\n", o->help);
        if (o->role == ROLE_HONOURED)
            put_markdown_option(o, o->commands);
    }

    put_markdown_defaults();
    put_markdown_ignored();
    put_markdown_refused();
}

/* ---- Completions. Whatever is not a command, a flag or a choice completes as a file's name. ---- */

static void put_choices(const option *o)
{
    for (const char *at = o->value; *at; at++)
        putchar(*at == '|' || *at == '/' ? ' ' : *at);
}

static void print_bash(void)
{
    fputs("_glim() {\n    local word=$2 previous=$3 words=\n    ((COMP_CWORD == 1)) && words='", stdout);
    FOR_EACH_COMMAND(c)
        printf("%s ", c->name);
    puts("--help --version'\n    ((COMP_CWORD == 1)) || case \"${COMP_WORDS[1]} $previous $word\" in");
    FOR_EACH_COMMAND(c) {
        printf("    '%s '*' -'*) words='", c->name);
        FOR_EACH_OPTION(o, c)
            if (o->role == ROLE_HONOURED)
                printf(" --%s%s", o->kind == OPTION_INVERSE_SWITCH ? "no-" : "", o->name);
        puts("' ;;");
        FOR_EACH_OPTION(o, c)
            if (o->role == ROLE_HONOURED && o->kind == OPTION_CHOICE) {
                bool is_operand = c->operand && strcmp(o->name, c->operand) == 0;
                printf("    '%s %s%s '*) words='", c->name, is_operand ? "" : "--",
                       is_operand ? c->name : o->name);
                put_choices(o);
                puts("' ;;");
            }
    }
    puts("    esac\n    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n}");
    puts("complete -o default -F _glim glim");
}

static void put_zsh_option(const option *o)
{
    printf(" \\\n    \"--%s%s[", o->kind == OPTION_INVERSE_SWITCH ? "no-" : "", o->name);
    put_escaped(o->help, "[]\"`$");
    putchar(']');
    if (o->kind == OPTION_CHOICE) {
        fputs(":choice:(", stdout);
        put_choices(o);
        putchar(')');
    } else if (!option_is_switch(o)) {
        fputs(":value:_files", stdout);
    }
    putchar('"');
}

static void print_zsh(void)
{
    fputs("#compdef glim\nif ((CURRENT == 2)); then\n  _values command", stdout);
    FOR_EACH_COMMAND(c) {
        printf(" \\\n    \"%s[", c->name);
        put_escaped(c->summary, "[]\"`$");
        fputs("]\"", stdout);
    }
    puts("\n  return\nfi\nshift words\n((CURRENT--))\ncase $words[1] in");
    FOR_EACH_COMMAND(c) {
        printf("%s)\n  _arguments '*:file:_files'", c->name);
        FOR_EACH_OPTION(o, c)
            if (o->role == ROLE_HONOURED)
                put_zsh_option(o);
        puts(" ;;");
    }
    puts("esac");
}

static void put_fish_description(const char *text)
{
    fputs(" -d '", stdout);
    put_escaped(text, "'\\");
    puts("'");
}

static void print_fish(void)
{
    FOR_EACH_COMMAND(c) {
        printf("complete -c glim -n __fish_use_subcommand -f -a %s", c->name);
        put_fish_description(c->summary);
        FOR_EACH_OPTION(o, c) {
            if (o->role != ROLE_HONOURED)
                continue;
            printf("complete -c glim -n '__fish_seen_subcommand_from %s' -l %s%s%s", c->name,
                   o->kind == OPTION_INVERSE_SWITCH ? "no-" : "", o->name, option_is_switch(o) ? "" : " -r");
            if (o->kind == OPTION_CHOICE) {
                fputs(" -f -a '", stdout);
                put_choices(o);
                putchar('\'');
            }
            put_fish_description(o->help);
        }
    }
}

bool run_manual(const settings *s, error *err)
{
    static void (*const printers[])(void) = {
        [MANUAL_MAN] = print_man_page, [MANUAL_MARKDOWN] = print_markdown, [MANUAL_BASH] = print_bash,
        [MANUAL_ZSH] = print_zsh,      [MANUAL_FISH] = print_fish,
    };
    printers[s->manual_format]();
    return fflush(stdout) == 0 || fail(err, "cannot write to standard output");
}
