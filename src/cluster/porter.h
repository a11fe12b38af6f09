/* One thread's means of moving state, and both sides of the conversation that does it:
 *
 *   reader: a greeting that proves the ticket, and names the model and the prompt
 *   source: a refusal, or the heads that it has
 *   reader: those that it wants of them, and its UCX address
 *   source: their parcel, in chunks over UCX, and then a checksum of each component
 *   reader: a receipt
 *
 * All but the parcel goes over TCP, in messages of fixed sizes. The other side never writes to pages or
 * slots, but only to a stage, so nothing can land in them once a call here has returned. */
#pragma once

#include "cluster/handover.h"
#include "cluster/ucx.h"
#include "state/parcel.h"

typedef struct porter porter;

/* What a rank has to give or to fill. */
typedef struct {
    const state_memory *state;
    prefix_key model; /* with the layout of its state */
    int32_t index, group_size;
} depot;

/* It has a stream of its own, on a device of that kind. */
porter *porter_open(ucx *u, device_kind kind, bool stages_on_host, int32_t max_pages, int32_t n_layers,
                    error *err);
/* Accepts null. */
void porter_close(porter *p);
device *porter_device(const porter *p);
/* From any thread: the conversation under way fails at once, and so does every later one. */
void porter_interrupt(porter *p);

typedef struct {
    prefix_key proof;
    char protocol[8];
    uint64_t id;
    int32_t reader, n_readers;
    prefix_key model, prompt;
} handover_greeting;

typedef enum {
    HANDOVER_GRANTED,
    HANDOVER_UNKNOWN,
    HANDOVER_OTHER_MODEL,
    HANDOVER_OTHER_PROMPT,
    N_HANDOVER_VERDICTS
} handover_verdict;

/* UNKNOWN unless the caller has the consignment's ticket. */
handover_verdict porter_judge(const depot *d, const consignment *goods, const caller *c);
/* Closes the socket, as porter_give() does. */
void porter_refuse(int socket, handover_verdict why);

bool porter_give(porter *p, const depot *d, const consignment *goods, const int32_t *pages, int socket,
                 error *err);
/* Asks every source, even those that it needs nothing of, so that each can let go. */
bool porter_fetch(porter *p, const depot *d, const consignment *goods, const int32_t *pages, error *err);
