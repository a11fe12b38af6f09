/* The one-shot all-reduce, with Lamport-style synchronisation. Each rank writes its term straight into every
 * other rank's buffer, and a word has arrived once it differs from LAMPORT_SENTINEL. There are no flags,
 * fences or barriers. Vectors move 16 bytes at a time, but only each 8-byte word is sure to arrive whole, so
 * both are checked.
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

typedef struct __attribute__((aligned(16))) {
    uint64_t words[2];
} lamport_vector;

/* The compiler would split a volatile vector into its words, and each would cross NVLink in a packet of its
 * own. */
HOST_DEVICE void lamport_store(lamport_vector *to, lamport_vector value)
{
#ifdef __CUDA_ARCH__
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(value.words[0]),
                 "l"(value.words[1])
                 : "memory");
#else
    for (int i = 0; i < 2; i++)
        *(volatile uint64_t *)&to->words[i] = value.words[i];
#endif
}

HOST_DEVICE lamport_vector lamport_load(const lamport_vector *from)
{
    lamport_vector value;
#ifdef __CUDA_ARCH__
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.words[0]), "=l"(value.words[1])
                 : "l"(from)
                 : "memory");
#else
    for (int i = 0; i < 2; i++)
        value.words[i] = *(const volatile uint64_t *)&from->words[i];
#endif
    return value;
}

HOST_DEVICE int64_t lamport_buffer_bytes(int32_t n_ranks, int32_t n_vectors)
{
    return (2 * n_ranks * (int64_t)sizeof(lamport_vector) + 1) * n_vectors;
}

HOST_DEVICE uint8_t *lamport_phase(const lamport_view *v, int32_t index)
{
    return v->lamport_buffers[v->rank] + lamport_buffer_bytes(v->n_ranks, v->n_vectors) - v->n_vectors +
           index;
}

/* Where a sender's term lies in the owner's buffer. */
HOST_DEVICE lamport_vector *lamport_slot(const lamport_view *v, int32_t owner, uint8_t phase, int32_t sender,
                                         int32_t index)
{
    return (lamport_vector *)v->lamport_buffers[owner] +
           ((int64_t)(phase % 2 * v->n_ranks + sender) * v->n_vectors + index);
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
        if (sender < v->n_ranks && sender != v->rank)
            lamport_store(lamport_slot(v, sender, phase, v->rank, index), term);
    }
    return term;
}

/* Sends every stride-th of the terms from `first` on, and leaves in each what was sent. It never waits. Once
 * all of a rank's threads have done this, they may wait for the other ranks' terms in any order. */
HOST_DEVICE void lamport_send_all(const lamport_view *v, lamport_vector *terms, int32_t first, int32_t stride,
                                  int32_t n_terms)
{
    for (int32_t index = first; index < n_terms; index += stride)
        terms[index] = lamport_send(v, index, *lamport_phase(v, index), terms[index]);
}

/* Fills in every rank's term, and returns whether they have all arrived. */
HOST_DEVICE bool lamport_poll(const lamport_view *v, int32_t index, uint8_t phase, lamport_vector own,
                              lamport_vector terms[MAX_LAMPORT_RANKS])
{
    bool has_all = true;
    FOR_EACH_SENDER
    {
        terms[sender] = own;
        if (sender < v->n_ranks && sender != v->rank)
            terms[sender] = lamport_load(lamport_slot(v, v->rank, phase, sender, index));
    }
    FOR_EACH_SENDER
    {
        has_all &= terms[sender].words[0] != LAMPORT_SENTINEL && terms[sender].words[1] != LAMPORT_SENTINEL;
    }
    return has_all;
}

HOST_DEVICE void lamport_clear(const lamport_view *v, int32_t index, uint8_t phase)
{
    const lamport_vector empty = {{LAMPORT_SENTINEL, LAMPORT_SENTINEL}};
    FOR_EACH_SENDER
    {
        if (sender < v->n_ranks && sender != v->rank)
            lamport_store(lamport_slot(v, v->rank, phase, sender, index), empty);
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
