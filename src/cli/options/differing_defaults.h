/* For the manual: the flags whose absence means something else in glim than in vLLM. */
#pragma once

typedef struct {
    const char *name, *in_vllm, *in_glim;
} differing_default;

/* The last entry has no name. */
extern const differing_default differing_defaults[];
