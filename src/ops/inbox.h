/* A sum over ranks in one shot, after Lamport: each writes its term straight into every other's inbox, and a
 * word has arrived once it is no longer EMPTY_WORD. There are no flags, fences or barriers.
 *
 * Each vector of 16 bytes is a channel of its own, with two stages that it uses in turn, so sums of any sizes
 * may follow each other. A rank empties the stage that it has just read, which every sender has left. None
 * can write there again before it has this rank's next term, which is sent by a later kernel.
 *
 * An inbox is [2 stages, n_ranks senders, n_vectors] and then a byte for each vector, whose low bit is its
 * stage. It starts as bytes of 0xFF. */
#pragma once

#include "ops/ops.h"

#if defined(__CUDA_ARCH__) || defined(__HIP__)
#define FOR_EACH_SENDER _Pragma("unroll") for (int32_t sender = 0; sender < MAX_INBOXES; sender++)
#else
#define FOR_EACH_SENDER for (int32_t sender = 0; sender < MAX_INBOXES; sender++)
#endif

#define EMPTY_WORD UINT64_MAX

typedef struct {
    uint64_t words[2];
} inbox_vector;

HOST_DEVICE int64_t inbox_bytes(int32_t n_ranks, int32_t n_vectors)
{
    return (2 * n_ranks * (int64_t)sizeof(inbox_vector) + 1) * n_vectors;
}

HOST_DEVICE uint8_t *inbox_turn(const inbox_view *v, int32_t index)
{
    return v->inboxes[v->rank] + inbox_bytes(v->n_ranks, v->n_vectors) - v->n_vectors + index;
}

HOST_DEVICE volatile uint64_t *inbox_words(const inbox_view *v, int32_t owner, uint8_t turn, int32_t sender,
                                           int32_t index)
{
    return (uint64_t *)v->inboxes[owner] +
           2 * ((int64_t)(turn % 2 * v->n_ranks + sender) * v->n_vectors + index);
}

/* A word that looks empty is all NaNs, in BF16 and in F32, and goes as other NaNs. Returns what was sent. */
HOST_DEVICE inbox_vector inbox_post(const inbox_view *v, int32_t index, uint8_t turn, inbox_vector term)
{
    for (int i = 0; i < 2; i++)
        term.words[i] -= term.words[i] == EMPTY_WORD;
    FOR_EACH_SENDER
    {
        if (sender < v->n_ranks && sender != v->rank) {
            volatile uint64_t *to = inbox_words(v, sender, turn, v->rank, index);
            to[0] = term.words[0];
            to[1] = term.words[1];
        }
    }
    return term;
}

/* Fills in every rank's term, and returns whether they have all arrived. */
HOST_DEVICE bool inbox_look(const inbox_view *v, int32_t index, uint8_t turn, inbox_vector own,
                            inbox_vector terms[MAX_INBOXES])
{
    bool has_all = true;
    FOR_EACH_SENDER
    {
        terms[sender] = own;
        if (sender < v->n_ranks && sender != v->rank) {
            const volatile uint64_t *from = inbox_words(v, v->rank, turn, sender, index);
            terms[sender].words[0] = from[0];
            terms[sender].words[1] = from[1];
        }
    }
    FOR_EACH_SENDER
    {
        has_all &= terms[sender].words[0] != EMPTY_WORD && terms[sender].words[1] != EMPTY_WORD;
    }
    return has_all;
}

HOST_DEVICE void inbox_empty(const inbox_view *v, int32_t index, uint8_t turn)
{
    FOR_EACH_SENDER
    {
        if (sender < v->n_ranks && sender != v->rank) {
            volatile uint64_t *read = inbox_words(v, v->rank, turn, sender, index);
            read[0] = EMPTY_WORD;
            read[1] = EMPTY_WORD;
        }
    }
}

HOST_DEVICE bool inbox_is_abandoned(const inbox_view *v)
{
    return *(const volatile int32_t *)v->is_abandoned;
}

static inline const char *unfit_inboxes(const sum_mix_args *args, dtype activations)
{
    int64_t row_bytes = (int64_t)args->mix.residual.width * dtype_bytes(activations);
    if (row_bytes % 16 != 0 || args->mix.n_rows * row_bytes / 16 > args->ranks.n_vectors)
        return "its rows must be whole vectors that fit the inboxes";
    return NULL;
}
