/* Prints a command's help from the table of options. */
#include "cli/options/values.h"

#include <string.h>

enum { LINE_COLUMNS = 100 };

int options_print_synopsis(const command *c, FILE *out)
{
    if (!c->operand)
        return fprintf(out, "glim %s", c->name);
    const char *operand = option_named(c, c->operand)->value;
    return fprintf(out, c->needs_operand ? "glim %s %s" : "glim %s [%s]", c->name, operand);
}

/* Prints an indented sentence, broken into lines at spaces. */
static void print_description(const char *text, FILE *out)
{
    size_t column = 0;
    for (size_t length; (length = strcspn(text, " ")) > 0; text += length + strspn(text + length, " ")) {
        if (column == 0 || column + length + 2 > LINE_COLUMNS)
            column = (size_t)fprintf(out, "\n     ") - 1;
        column += (size_t)fprintf(out, " %.*s", (int)length, text);
    }
    fputs(".\n", out);
}

void options_print_help(const command *c, FILE *out)
{
    fputs("Usage: ", out);
    options_print_synopsis(c, out);
    fprintf(out, " [OPTION...]\n\n%s.\n", c->summary);
    const char *heading = NULL; /* until it is printed, which it is only above an option of this command */
    for (const option *o = option_table; o < option_table + option_count; o++) {
        if (o->role == ROLE_HEADING)
            heading = o->help;
        if (!(o->commands & c->id) || o->role != ROLE_HONOURED)
            continue;
        if (heading)
            fprintf(out, "\n%s:\n", heading);
        heading = NULL;
        fprintf(out, "  --%s", o->name);
        if (o->alias)
            fprintf(out, ", -%s", o->alias);
        if (o->value)
            fprintf(out, " %s", option_describe_value(o).text);
        if (o->default_text)
            fprintf(out, " (default: %s)", o->default_text);
        print_description(o->help, out);
    }
    if (c->id & COMMAND_SERVE)
        fputs("\nThe other flags of `vllm serve` are ignored with a notice, or refused with a reason.\n"
              "`glim manual markdown` lists them, and the defaults that differ from vLLM's.\n",
              out);
}
