/* What both tiers' vision attention kernels share. */
#pragma once

#include "ops/gpu/math.cuh"

constexpr int PATCH_HEAD_DIM = 64;

enum { PATCH_QUERY, PATCH_KEY, PATCH_VALUE, N_PATCH_PARTS };

const char *unsupported_patch_heads(const void *args, const op_context *context);
/* Normalises and rotates the queries and keys in qkv, in place. */
void prepare_patch_heads(const patch_attend_args &args, const op_context *context);
