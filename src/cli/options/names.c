/* Finds the row that a name means. */
#include "base/common.h"
#include "cli/options/table.h"

#include <string.h>

enum { MAX_NAME_BYTES = 64, MAX_SUGGESTION_DISTANCE = 3 };

const option *option_named(const command *c, const char *name)
{
    for (const option *o = option_table; o < option_table + option_count; o++)
        if ((o->commands & c->id) && strcmp(o->name, name) == 0)
            return o;
    return NULL;
}

/* Levenshtein's distance. `b` is shorter than MAX_NAME_BYTES. */
static size_t edit_distance(const char *a, const char *b)
{
    size_t row[MAX_NAME_BYTES], n = strlen(b);
    for (size_t j = 0; j <= n; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= n; j++) {
            size_t best = MIN(diagonal + (*a != b[j - 1]), 1 + MIN(row[j], row[j - 1]));
            diagonal = row[j];
            row[j] = best;
        }
    }
    return row[n];
}

static bool refuse_unknown(const command *c, const char *name, bool is_negated, error *err)
{
    const option *nearest = NULL;
    size_t least = MIN(MAX_SUGGESTION_DISTANCE, strlen(name) / 2) + 1;
    for (const option *o = option_table; o < option_table + option_count; o++) {
        size_t distance = edit_distance(o->name, is_negated ? name + 3 : name);
        if ((o->commands & c->id) && distance < least) {
            least = distance;
            nearest = o;
        }
    }
    if (nearest)
        return fail(err, "unknown option --%s; did you mean --%s%s?", name,
                    is_negated && option_is_switch(nearest) ? "no-" : "", nearest->name);
    return fail(err, "unknown option --%s; `glim %s --help` lists the options", name, c->name);
}

/* What the name means as it is or, if `is_negated`, after "no-". */
static const option *find(const command *c, const char *name, bool is_negated, buffer *rivals)
{
    const option *found = option_named(c, name);
    if (found && (!is_negated || option_is_switch(found)))
        return found;
    size_t n_found = 0;
    for (const option *o = option_table; o < option_table + option_count; o++) {
        if ((o->commands & c->id) && (!is_negated || option_is_switch(o)) && *name &&
            strncmp(o->name, name, strlen(name)) == 0) {
            buffer_printf(rivals, "%s--%s%s", n_found++ ? ", " : "", is_negated ? "no-" : "", o->name);
            found = o;
        }
    }
    return n_found == 1 ? found : NULL;
}

const option *option_find(const command *c, span name, bool *is_negated, error *err)
{
    char dashed[MAX_NAME_BYTES];
    snprintf(dashed, sizeof dashed, "%.*s", (int)MIN(name.length, sizeof dashed), name.data);
    for (char *underscore; (underscore = strchr(dashed, '_'));)
        *underscore = '-';
    *is_negated = strncmp(dashed, "no-", 3) == 0;
    buffer rivals = {0};
    const option *found = find(c, *is_negated ? dashed + 3 : dashed, *is_negated, &rivals);
    if (!found && rivals.length > 0)
        fail(err, "--%s could be any of %s", dashed, rivals.data);
    else if (!found)
        refuse_unknown(c, dashed, *is_negated, err);
    buffer_free(&rivals);
    return found;
}

const option *option_find_alias(const command *c, span alias, error *err)
{
    for (const option *o = option_table; o < option_table + option_count; o++)
        if ((o->commands & c->id) && o->alias && span_equal(alias, span_of(o->alias)))
            return o;
    fail(err, "unknown option -%.*s; `glim %s --help` lists the options", (int)alias.length, alias.data,
         c->name);
    return NULL;
}
