#include "engine/worker/executor.h"

/* A message's kind holds its command in the low bits, and its reply above them. */
enum { COMMAND_BITS = 8 };
/* The kinds of a follower's messages. */
enum { MESSAGE_REPLY, MESSAGE_RECEIPT, MESSAGE_GOODBYE };

static bool is_pipelined(const worker *w)
{
    return w->config.parallel.pp_size > 1;
}

/* The first rank of the last stage replies for its replica. This is its index there. */
static int32_t speaker_of(const worker *w)
{
    return parallel_replica_size(&w->config.parallel) - w->config.parallel.tp_size;
}

/* These ranks send a step_output without its results: the rest of the last stage for its digest, and the
 * first rank of each other stage for its statistics. */
static bool sends_summaries(const worker *w, int32_t index)
{
    return index > speaker_of(w) || (index < speaker_of(w) && index % w->config.parallel.tp_size == 0);
}

/* ---- On every rank ---- */

static void start_transfer(const worker *w, executor_command command, span payload)
{
    const kv_transfer *transfer = (const kv_transfer *)payload.data;
    device *dev = dispatcher_device(w->ops);
    device_event *ready = device_event_create(dev);
    device_event_record(dev, ready);
    (command == EXECUTOR_OFFER ? kv_connector_offer : kv_connector_fetch)(
        w->kv_connector, transfer, (const int32_t *)(transfer + 1), ready);
}

static void start_tier_transfer(const worker *w, const tier_transfer *transfer)
{
    device *dev = dispatcher_device(w->ops);
    device_event *ready = NULL;
    if (transfer->route == DEVICE_TO_HOST || transfer->route == HOST_TO_DEVICE) {
        ready = device_event_create(dev);
        device_event_record(dev, ready);
    }
    kv_offloader_submit(w->offloader, transfer, ready);
}

static bool wait_for_all_devices(const worker *w, error *err)
{
    char all[MAX_RANKS];
    return device_wait(dispatcher_device(w->ops), err) && cluster_all_gather(w->site.ranks, "", 1, all, err);
}

static bool run_command(const worker *w, executor_command command, span payload, error *err)
{
    switch (command) {
    case EXECUTOR_STEP: {
        step_message message = step_message_read(payload);
        runner_launch_step(w->runner, &message);
        return true;
    }
    case EXECUTOR_SAMPLE:
        if (config_is_last_stage(&w->config))
            runner_launch_sampling(w->runner, payload);
        return true;
    case EXECUTOR_COMMIT:
        runner_commit_oldest(w->runner, (const int32_t *)payload.data,
                             (int32_t)(payload.length / sizeof(int32_t)));
        return true;
    case EXECUTOR_REPLY_ONLY:
        return true;
    case EXECUTOR_COPY:
        runner_copy_state(w->runner, (const state_copy *)payload.data,
                          (int32_t)(payload.length / sizeof(state_copy)));
        return true;
    case EXECUTOR_TIER_TRANSFER:
        start_tier_transfer(w, (const tier_transfer *)payload.data);
        return true;
    case EXECUTOR_OFFER:
    case EXECUTOR_FETCH:
        start_transfer(w, command, payload);
        return true;
    case EXECUTOR_KV_PRESSURE:
        kv_connector_set_pressure(w->kv_connector, *(const kv_pressure *)payload.data);
        return true;
    case EXECUTOR_SHUT_DOWN:
        return wait_for_all_devices(w, err);
    }
    die("there is no command %d", command);
}

static bool make_reply(const worker *w, executor_reply reply, buffer *answer, error *err)
{
    if (reply == REPLY_NONE)
        return true;
    buffer_truncate(answer, 0);
    if (reply == REPLY_DISK_BLOCKS) {
        kv_offloader_list_disk(w->offloader, answer);
        return true;
    }
    if (!config_is_last_stage(&w->config)) {
        step_output stats = runner_read_stats(w->runner);
        buffer_append(answer, &stats, sizeof stats);
        return true;
    }
    return (reply == REPLY_DRAFTS ? runner_read_drafts : runner_collect)(w->runner, answer, err);
}

static void execute(const worker *w, executor_command command, span payload, executor_reply reply,
                    buffer *answer)
{
    error err;
    if (run_command(w, command, payload, &err) && make_reply(w, reply, answer, &err))
        return;
    error_prefix(&err, "the device has failed");
    cluster_fail(w->site.ranks, err.message);
}

static void send_reply(const worker *w, executor_reply reply, span answer)
{
    int32_t index = parallel_rank_in_replica(&w->config.parallel);
    if (reply != REPLY_NONE && index == speaker_of(w))
        cluster_send(w->site.ranks, LEADER, MESSAGE_REPLY, answer);
    else if (reply == REPLY_STEP_OUTPUT && sends_summaries(w, index))
        cluster_send(w->site.ranks, LEADER, MESSAGE_REPLY, (span){answer.data, sizeof(step_output)});
}

void executor_follow(const worker *w)
{
    cluster *ranks = w->site.ranks;
    buffer payload = {0}, answer = {0};
    /* A stage gets each command long before its turn, and must not keep the leader waiting until then. */
    if (is_pipelined(w))
        cluster_open_mailbox(ranks, LEADER, (mailbox_options){.last_kind = EXECUTOR_SHUT_DOWN});
    for (executor_command command = EXECUTOR_STEP; command != EXECUTOR_SHUT_DOWN;) {
        int32_t kind = ANY_MESSAGE;
        if (!cluster_take_message(ranks, LEADER, &kind, &payload))
            break;
        command = (executor_command)(kind & ((1 << COMMAND_BITS) - 1));
        executor_reply reply = (executor_reply)(kind >> COMMAND_BITS);
        if (command == EXECUTOR_SHUT_DOWN && is_pipelined(w)) {
            cluster_close_mailbox(ranks, LEADER);
            cluster_send(ranks, LEADER, MESSAGE_GOODBYE, span_of(""));
        }
        execute(w, command, buffer_span(&payload), reply, &answer);
        send_reply(w, reply, buffer_span(&answer));
        if (command == EXECUTOR_OFFER)
            cluster_send(ranks, LEADER, MESSAGE_RECEIPT, span_of(""));
    }
    buffer_free(&payload);
    buffer_free(&answer);
}

/* ---- On the leader ---- */

static bool is_healthy(const worker *w)
{
    error cause;
    return cluster_is_healthy(w->site.ranks, &cause);
}

/* A replica has only its first rank where one rank's shard is benchmarked alone. */
static index_range ranks_of(const worker *w, int32_t dp_rank)
{
    int32_t size = parallel_replica_size(&w->config.parallel);
    return (index_range){dp_rank * size, MIN((dp_rank + 1) * size, cluster_size(w->site.ranks))};
}

void executor_expect_replies(const worker *w, int32_t dp_rank, void (*on_reply)(void *user), void *user)
{
    index_range ranks = ranks_of(w, dp_rank);
    for (int32_t rank = MAX(ranks.first, 1); rank < ranks.end; rank++)
        cluster_open_mailbox(
            w->site.ranks, rank,
            (mailbox_options){.last_kind = MESSAGE_GOODBYE, .on_change = on_reply, .user = user});
}

void executor_request(const worker *w, int32_t dp_rank, executor_command command, span payload,
                      executor_reply reply, buffer *answer)
{
    index_range ranks = ranks_of(w, dp_rank);
    for (int32_t rank = ranks.end - 1; rank >= ranks.first && is_healthy(w); rank--) {
        bool is_last_stage = rank >= ranks.first + speaker_of(w);
        span needed = command == EXECUTOR_SAMPLE && !is_last_stage ? span_of("") : payload;
        if (command == EXECUTOR_COMMIT && is_last_stage)
            continue;
        if (rank == LEADER)
            execute(w, command, needed, is_last_stage ? reply : REPLY_NONE, answer);
        else
            cluster_send(w->site.ranks, rank, (int32_t)(command | reply << COMMAND_BITS), needed);
    }
}

static bool take_message(const worker *w, int32_t rank, int32_t kind, buffer *payload)
{
    return is_healthy(w) && cluster_take_message(w->site.ranks, rank, &kind, payload);
}

static void add_stats(step_output *total, const step_output *stage)
{
    total->n_encoded_images += stage->n_encoded_images;
    total->experts.n_uses += stage->experts.n_uses;
    total->experts.n_misses += stage->experts.n_misses;
    total->experts.n_swaps += stage->experts.n_swaps;
}

/* Each tensor-parallel rank samples for itself, and feeds its own tokens to its next step. Ranks that have
 * diverged would go on adding up partial results of different texts. */
static void fail_on_divergence(const worker *w, int32_t rank, int32_t speaker)
{
    error cause;
    fail(&cause,
         "ranks %d and %d have sampled different tokens in one step, which points to a faulty GPU or link; "
         "`glim selftest` with the same layout tests them",
         speaker, rank);
    cluster_fail(w->site.ranks, cause.message);
}

static void merge_summaries(const worker *w, index_range ranks, step_output *output)
{
    int32_t speaker = ranks.first + speaker_of(w);
    buffer received = {0};
    for (int32_t rank = ranks.first; rank < ranks.end; rank++) {
        if (!sends_summaries(w, rank - ranks.first))
            continue;
        if (rank != LEADER && !take_message(w, rank, MESSAGE_REPLY, &received))
            break;
        step_output summary =
            rank == LEADER ? runner_read_stats(w->runner) : *(const step_output *)received.data;
        if (rank < speaker)
            add_stats(output, &summary);
        else if (summary.digest != output->digest)
            fail_on_divergence(w, rank, speaker);
    }
    buffer_free(&received);
}

bool executor_has_reply(const worker *w, int32_t dp_rank)
{
    return !is_healthy(w) ||
           cluster_has_message(w->site.ranks, ranks_of(w, dp_rank).first + speaker_of(w), MESSAGE_REPLY);
}

bool executor_await(const worker *w, int32_t dp_rank, executor_reply reply, buffer *answer)
{
    index_range ranks = ranks_of(w, dp_rank);
    int32_t speaker = ranks.first + speaker_of(w);
    if (speaker != LEADER)
        take_message(w, speaker, MESSAGE_REPLY, answer);
    if (reply == REPLY_STEP_OUTPUT && is_healthy(w))
        merge_summaries(w, ranks, (step_output *)answer->data);
    return is_healthy(w);
}

void executor_send(const worker *w, int32_t dp_rank, executor_command command, span payload)
{
    executor_request(w, dp_rank, command, payload, REPLY_NONE, NULL);
}

bool executor_has_receipts(const worker *w, int32_t dp_rank)
{
    index_range ranks = ranks_of(w, dp_rank);
    bool has_all = true;
    for (int32_t rank = MAX(ranks.first, 1); rank < ranks.end; rank++)
        has_all &= cluster_has_message(w->site.ranks, rank, MESSAGE_RECEIPT);
    return has_all && is_healthy(w);
}

void executor_await_receipts(const worker *w, int32_t dp_rank)
{
    index_range ranks = ranks_of(w, dp_rank);
    buffer receipt = {0};
    for (int32_t rank = MAX(ranks.first, 1); rank < ranks.end; rank++)
        take_message(w, rank, MESSAGE_RECEIPT, &receipt);
    buffer_free(&receipt);
}

void executor_shut_down(const worker *w)
{
    cluster *ranks = w->site.ranks;
    for (int32_t rank = 1; rank < cluster_size(ranks) && is_healthy(w); rank++)
        cluster_send(ranks, rank, EXECUTOR_SHUT_DOWN, span_of(""));
    for (int32_t rank = 1; rank < cluster_size(ranks); rank++)
        cluster_close_mailbox(ranks, rank);
    if (is_healthy(w))
        execute(w, EXECUTOR_SHUT_DOWN, span_of(""), REPLY_NONE, NULL);
}
