/* The one place where a request's lengths, token ids and sampling parameters are checked. Any thread may call
 * it. */
#pragma once

#include "glim.h"

bool request_validate(const glim_request *asked, const glim_model *model, glim_error *err);
