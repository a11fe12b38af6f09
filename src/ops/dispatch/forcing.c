/* Narrows a dispatcher's kernels to those that `--kernels` names. */
#include "base/buffer.h"
#include "ops/dispatch/internal.h"

#include <stdlib.h>
#include <string.h>

/* How specifically the list names a candidate. Each operation keeps its most specifically named ones. */
typedef enum { NOT_NAMED, NAMED_ALONE, NAMED_WITH_OPERATION } naming;

static bool is_called(const kernel *k, span name)
{
    return span_equal(name, span_of(k->name)) || span_equal(name, (span){k->name, strcspn(k->name, "/")});
}

/* Returns N_OPS, with an error, if no operation has that name. */
static op_id find_op(span name, error *err)
{
    buffer known = {0};
    op_id op = 0;
    for (; op < N_OPS && !span_equal(name, span_of(op_name(op))); op++)
        buffer_printf(&known, "%s%s", op > 0 ? ", " : "", op_name(op));
    if (op == N_OPS)
        fail(err, "there is no operation '%.*s'; there are %s", (int)name.length, name.data, known.data);
    buffer_free(&known);
    return op;
}

static bool refuse_name(const candidate_table *table, const char *device_name, span name, int32_t first,
                        int32_t end, error *err)
{
    buffer known = {0};
    for (int32_t i = first; i < end; i++) {
        const char *offered = table->candidates[i].kernel->name;
        int32_t earlier = first;
        while (strcmp(table->candidates[earlier].kernel->name, offered) != 0)
            earlier++;
        if (earlier == i)
            buffer_printf(&known, "%s%s", i > first ? ", " : "", offered);
    }
    fail(err, "%s has no kernel or tier '%.*s'; it has %s", device_name, (int)name.length, name.data,
         known.length > 0 ? known.data : "none");
    buffer_free(&known);
    return false;
}

static bool read_choice(const candidate_table *table, const char *device_name, span item, naming *namings,
                        error *err)
{
    const char *equals = memchr(item.data, '=', item.length);
    span name = item;
    int32_t first = 0, end = table->first[N_OPS];
    if (equals) {
        op_id op = find_op((span){item.data, (size_t)(equals - item.data)}, err);
        if (op == N_OPS)
            return false;
        name = (span){equals + 1, item.length - (size_t)(equals + 1 - item.data)};
        first = table->first[op];
        end = table->first[op + 1];
    }
    bool is_known = false;
    for (int32_t i = first; i < end; i++) {
        if (is_called(table->candidates[i].kernel, name)) {
            namings[i] = equals ? NAMED_WITH_OPERATION : MAX(namings[i], NAMED_ALONE);
            is_known = true;
        }
    }
    return is_known || refuse_name(table, device_name, name, first, end, err);
}

static naming closest_naming(const candidate_table *table, op_id op, const naming *namings)
{
    naming closest = NOT_NAMED;
    for (int32_t i = table->first[op]; i < table->first[op + 1]; i++)
        closest = MAX(closest, namings[i]);
    return closest;
}

static void drop_unnamed(candidate_table *table, const naming *namings)
{
    naming closest[N_OPS];
    for (op_id op = 0; op < N_OPS; op++)
        closest[op] = closest_naming(table, op, namings);
    /* Forcing a part of the fused `moe` must exclude the fusion, which would otherwise run in its place. */
    static const op_id moe_parts[] = {OP_LINEAR, OP_ROUTE, OP_MLP, OP_EXPERTS};
    for (size_t i = 0; i < COUNT_OF(moe_parts); i++)
        closest[OP_MOE] = MAX(closest[OP_MOE], closest[moe_parts[i]]);

    int32_t n_kept = 0;
    for (int op = 0; op < N_OPS; op++) {
        int32_t first = table->first[op], end = table->first[op + 1];
        table->is_forced[op] = closest[op] != NOT_NAMED;
        table->first[op] = n_kept;
        for (int32_t i = first; i < end; i++)
            if (namings[i] == closest[op])
                table->candidates[n_kept++] = table->candidates[i];
    }
    table->first[N_OPS] = n_kept;
}

bool dispatcher_force(dispatcher *d, const char *choices, error *err)
{
    candidate_table *table = &d->table;
    const char *device_name = d->context.device->name;
    naming *namings = xcalloc(table->first[N_OPS], sizeof *namings);
    span item;
    bool ok;
    do {
        item = (span){choices, strcspn(choices, ",")};
        ok = read_choice(table, device_name, item, namings, err);
        choices += item.length + 1;
    } while (ok && item.data[item.length] == ',');
    if (ok)
        drop_unnamed(table, namings);
    free(namings);
    return ok || error_prefix(err, "forcing '%.*s'", (int)item.length, item.data);
}
