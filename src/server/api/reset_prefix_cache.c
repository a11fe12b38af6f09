/* vLLM's /reset_prefix_cache. Its route turns the query's parameters into the body, as strings. */
#include "base/work_monitor.h"
#include "engine/engine.h"
#include "server/api/dialect.h"
#include "server/api/openai.h"

#include <strings.h>

static bool read_switch(fields f, const char *key, bool *is_on)
{
    static const char *const words[] = {"false", "true", "0", "1", "no", "yes", "off", "on"};
    span text = span_of("false");
    if (!field_read_string(f, key, &text))
        return false;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (strcasecmp(text.data, words[i]) == 0) {
            *is_on = i % 2 == 1;
            return true;
        }
    return fail(set_error_param(f, key), "%s must be true or false", key);
}

static bool read_and_reset(generation_request *gen, json_object *body, api_error *why)
{
    fields f = {body, why};
    cache_reset_options options = {0};
    if (!read_switch(f, "reset_running_requests", &options.preempts) ||
        !read_switch(f, "reset_external", &options.includes_disk) || !work_expect_long(&why->cause))
        return false;
    gen->has_reset_cache = engine_reset_prefix_cache(gen->service->engine, options);
    return true;
}

static void write_outcome(buffer *out, generation_request *gen)
{
    buffer_printf(out, "{\"success\":%s}", gen->has_reset_cache ? "true" : "false");
}

const dialect vllm_reset_prefix_cache = {
    .read = read_and_reset, .write_reply = write_outcome, .write_error = openai_write_error};
