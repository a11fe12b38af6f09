/* Finds where two servers' answers to one question diverge. */
#pragma once

#include "cli/check/remote.h"

/* Both answers have tokens. Describes the first place where their log-probabilities are more than
 * `tolerance` apart, and the first where their tokens differ. Returns whether there is neither. */
bool probe_answers_agree(const probe_answer *a, const probe_answer *b, double tolerance, buffer *description);
