#include "chat/effort.h"

static const char *const names[N_EFFORTS] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

effort_level effort_from_name(span name)
{
    int level = 0;
    while (level < N_EFFORTS && !span_equal(name, span_of(names[level])))
        level++;
    return (effort_level)level;
}

const char *effort_name(effort_level level)
{
    return names[level];
}

effort_level effort_for_template(const effort_support *support, effort_level asked)
{
    for (int level = (int)asked; level < N_EFFORTS; level++)
        if (support->is_known[level])
            return (effort_level)level;
    /* Above its known levels a template has its default, unless it refuses unknown words. */
    for (int level = (int)asked; level >= 0; level--)
        if (support->is_accepted[level])
            return (effort_level)level;
    return asked;
}
