#pragma once

#include "ops/kernel.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Reads poisoned memory, which displaces what L2 holds and leaves nothing there to write back. */
void evict_cache(void *memory, size_t n_bytes, const op_context *context);

#ifdef __cplusplus
}
#endif
