#pragma once

#include "ops/twin.h"

/* Adds the times of the case's last run to its line, unless the case is small. */
void report_time(twin *t, twin_size size);
