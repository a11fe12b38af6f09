#include "engine/request/repetition.h"

#include "base/common.h"

#include <stdlib.h>

void repetition_detector_init(repetition_detector *d, glim_repetition_detection limits)
{
    d->limits = limits;
    d->n_matching = limits.max_pattern_size > 0
                        ? xcalloc((size_t)limits.max_pattern_size + 1, sizeof *d->n_matching)
                        : NULL;
}

void repetition_detector_destroy(repetition_detector *d)
{
    free(d->n_matching);
}

bool repetition_detector_update(repetition_detector *d, const int32_t *output, int32_t n_tokens)
{
    int32_t last = n_tokens - 1;
    bool is_repeating = false;
    for (int32_t size = MAX(d->limits.min_pattern_size, 1); size <= MIN(d->limits.max_pattern_size, last);
         size++) {
        d->n_matching[size] = output[last] == output[last - size] ? d->n_matching[size] + 1 : 0;
        is_repeating |= d->n_matching[size] >= (int64_t)size * (d->limits.min_count - 1);
    }
    return is_repeating;
}
