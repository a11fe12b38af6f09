#include "cluster/link_check.h"

#include <stdlib.h>

/* The sizes of all ranks' parts together. The first is about that of a decode step, and the others are large
 * enough for NCCL to choose as it does in prefill. */
enum {
    SMALL_BYTES = 16 << 10,
    WARMING_BYTES = 8 << 20,
    TIMED_BYTES = 64 << 20,
    TIMED_BYTES_ON_CPU = 1 << 20
};
enum { N_TIMED_RUNS = 10 };

static const char *const KIND_NAMES[] = {
    [COLLECTIVE_ALL_REDUCE] = "all-reduce", [COLLECTIVE_REDUCE_SCATTER] = "reduce-scatter",
    [COLLECTIVE_ALL_GATHER] = "all-gather", [COLLECTIVE_ALL_TO_ALL] = "all-to-all",
    [COLLECTIVE_SEND_NEXT] = "send",
};

typedef struct {
    checked_link link;
    const rank_context *context;
    device *dev;
    float *in, *out; /* on the device */
    float *on_host;
    token_range parts[MAX_RANKS]; /* one row for each rank */
} link_tester;

/* One collective, at one size. */
typedef struct {
    collective_kind kind;
    int64_t part_values; /* the input has one such part for each rank */
    int32_t sender;      /* of a send: the only rank that sends */
} link_case;

/* Small integers have exact sums in any order. */
static float input_of(int64_t rank, int64_t index)
{
    return (float)(index % 251 + rank * (index % 3 + 1));
}

static float sum_of_inputs(int64_t n_ranks, int64_t index)
{
    int64_t sum_of_ranks = n_ranks * (n_ranks - 1) / 2;
    return (float)(n_ranks * (index % 251) + sum_of_ranks * (index % 3 + 1));
}

static float expected_output(const communicator *comm, link_case c, int64_t index)
{
    int64_t own_start = comm->rank * c.part_values;
    switch (c.kind) {
    case COLLECTIVE_ALL_REDUCE:
        return sum_of_inputs(comm->n_ranks, index);
    case COLLECTIVE_REDUCE_SCATTER:
        return sum_of_inputs(comm->n_ranks, own_start + index);
    case COLLECTIVE_ALL_GATHER:
        return input_of(index / c.part_values, index % c.part_values);
    case COLLECTIVE_ALL_TO_ALL:
        return input_of(index / c.part_values, own_start + index % c.part_values);
    default:
        return input_of(c.sender, index);
    }
}

static int64_t count_outputs(const communicator *comm, link_case c)
{
    if (c.kind == COLLECTIVE_SEND_NEXT && comm->rank != c.sender + 1)
        return 0;
    return c.part_values * (c.kind == COLLECTIVE_REDUCE_SCATTER ? 1 : comm->n_ranks);
}

static void queue_case(const link_tester *t, link_case c)
{
    communicator *comm = t->link.comm;
    bool is_whole = c.kind == COLLECTIVE_ALL_REDUCE || c.kind == COLLECTIVE_SEND_NEXT;
    collective call = {.kind = c.kind,
                       .type = DTYPE_F32,
                       .in = t->in,
                       .out = t->out,
                       .n_bytes = (size_t)(c.part_values * (is_whole ? comm->n_ranks : 1)) * sizeof(float),
                       .sent = t->parts,
                       .received = t->parts};
    if (c.kind == COLLECTIVE_SEND_NEXT && comm->rank == c.sender + 1)
        call.kind = COLLECTIVE_RECEIVE_PREVIOUS;
    if (call.kind != COLLECTIVE_SEND_NEXT || comm->rank == c.sender)
        comm->run(comm, &call, 1, device_stream(t->dev));
}

static bool check_case(const link_tester *t, link_case c, error *err)
{
    int64_t n_outputs = count_outputs(t->link.comm, c);
    device_set_bytes(t->dev, t->out, 0xFF, (size_t)n_outputs * sizeof(float));
    queue_case(t, c);
    device_download(t->dev, t->on_host, t->out, (size_t)n_outputs * sizeof(float));
    if (!device_wait(t->dev, err) || !cluster_is_healthy(t->context->ranks, err))
        return false;
    for (int64_t i = 0; i < n_outputs; i++)
        if (t->on_host[i] != expected_output(t->link.comm, c, i))
            return fail(
                err,
                "a test %s among the ranks of %s gives wrong values on rank %d; a GPU or a link is faulty, "
                "or peer-to-peer access is misconfigured, which NCCL_P2P_DISABLE=1 would show",
                KIND_NAMES[c.kind], t->link.name, cluster_rank(t->context->ranks));
    return true;
}

/* Raises *slowest to the time that one run takes on any rank. */
static bool time_case(const link_tester *t, link_case c, double *slowest, error *err)
{
    double seconds = 0;
    if (!cluster_max(t->context->ranks, &seconds, err)) /* so that all ranks start together */
        return false;
    double start = monotonic_seconds();
    for (int32_t i = 0; i < N_TIMED_RUNS; i++)
        queue_case(t, c);
    if (!device_wait(t->dev, err))
        return false;
    *slowest = MAX(*slowest, (monotonic_seconds() - start) / N_TIMED_RUNS);
    return cluster_max(t->context->ranks, slowest, err);
}

/* A pipeline's links are tried one after the other. */
static bool try_collective(const link_tester *t, collective_kind kind, int64_t n_bytes, double *seconds,
                           error *err)
{
    int32_t n_ranks = t->link.comm->n_ranks;
    link_case c = {.kind = kind, .part_values = n_bytes / (int64_t)sizeof(float) / n_ranks};
    for (; c.sender < (t->link.is_pipeline ? n_ranks - 1 : 1); c.sender++)
        if (!check_case(t, c, err) || (t->context->times_links && !time_case(t, c, seconds, err)))
            return false;
    return true;
}

static bool try_all_collectives(const link_tester *t, int64_t large_bytes, buffer *report, error *err)
{
    for (collective_kind kind = 0; kind < COUNT_OF(KIND_NAMES); kind++) {
        if (t->link.is_pipeline != (kind == COLLECTIVE_SEND_NEXT))
            continue;
        double small_seconds = 0, large_seconds = 0;
        if (!try_collective(t, kind, SMALL_BYTES, &small_seconds, err) ||
            (large_bytes > SMALL_BYTES && !try_collective(t, kind, large_bytes, &large_seconds, err)))
            return false;
        if (t->context->times_links)
            buffer_printf(report, "%s %-15s %9.1f us for %d KiB, %7.2f GB/s for %d MiB\n", t->link.name,
                          KIND_NAMES[kind], 1e6 * small_seconds, SMALL_BYTES >> 10,
                          (double)large_bytes / large_seconds / 1e9, (int)(large_bytes >> 20));
    }
    return true;
}

bool link_check(checked_link link, const rank_context *context, device *dev, buffer *report, error *err)
{
    bool is_cpu = device_describe(dev)->kind == DEVICE_CPU;
    int64_t n_bytes = context->times_links ? (is_cpu ? TIMED_BYTES_ON_CPU : TIMED_BYTES)
                                           : (is_cpu ? SMALL_BYTES : WARMING_BYTES);
    int64_t n_values = n_bytes / (int64_t)sizeof(float);
    link_tester t = {
        .link = link, .context = context, .dev = dev, .in = device_alloc(dev, 2 * (size_t)n_bytes, err)};
    if (!t.in)
        return false;
    t.out = t.in + n_values;
    t.on_host = xmalloc((size_t)n_bytes);
    for (int32_t rank = 0; rank < link.comm->n_ranks; rank++)
        t.parts[rank] = (token_range){.first = rank, .count = 1};
    for (int64_t i = 0; i < n_values; i++)
        t.on_host[i] = input_of(link.comm->rank, i);
    device_upload(dev, t.in, t.on_host, (size_t)n_bytes);
    bool ok = try_all_collectives(&t, n_bytes, report, err);
    free(t.on_host);
    device_free(dev, t.in);
    return ok;
}
