#include "cli/bench/agents_report.h"

#include "base/log.h"

#include <inttypes.h>

static double turns_per_second(const agents_result *result)
{
    return result->n_sessions * AGENT_TURNS / result->seconds;
}

void agents_log_result(const char *name, const agents_result *result)
{
    log_info("%s took %.2f s, which is %.3f turns a second, and recomputed %" PRId64 " tokens", name,
             result->seconds, turns_per_second(result), result->n_recomputed_tokens);
}

/* ---- Text ---- */

void agents_print_details(const workload *w, const agents_result *result, FILE *out)
{
    fprintf(out, "%s: %s, %d sessions of %d turns in %.2f s\n", w->name, w->model->name, result->n_sessions,
            AGENT_TURNS, result->seconds);
    fprintf(out,
            "  %" PRId64 " prompt tokens, of which %" PRId64 " were cached; %" PRId64 " prefilled; %" PRId64
            " generated\n",
            result->n_prompt_tokens, result->n_cached_tokens, result->n_prefilled_tokens,
            result->n_output_tokens);
    fprintf(out, "  %" PRId64 " tokens came back from host memory; %" PRId64 " preemptions\n",
            result->n_host_hits, result->n_preemptions);
    if (w->n_drafts > 0)
        fprintf(out,
                "  %" PRId64 " of %" PRId64 " drafts were accepted, which says nothing about real weights\n",
                result->n_accepted_drafts, result->n_drafts);
    fputc('\n', out);
}

void agents_print_heading(FILE *out)
{
    fprintf(out,
            "\nOne run of each. TTFT is the time to first token, and ITL the gap between tokens, in ms.\n\n");
    fprintf(out, "%-28s %9s %10s %10s %9s %9s %11s\n", "workload", "turns/s", "TTFT p50", "TTFT p99",
            "ITL p50", "ITL p99", "recomputed");
}

void agents_print_row(const char *name, const agents_result *result, FILE *out)
{
    fprintf(out, "%-28s %9.3f %10.1f %10.1f %9.2f %9.2f %11" PRId64 "\n", name, turns_per_second(result),
            1e3 * result->first_token.median, 1e3 * result->first_token.p99, 1e3 * result->token_gap.median,
            1e3 * result->token_gap.p99, result->n_recomputed_tokens);
}

/* ---- JSON ---- */

static void put_count(json_object *object, const char *key, int64_t count)
{
    json_object_object_add(object, key, json_object_new_int64(count));
}

static void put_number(json_object *object, const char *key, double value)
{
    json_object_object_add(object, key, json_object_new_double(value));
}

static json_object *json_of_latencies(latency_summary latencies)
{
    json_object *object = json_object_new_object();
    put_number(object, "median", latencies.median);
    put_number(object, "p99", latencies.p99);
    return object;
}

static json_object *json_of_session(const agent_turn *turns)
{
    json_object *array = json_object_new_array();
    for (const agent_turn *turn = turns; turn < turns + AGENT_TURNS; turn++) {
        json_object *object = json_object_new_object();
        put_count(object, "added_tokens", turn->n_added);
        put_count(object, "prompt_tokens", turn->n_prompt);
        put_count(object, "cached_tokens", turn->n_cached);
        put_count(object, "output_tokens", turn->n_output);
        put_number(object, "first_token_seconds", turn->first_token_seconds);
        json_object_array_add(array, object);
    }
    return array;
}

void agents_add_json(json_object *object, const agents_result *result)
{
    put_count(object, "sessions", result->n_sessions);
    put_count(object, "turns", (int64_t)result->n_sessions * AGENT_TURNS);
    put_number(object, "seconds", result->seconds);
    put_number(object, "turns_per_second", turns_per_second(result));
    json_object_object_add(object, "first_token_seconds", json_of_latencies(result->first_token));
    json_object_object_add(object, "token_gap_seconds", json_of_latencies(result->token_gap));
    put_count(object, "recomputed_tokens", result->n_recomputed_tokens);
    put_count(object, "prefilled_tokens", result->n_prefilled_tokens);
    put_count(object, "prompt_tokens", result->n_prompt_tokens);
    put_count(object, "cached_tokens", result->n_cached_tokens);
    put_count(object, "host_cached_tokens", result->n_host_hits);
    put_count(object, "output_tokens", result->n_output_tokens);
    put_count(object, "system_tokens", result->n_system_tokens);
    put_count(object, "preemptions", result->n_preemptions);
    put_count(object, "draft_tokens", result->n_drafts);
    put_count(object, "accepted_draft_tokens", result->n_accepted_drafts);
    json_object *trace = json_object_new_array();
    for (size_t i = 0; i < (size_t)result->n_sessions; i++)
        json_object_array_add(trace, json_of_session(result->turns + i * AGENT_TURNS));
    json_object_object_add(object, "trace", trace);
}

void agents_print_plan(const agents_result *plan, FILE *out)
{
    json_object *root = json_object_new_object(), *trace = json_object_new_array();
    put_count(root, "system_tokens", plan->n_system_tokens);
    json_object_object_add(root, "trace", trace);
    const agent_turn *turn = plan->turns;
    for (int32_t i = 0; i < plan->n_sessions; i++) {
        json_object *session = json_object_new_array();
        json_object_array_add(trace, session);
        for (int32_t t = 0; t < AGENT_TURNS; t++, turn++) {
            json_object *object = json_object_new_object();
            put_count(object, "added_tokens", turn->n_added);
            put_count(object, "output_tokens", turn->n_output);
            json_object_array_add(session, object);
        }
    }
    fprintf(out, "%s\n", json_object_to_json_string(root));
    json_object_put(root);
}
