/* Enforces --max-num-queued-seqs. The queue is the engine's waiting sequences together with those of the
 * requests that are still being prepared. A request counts as one sequence until its body has been parsed.
 * Any thread may call these. */
#pragma once

#include "server/request/generation_request.h"

#include <pthread.h>

typedef struct {
    const service *service;
    pthread_mutex_t lock;
    size_t n_preparing; /* sequences */
} admission;

/* Sets one request's count, *n_counted, which starts at 0, to n_sequences. Fails with a 429, changing
 * nothing, if other requests already fill the queue. A request that is admitted may itself pass the limit. */
bool admission_count(admission *queue, size_t *n_counted, size_t n_sequences, api_error *why);
/* Stops counting a request, once it has been submitted to the engine or has failed. */
void admission_end(admission *queue, size_t *n_counted);
