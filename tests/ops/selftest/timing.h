#pragma once

#include "ops/selftest/case.h"

/* Adds the times of the case's last run to its line, unless the case is small. */
void report_time(selftest_context *t, selftest_size size);
