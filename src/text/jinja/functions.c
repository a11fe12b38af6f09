/* Global functions, and the methods of dicts and loops. */
#include "base/common.h"
#include "text/jinja/builtins.h"

#include <time.h>

enum { MAX_RANGE = 100000 }; /* the sandbox's limit */

static const value *progression(run *r, int64_t start, int64_t step, size_t n_items)
{
    value *items = jinja_allocate(r, n_items, sizeof *items);
    for (size_t i = 0; i < n_items; i++)
        items[i] = INT(start + (__int128)i * step);
    return items;
}

/* Python's ranges cost nothing until they are used. Flash's template relies on that: for each message it
 * loops over a range of all later ones, and breaks at once. So ranges share one array of integers. */
static const value *naturals_below(run *r, size_t end)
{
    if (end > r->n_naturals) {
        r->n_naturals = MAX(end, 2 * r->n_naturals);
        r->naturals = progression(r, 0, 1, r->n_naturals);
    }
    return r->naturals;
}

static value range(run *r, const value *arg)
{
    bool has_start = arg[1].kind != VALUE_ABSENT;
    int64_t start = has_start ? jinja_as_int(r, arg[0]) : 0, stop = jinja_as_int(r, arg[has_start]);
    int64_t step = arg[2].kind != VALUE_ABSENT ? jinja_as_int(r, arg[2]) : 1;
    if (step == 0)
        jinja_raise(r, "a range's step cannot be zero");
    __int128 count = ((__int128)stop - start + step - (step > 0 ? 1 : -1)) / step;
    if (count > MAX_RANGE)
        jinja_raise(r, "a range has more than %d items", MAX_RANGE);
    size_t n_items = count > 0 ? (size_t)count : 0;
    bool is_shared = n_items > 0 && step == 1 && start >= 0 && stop <= MAX_RANGE;
    const value *items =
        is_shared ? naturals_below(r, (size_t)stop) + start : progression(r, start, step, n_items);
    return (value){.kind = VALUE_LIST, .sequence = {items, n_items}};
}

static void set_all(run *r, dict *to, const dict *from)
{
    for (size_t i = 0; i < from->count; i++)
        jinja_dict_set(r, to, from->entries[i].key, from->entries[i].value);
}

static value make_dict(run *r, const value *arg)
{
    if (arg[0].sequence.count == 0)
        return arg[1];
    if (arg[0].sequence.count > 1)
        jinja_raise(r, "a dict takes at most one positional argument");
    value result = jinja_new_dict(r, VALUE_DICT);
    set_all(r, result.dict, jinja_as_dict(r, arg[0].sequence.items[0]));
    set_all(r, result.dict, arg[1].dict);
    return result;
}

static value make_namespace(run *r, const value *arg)
{
    return (value){.kind = VALUE_NAMESPACE, .dict = make_dict(r, arg).dict};
}

static value raise_exception(run *r, const value *arg)
{
    span message = jinja_str(r, arg[0]);
    jinja_raise(r, "%.*s", (int)message.length, message.data);
}

static value strftime_now(run *r, const value *arg)
{
    span format = jinja_copy(r, jinja_as_string(r, arg[0]));
    time_t now = time(NULL);
    struct tm local;
    char text[1024];
    size_t length = strftime(text, sizeof text, format.data, localtime_r(&now, &local));
    if (length == 0 && format.length > 0)
        jinja_raise(r, "the formatted time is too long");
    return STRING(jinja_copy_as(r, (span){text, length}, jinja_origin(r, format)));
}

const builtin jinja_globals[] = {
    {"dict", make_dict, 0, {"*", "**"}},
    {"namespace", make_namespace, 0, {"*", "**"}},
    {"raise_exception", raise_exception, 1, {"message"}},
    {"range", range, 1, {"start", "stop", "step"}},
    {"strftime_now", strftime_now, 1, {"format"}},
    {0},
};

static value get(run *r, const value *arg)
{
    const value *found = jinja_dict_find(r, arg[0].dict, arg[1]);
    return found ? *found : arg[2].kind != VALUE_ABSENT ? arg[2] : NONE;
}

value jinja_dict_items(run *r, const value *arg)
{
    const dict *d = jinja_as_dict(r, arg[0]);
    list_builder pairs = {0};
    for (size_t i = 0; i < d->count; i++)
        jinja_push(r, &pairs, jinja_pair(r, d->entries[i].key, d->entries[i].value));
    return jinja_finish_list(pairs, VALUE_LIST);
}

static value keys(run *r, const value *arg)
{
    return (value){.kind = VALUE_LIST, .sequence = jinja_items(r, arg[0])};
}

static value values(run *r, const value *arg)
{
    list_builder list = {0};
    for (size_t i = 0; i < arg[0].dict->count; i++)
        jinja_push(r, &list, arg[0].dict->entries[i].value);
    return jinja_finish_list(list, VALUE_LIST);
}

const builtin jinja_dict_methods[] = {
    {"get", get, 2, {"self", "key", "default"}},
    {"items", jinja_dict_items, 1, {"self"}},
    {"keys", keys, 1, {"self"}},
    {"values", values, 1, {"self"}},
    {0},
};

static value cycle(run *r, const value *arg)
{
    sequence choices = arg[1].sequence;
    if (choices.count == 0)
        jinja_raise(r, "'cycle' needs an argument");
    return choices.items[arg[0].loop->index % choices.count];
}

const builtin jinja_loop_methods[] = {
    {"cycle", cycle, 1, {"self", "*"}},
    {0},
};
