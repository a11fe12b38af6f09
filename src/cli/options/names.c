/* Finds the row of the options table for a name that the user typed. */
#include "base/common.h"
#include "cli/options/table.h"

#include <string.h>

enum { MAX_NAME_BYTES = 64, MAX_SUGGESTION_DISTANCE = 3 };

const option *option_named(const command *c, const char *name)
{
    for (size_t i = 0; i < option_count_all(); i++)
        if ((option_at(i)->commands & c->id) && strcmp(option_at(i)->name, name) == 0)
            return option_at(i);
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
    for (size_t i = 0; i < option_count_all(); i++) {
        const option *o = option_at(i);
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

/* The switch that "enable-X" means if its name is "disable-X", and the reverse. */
static const option *find_inverse(const command *c, const char *name)
{
    static const char *const prefixes[] = {"enable-", "disable-"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) != 0)
            continue;
        char inverse[2 * MAX_NAME_BYTES];
        snprintf(inverse, sizeof inverse, "%s%s", prefixes[1 - i], name + strlen(prefixes[i]));
        const option *found = option_named(c, inverse);
        return found && option_is_switch(found) ? found : NULL;
    }
    return NULL;
}

/* Finds the one option whose name starts so, and lists all of them in `matches`. If `is_negated`, only
 * switches count. A flag that glim does not honour never makes an honoured one's prefix ambiguous. */
static const option *find_by_prefix(const command *c, const char *prefix, bool is_negated, buffer *matches)
{
    const option *found = NULL;
    size_t n_found = 0;
    for (size_t i = 0; *prefix && i < option_count_all() && !(i == option_count && n_found > 0); i++) {
        const option *o = option_at(i);
        if ((o->commands & c->id) && (!is_negated || option_is_switch(o)) &&
            strncmp(o->name, prefix, strlen(prefix)) == 0) {
            buffer_printf(matches, "%s--%s%s", n_found++ ? ", " : "", is_negated ? "no-" : "", o->name);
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
    const char *plain = *is_negated ? dashed + 3 : dashed;
    const option *found = option_named(c, plain);
    if (found && (!*is_negated || option_is_switch(found)))
        return found;
    found = find_inverse(c, plain);
    if (found) {
        *is_negated = !*is_negated;
        return found;
    }
    buffer matches = {0};
    found = find_by_prefix(c, plain, *is_negated, &matches);
    if (!found && matches.length > 0)
        fail(err, "--%s could be any of %s", dashed, matches.data);
    else if (!found)
        refuse_unknown(c, dashed, *is_negated, err);
    buffer_free(&matches);
    return found;
}

const option *option_find_alias(const command *c, span alias, error *err)
{
    for (size_t i = 0; i < option_count_all(); i++) {
        const option *o = option_at(i);
        if ((o->commands & c->id) && o->alias && span_equal(alias, span_of(o->alias)))
            return o;
    }
    fail(err, "unknown option -%.*s; `glim %s --help` lists the options", (int)alias.length, alias.data,
         c->name);
    return NULL;
}
