#include "text/grammar/regex/char_set.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum {
    FIRST_SURROGATE = 0xD800,
    LAST_SURROGATE = 0xDFFF,
    LAST_CASED_LETTER = 0x1E943,
    LAST_DIGIT = 0x1FFFF,
};

static int compare_ranges(const void *a, const void *b)
{
    return ((const char_range *)a)->first - ((const char_range *)b)->first;
}

/* The range must not start before the last one of the set does. */
static void extend(workspace *w, char_set *set, char_range range)
{
    if (range.first > range.last)
        return;
    if (set->count > 0 && range.first <= set->items[set->count - 1].last + 1)
        set->items[set->count - 1].last = MAX(set->items[set->count - 1].last, range.last);
    else
        LIST_APPEND(w, *set, range);
}

static void extend_without_surrogates(workspace *w, char_set *set, char_range range)
{
    if (set->count == 0 || set->items[set->count - 1].first < FIRST_SURROGATE)
        extend(w, set, (char_range){range.first, MIN(range.last, FIRST_SURROGATE - 1)});
    extend(w, set, (char_range){MAX(range.first, LAST_SURROGATE + 1), range.last});
}

char_set char_set_of(workspace *w, const char_range *ranges, size_t n_ranges)
{
    char_range *sorted = workspace_copy(w, ranges, n_ranges * sizeof *ranges);
    qsort(sorted, n_ranges, sizeof *sorted, compare_ranges);
    char_set set = {0};
    for (size_t i = 0; i < n_ranges; i++)
        extend_without_surrogates(w, &set, sorted[i]);
    return set;
}

char_set char_set_complement(workspace *w, char_set set)
{
    char_set rest = {0};
    for (int32_t i = 0; i <= set.count; i++) {
        char_range gap = {
            .first = i > 0 ? set.items[i - 1].last + 1 : 0,
            .last = i < set.count ? set.items[i].first - 1 : MAX_CHARACTER,
        };
        extend_without_surrogates(w, &rest, gap);
    }
    return rest;
}

char_set char_set_union(workspace *w, char_set a, char_set b)
{
    char_set both = {0};
    for (int32_t i = 0, j = 0; i < a.count || j < b.count;) {
        bool is_from_a = j == b.count || (i < a.count && a.items[i].first < b.items[j].first);
        extend(w, &both, is_from_a ? a.items[i++] : b.items[j++]);
    }
    return both;
}

char_set char_set_intersection(workspace *w, char_set a, char_set b)
{
    char_set shared = {0};
    for (int32_t i = 0, j = 0; i < a.count && j < b.count;) {
        char_range x = a.items[i], y = b.items[j];
        extend(w, &shared, (char_range){MAX(x.first, y.first), MIN(x.last, y.last)});
        i += x.last <= y.last;
        j += y.last <= x.last;
    }
    return shared;
}

bool char_set_has(char_set set, int32_t character)
{
    int32_t low = 0, high = set.count;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (set.items[middle].last < character)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set.count && set.items[low].first <= character;
}

char_set char_set_fold_case(workspace *w, char_set set)
{
    char_set added = {0};
    for (int32_t i = 0; i < set.count; i++) {
        int32_t last = MIN(set.items[i].last, LAST_CASED_LETTER);
        for (int32_t c = set.items[i].first; c <= last && workspace_spend(w, 2); c++) {
            int32_t cases[] = {utf8proc_tolower(c), utf8proc_toupper(c)};
            for (size_t j = 0; j < COUNT_OF(cases); j++)
                if (cases[j] != c && !char_set_has(set, cases[j]))
                    LIST_APPEND(w, added, {cases[j], cases[j]});
        }
    }
    return char_set_union(w, set, char_set_of(w, added.items, (size_t)added.count));
}

char_set char_set_of_category(workspace *w, span name)
{
    char_set set = {0};
    if (name.length < 1 || name.length > 2)
        return set;
    /* Every \d asks for the digits, so the planes that have none are not searched. */
    int32_t last = span_equal(name, span_of("Nd")) ? LAST_DIGIT : MAX_CHARACTER;
    for (int32_t c = 0; c <= last && workspace_spend(w, 1); c++) {
        const char *category = utf8proc_category_string(c);
        if (category[0] == name.data[0] && (name.length == 1 || category[1] == name.data[1]))
            extend_without_surrogates(w, &set, (char_range){c, c});
    }
    return set;
}
