/* The later stages of a pipeline, each on a fake GPU and a thread of this process. The program must be linked
 * with nccl_make_id and nccl_join wrapped. A send stays queued on its GPU, with all the work before it, until
 * the next stage receives it. Only one pipeline may exist at a time. */
#pragma once

#include "engine/engine.h"

typedef struct fake_pipeline fake_pipeline;

/* Starts the stages, and fills in the context with which the caller then opens the engine, as the first
 * stage. */
fake_pipeline *fake_pipeline_start(int32_t n_stages, const glim_options *options, rank_context *first_stage);
/* Call it once the engine has closed. Accepts null. */
void fake_pipeline_free(fake_pipeline *p);
