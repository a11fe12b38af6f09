/* Notices when an output ends in a pattern of tokens that has repeated several times in a row. */
#pragma once

#include "glim.h"

typedef struct {
    glim_repetition_detection limits;
    /* For each pattern size, how many of the latest tokens equal the token that many places before them. Null
     * if detection is off. */
    int32_t *n_matching;
} repetition_detector;

void repetition_detector_init(repetition_detector *d, glim_repetition_detection limits);
void repetition_detector_destroy(repetition_detector *d);

/* Call it once for each new token, with the whole output. Its cost is proportional to max_pattern_size. */
bool repetition_detector_update(repetition_detector *d, const int32_t *output, int32_t n_tokens);
