/* Upper bounds on a plan's speed: the bytes and FLOPs that a step cannot do without, at the card's rated
 * peaks.
 */
#pragma once

#include "cli/plan/machine.h"

/* `card` may be null. The batch is n_streams requests in each replica, each with a context of n_tokens. */
void print_speed(const trial *t, const gpu_card *card, int32_t n_streams, int32_t n_tokens);
