#include "server/substitutions.h"

#include "base/log.h"

#include <inttypes.h>

static const struct {
    const char *label, *description;
} kinds[N_SUBSTITUTIONS] = {
    [SUBSTITUTED_IMAGE] = {"image", "an image was replaced by a placeholder"},
    [SUBSTITUTED_AUDIO] = {"audio", "audio was replaced by a placeholder"},
    [SUBSTITUTED_VIDEO] = {"video", "a video was replaced by a placeholder"},
    [SUBSTITUTED_DOCUMENT] = {"document", "a document that is not text was replaced by a placeholder"},
    [SUBSTITUTED_OTHER_CONTENT] = {"other_content",
                                   "content that the model cannot read was replaced by a placeholder"},
    [SUBSTITUTED_REASONING] = {"encrypted_reasoning", "another model's encrypted reasoning was left out"},
    [SUBSTITUTED_ARGUMENTS] = {"tool_arguments",
                               "a tool call's arguments were not a JSON object, and were repaired"},
    [SUBSTITUTED_TOOL] = {"tool", "a tool that glim cannot offer to the model was skipped"},
    [SUBSTITUTED_TOOL_GRAMMAR] = {"tool_grammar",
                                  "a custom tool's grammar was shown to the model but not enforced"},
    [SUBSTITUTED_SURROGATE] = {"lone_surrogate", "half of a UTF-16 surrogate pair was replaced by U+FFFD"},
};

void substitution_count(substitution_stats *stats, substitution_kind kind, const char *detail)
{
    if (atomic_fetch_add(&stats->counts[kind], 1) == 0)
        log_warning("in a request, %s (%.200s). Further cases are only counted, in "
                    "vllm:substitutions_total{kind=\"%s\"}",
                    kinds[kind].description, detail, kinds[kind].label);
}

void substitution_write_metric(buffer *out, substitution_stats *stats, const char *labels)
{
    buffer_append_text(out, "# HELP vllm:substitutions_total Parts of requests that were replaced or left "
                            "out because the model cannot use them.\n"
                            "# TYPE vllm:substitutions_total counter\n");
    for (int kind = 0; kind < N_SUBSTITUTIONS; kind++)
        buffer_printf(out, "vllm:substitutions_total{%s,kind=\"%s\"} %" PRIu64 "\n", labels,
                      kinds[kind].label, atomic_load(&stats->counts[kind]));
}
