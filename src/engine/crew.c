#include "engine/crew.h"

static void consign(const loaded_model *model, crew_command command, span payload)
{
    const consignment *goods = (const consignment *)payload.data;
    device *dev = dispatcher_device(model->ops);
    device_event *ready = device_event_create(dev);
    device_event_record(dev, ready);
    (command == CREW_OFFER ? courier_offer : courier_fetch)(model->courier, goods,
                                                            (const int32_t *)(goods + 1), ready);
}

static bool come_to_rest(const loaded_model *model, error *err)
{
    char all[MAX_RANKS];
    return device_wait(dispatcher_device(model->ops), err) &&
           cluster_share(model->site.ranks, "", 1, all, err);
}

static bool carry_out(const loaded_model *model, crew_command command, span payload, buffer *answer,
                      error *err)
{
    switch (command) {
    case CREW_FORWARD: {
        order o = order_read(payload);
        runner_launch_forward(model->runner, &o);
        return true;
    }
    case CREW_CHOOSE:
        runner_launch_choices(model->runner, payload);
        return true;
    case CREW_COLLECT:
        return runner_collect(model->runner, answer, err);
    case CREW_READ_DRAFTS:
        return runner_read_drafts(model->runner, answer, err);
    case CREW_COPY:
        runner_copy_state(model->runner, (const state_copy *)payload.data,
                          (int32_t)(payload.length / sizeof(state_copy)));
        return true;
    case CREW_OFFER:
    case CREW_FETCH:
        consign(model, command, payload);
        return true;
    case CREW_DISMISS:
        return come_to_rest(model, err);
    }
    die("there is no command %d", command);
}

static void obey(const loaded_model *model, crew_command command, span payload, buffer *answer)
{
    error err;
    if (carry_out(model, command, payload, answer, &err))
        return;
    error_prefix(&err, "the device has failed");
    cluster_fail(model->site.ranks, err.message);
}

static bool is_healthy(const loaded_model *model)
{
    error cause;
    return cluster_is_healthy(model->site.ranks, &cause);
}

/* A share that runs alone has a group, but no other ranks. */
static void tell_ranks(const loaded_model *model, int32_t first, int32_t count, crew_command command,
                       span payload, buffer *answer)
{
    for (int32_t rank = MIN(first + count, cluster_size(model->site.ranks)) - 1;
         rank >= first && is_healthy(model); rank--) {
        if (rank == LEADER)
            obey(model, command, payload, answer);
        else
            cluster_send(model->site.ranks, rank, command, payload);
    }
}

void crew_tell(const loaded_model *model, int32_t group, crew_command command, span payload)
{
    int32_t size = model->config.rank.group_size;
    tell_ranks(model, group * size, size, command, payload, NULL);
    /* A reader may call on any of them as soon as the ticket is out. */
    buffer receipt = {0};
    for (int32_t rank = MAX(group * size, 1), kind;
         command == CREW_OFFER && rank < (group + 1) * size && is_healthy(model); rank++)
        cluster_receive(model->site.ranks, rank, &kind, &receipt);
    buffer_free(&receipt);
}

bool crew_ask(const loaded_model *model, int32_t group, crew_command command, buffer *answer)
{
    int32_t size = model->config.rank.group_size, first = group * size, kind = 0;
    buffer_truncate(answer, 0);
    tell_ranks(model, first, size, command, span_of(""), answer);
    if (first != LEADER && is_healthy(model))
        cluster_receive(model->site.ranks, first, &kind, answer);
    return is_healthy(model);
}

void crew_dismiss(const loaded_model *model)
{
    tell_ranks(model, LEADER, MAX_RANKS, CREW_DISMISS, span_of(""), NULL);
}

void crew_follow(const loaded_model *model)
{
    cluster *ranks = model->site.ranks;
    buffer payload = {0}, answer = {0};
    for (int32_t command = 0;
         command != CREW_DISMISS && cluster_receive(ranks, LEADER, &command, &payload);) {
        buffer_truncate(&answer, 0);
        obey(model, (crew_command)command, buffer_span(&payload), &answer);
        if (command == CREW_OFFER || (answer.length > 0 && model->config.rank.index == 0))
            cluster_send(ranks, LEADER, command, buffer_span(&answer));
    }
    buffer_free(&payload);
    buffer_free(&answer);
}
