/* What both tiers' attention among patches share. */
#pragma once

#include "ops/gpu/math.cuh"

constexpr int PATCH_HEAD_DIM = 64;

enum { PATCH_QUERY, PATCH_KEY, PATCH_VALUE, N_PATCH_PARTS };

const char *unfit_patch_heads(const void *args, const op_context *context);
/* All that the operation does to qkv. */
void prepare_patch_heads(const patch_attend_args &args, const op_context *context);
