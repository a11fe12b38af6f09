#include "server/request/admission.h"

bool admission_count(admission *queue, size_t *n_counted, size_t n_sequences, api_error *why)
{
    int32_t limit = queue->service->options.max_queued;
    if (limit == 0 || n_sequences == *n_counted)
        return true;
    pthread_mutex_lock(&queue->lock);
    size_t n_others = queue->n_preparing - *n_counted;
    bool has_room = n_others + (size_t)glim_read_stats(queue->service->engine).n_waiting < (size_t)limit;
    if (has_room) {
        queue->n_preparing = n_others + n_sequences;
        *n_counted = n_sequences;
    }
    pthread_mutex_unlock(&queue->lock);
    if (has_room)
        return true;
    *why = (api_error){.status = STATUS_TOO_MANY};
    return fail(&why->cause, "the queue is full (--max-num-queued-seqs is %d); try again later", limit);
}

void admission_end(admission *queue, size_t *n_counted)
{
    pthread_mutex_lock(&queue->lock);
    queue->n_preparing -= *n_counted;
    pthread_mutex_unlock(&queue->lock);
    *n_counted = 0;
}
