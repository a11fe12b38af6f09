/* The self-test at start-up. */
#pragma once

#include "base/error.h"
#include "glim.h"

/* On a GPU of an architecture that glim has never run on, runs the small cases, and fails if one does. */
bool vouch_for_device(const glim_options *options, error *err);
