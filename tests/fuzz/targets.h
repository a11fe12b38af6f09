/* What the fuzzers feed. A target may refuse its input, but must not crash, leak or hang. */
#pragma once

#include "base/buffer.h"

#define FOR_EACH_TARGET(X)                                                                                   \
    X(config)                                                                                                \
    X(safetensors)                                                                                           \
    X(gguf) X(tokenizer) X(image) X(jinja) X(request) X(output) X(rendezvous) X(rank) X(handover)

#define DECLARE_TARGET(name) void fuzz_##name(span input);
FOR_EACH_TARGET(DECLARE_TARGET)
#undef DECLARE_TARGET
