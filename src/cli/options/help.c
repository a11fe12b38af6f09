/* Prints a command's help from the table of options. */
#include "cli/options/table.h"

#include <string.h>

enum { LINE_COLUMNS = 100 };

int options_print_synopsis(const command *c, FILE *out)
{
    if (!c->operand)
        return fprintf(out, "glim %s", c->name);
    const char *operand = option_named(c, c->operand)->value;
    return fprintf(out, c->needs_operand ? "glim %s %s" : "glim %s [%s]", c->name, operand);
}

static void print_ignored(const command *c, FILE *out)
{
    size_t column = 0;
    for (const option *o = option_table; o < option_table + option_count; o++) {
        if (!(o->commands & c->id) || !option_is_ignored(o))
            continue;
        if (column == 0)
            fputs("\nThese options of vLLM are accepted and have no effect:", out);
        if (column == 0 || column + strlen(o->name) > LINE_COLUMNS)
            column = (size_t)fprintf(out, "\n ");
        column += (size_t)fprintf(out, " --%s", o->name);
    }
    if (column > 0)
        fputc('\n', out);
}

void options_print_help(const command *c, FILE *out)
{
    fputs("Usage: ", out);
    options_print_synopsis(c, out);
    fprintf(out, " [OPTION...]\n\n%s.\n\n", c->summary);
    for (const option *o = option_table; o < option_table + option_count; o++) {
        if (!(o->commands & c->id) || o->role != ROLE_HONOURED)
            continue;
        fprintf(out, "  --%s", o->name);
        if (o->value)
            fprintf(out, " %s", o->value);
        if (o->fallback)
            fprintf(out, " (default: %s)", o->fallback);
        fprintf(out, "\n      %s.\n", o->help);
    }
    print_ignored(c, out);
}
