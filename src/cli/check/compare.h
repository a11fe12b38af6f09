/* Finds where two servers' answers to one question part. */
#pragma once

#include "cli/check/remote.h"

/* Both answers have tokens. Describes the first place where their log-probabilities are more than
 * `tolerance` apart, and the first where their tokens differ. Returns whether there is neither. */
bool answers_agree(const answer *a, const answer *b, double tolerance, buffer *description);
