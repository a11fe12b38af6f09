/* What makes a request valid. Any thread. */
#pragma once

#include "glim.h"

bool validate_request(const glim_request *asked, const glim_model *model, glim_error *err);
