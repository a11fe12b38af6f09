/* The one-shot all-reduce, with Lamport-style synchronisation. Each rank writes its term straight into every
 * other rank's buffer, and a word has arrived once it differs from LAMPORT_SENTINEL. There are no flags,
 * fences or barriers.
 *
 * Each 16-byte vector is an independent channel with two phases that it uses alternately, so all-reduces of
 * any sizes may follow each other. A rank resets the phase that it has just read to the sentinel. That is
 * safe because no sender can write there again before it has received this rank's next term, which a later
 * kernel sends.
 *
 * A buffer is [2 phases, n_ranks senders, n_vectors], followed by a byte for each vector whose low bit is its
 * current phase. It starts as bytes of 0xFF. */
#pragma once

#include "ops/ops.h"

#if defined(__CUDA_ARCH__) || defined(__HIP__)
#define FOR_EACH_SENDER _Pragma("unroll") for (int32_t sender = 0; sender < MAX_LAMPORT_RANKS; sender++)
#else
#define FOR_EACH_SENDER for (int32_t sender = 0; sender < MAX_LAMPORT_RANKS; sender++)
#endif

#define LAMPORT_SENTINEL UINT64_MAX

typedef struct {
    uint64_t words[2];
} lamport_vector;

HOST_DEVICE int64_t lamport_buffer_bytes(int32_t n_ranks, int32_t n_vectors)
{
    return (2 * n_ranks * (int64_t)sizeof(lamport_vector) + 1) * n_vectors;
}

HOST_DEVICE uint8_t *lamport_phase(const lamport_view *v, int32_t index)
{
    return v->lamport_buffers[v->rank] + lamport_buffer_bytes(v->n_ranks, v->n_vectors) - v->n_vectors +
           index;
}

HOST_DEVICE volatile uint64_t *lamport_words(const lamport_view *v, int32_t owner, uint8_t phase,
                                             int32_t sender, int32_t index)
{
    return (uint64_t *)v->lamport_buffers[owner] +
           2 * ((int64_t)(phase % 2 * v->n_ranks + sender) * v->n_vectors + index);
}

/* A word that equals the sentinel is all NaNs, in BF16 and in F32, so it is sent as other NaNs. Returns what
 * was sent. */
HOST_DEVICE lamport_vector lamport_send(const lamport_view *v, int32_t index, uint8_t phase,
                                        lamport_vector term)
{
    for (int i = 0; i < 2; i++)
        term.words[i] -= term.words[i] == LAMPORT_SENTINEL;
    FOR_EACH_SENDER
    {
        if (sender < v->n_ranks && sender != v->rank) {
            volatile uint64_t *to = lamport_words(v, sender, phase, v->rank, index);
            to[0] = term.words[0];
            to[1] = term.words[1];
        }
    }
    return term;
}

/* Fills in every rank's term, and returns whether they have all arrived. */
HOST_DEVICE bool lamport_poll(const lamport_view *v, int32_t index, uint8_t phase, lamport_vector own,
                              lamport_vector terms[MAX_LAMPORT_RANKS])
{
    bool has_all = true;
    FOR_EACH_SENDER
    {
        terms[sender] = own;
        if (sender < v->n_ranks && sender != v->rank) {
            const volatile uint64_t *from = lamport_words(v, v->rank, phase, sender, index);
            terms[sender].words[0] = from[0];
            terms[sender].words[1] = from[1];
        }
    }
    FOR_EACH_SENDER
    {
        has_all &= terms[sender].words[0] != LAMPORT_SENTINEL && terms[sender].words[1] != LAMPORT_SENTINEL;
    }
    return has_all;
}

HOST_DEVICE void lamport_clear(const lamport_view *v, int32_t index, uint8_t phase)
{
    FOR_EACH_SENDER
    {
        if (sender < v->n_ranks && sender != v->rank) {
            volatile uint64_t *read = lamport_words(v, v->rank, phase, sender, index);
            read[0] = LAMPORT_SENTINEL;
            read[1] = LAMPORT_SENTINEL;
        }
    }
}

HOST_DEVICE bool lamport_is_aborted(const lamport_view *v)
{
    return *(const volatile int32_t *)v->is_abandoned;
}

static inline const char *require_lamport_room(const sum_mix_args *args, dtype activations)
{
    int64_t row_bytes = (int64_t)args->mix.residual.width * dtype_bytes(activations);
    if (row_bytes % 16 != 0 || args->mix.n_tokens * row_bytes / 16 > args->ranks.n_vectors)
        return "its rows must be multiples of 16 bytes, and fit the one-shot all-reduce's buffers";
    return NULL;
}
