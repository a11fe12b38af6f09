#include "state/cache_events.h"

#include <stdlib.h>

void cache_events_truncate(buffer *log, size_t n_events)
{
    for (size_t i = n_events; i < cache_events_count(log); i++) {
        page_contents *contents = cache_events_at(log, i)->contents;
        if (contents) {
            buffer_free(&contents->salt);
            buffer_free(&contents->images);
            free(contents);
        }
    }
    buffer_truncate(log, n_events * sizeof(cache_event));
}
