#include "server/request/preparation.h"

#include "base/common.h"
#include "engine/engine.h"
#include "server/api/kv_transfer_params.h"
#include "server/request/constraint.h"
#include "server/request/memory_estimate.h"

#include <event2/buffer.h>
#include <malloc.h>
#include <string.h>

/* A larger body takes some milliseconds to prepare in any case. It waits for its turn before it is parsed,
 * while it is at its smallest. */
enum { MAX_SHORT_BODY_BYTES = 64 << 10 };
/* The structs that the server and libevent keep for any request. */
enum { REQUEST_BYTES = 8 << 10 };

static bool generates(const preparation *p)
{
    return p->dialect->write_update != NULL;
}

/* Enforces --max-num-queued-seqs. A request counts as one sequence until its body has been read. */
static bool hold_places(preparation *p, size_t n_sequences, api_error *why)
{
    const service *s = p->generation->service;
    int32_t limit = s->options.max_queued;
    if (limit == 0 || engine_hold_places(s->engine, &p->n_queued, n_sequences, (size_t)limit))
        return true;
    *why = (api_error){.status = STATUS_TOO_MANY};
    return fail(&why->cause, "the queue is full (--max-num-queued-seqs is %d); try again later", limit);
}

bool preparation_begin(preparation *p, struct evbuffer *body, api_error *why)
{
    if (generates(p) && !hold_places(p, 1, why))
        return false;
    if (!request_work_reserve(p->work, REQUEST_BYTES + evbuffer_get_length(body), &why->cause)) {
        *why = p->work->failure;
        return false;
    }
    p->body_bytes = evbuffer_get_length(body);
    /* The data moves to a buffer of our own, because evhttp frees the request as soon as its client leaves.
     */
    p->body = evbuffer_new();
    evbuffer_add_buffer(p->body, body);
    return true;
}

static bool parse_body(preparation *p, error *err)
{
    /* Text exists twice from here on: as the body and in the tree, and then in the tree and the conversation.
     */
    if (!(p->body_bytes > MAX_SHORT_BODY_BYTES ? work_expect_long(err) : work_checkpoint(err)) ||
        !work_reserve_memory(p->body_bytes, err))
        return false;
    span text = {(const char *)evbuffer_pullup(p->body, -1), p->body_bytes};
    size_t n_lone_surrogates = 0;
    p->parsed_body = json_parse_object_counting(text.data ? span_without_byte_order_mark(text) : span_of(""),
                                                &n_lone_surrogates, err);
    if (p->parsed_body && n_lone_surrogates > 0)
        substitution_count(metrics_substitutions(p->generation->service->metrics), SUBSTITUTED_SURROGATE,
                           "in the body's JSON");
    evbuffer_free(p->body);
    p->body = NULL;
    return p->parsed_body || error_prefix(err, "the request's body");
}

/* Several keys usually mean several tenants. In a shared prefix cache, one could learn from timing or from
 * cached_tokens what another has sent. */
static void set_cache_tenant(generation_request *gen)
{
    if (gen->service->options.api_keys.count > 1)
        gen->request.cache_tenant = (glim_text){gen->api_key, strlen(gen->api_key)};
}

static bool read_request(preparation *p, api_error *why)
{
    generation_request *gen = p->generation;
    if (generates(p) && !kv_transfer_params_claim(gen, p->parsed_body, why))
        return false;
    work_stage reading = request_work_begin_stage();
    bool ok = p->dialect->read(gen, p->parsed_body, why) && work_checkpoint(&why->cause);
    request_work_end_stage(reading);
    if (!ok || !generates(p))
        return ok;
    if (!kv_transfer_params_read(gen, p->parsed_body, why) || !generation_create_choices(gen, why))
        return false;
    set_cache_tenant(gen);
    return hold_places(p, gen->n_choices, why);
}

static bool compile_grammar(preparation *p, api_error *why)
{
    generation_request *gen = p->generation;
    if (!generates(p) || gen->constraint.kind == CONSTRAINT_NONE)
        return true;
    work_stage compiling = request_work_begin_stage();
    bool ok = constraint_compile(gen, why);
    request_work_end_stage(compiling);
    return ok && request_work_reserve(p->work, grammar_bytes(gen->request.grammar), &why->cause);
}

/* A small body can ask for thousands of sequences. The engine creates them without a checkpoint, in a time
 * that follows their memory. */
static bool reserve_sequences(preparation *p, error *err)
{
    const size_t MAX_SHORT_BYTES = 2 << 20;
    size_t n_bytes = estimate_request_bytes(p->generation);
    return request_work_reserve(p->work, n_bytes, err) &&
           (n_bytes <= MAX_SHORT_BYTES || work_expect_long(err));
}

bool preparation_run(preparation *p, api_error *why)
{
    return parse_body(p, &why->cause) && read_request(p, why) && reserve_sequences(p, &why->cause) &&
           compile_grammar(p, why) && work_checkpoint(&why->cause);
}

/* malloc() keeps freed memory in the arena of the thread that used it, where another request's thread would
 * not find it. After a large request it goes back to the system, before the budget lets others take its
 * place. */
static void return_freed_memory(const memory_account *memory)
{
    const size_t ALWAYS_LARGE_BYTES = 64 << 20;
    if (memory->held > MIN(memory->budget->limit / 8, ALWAYS_LARGE_BYTES))
        malloc_trim(0);
}

void preparation_end(preparation *p)
{
    engine_hold_places(p->generation->service->engine, &p->n_queued, 0, 0);
    if (p->body)
        evbuffer_free(p->body);
    json_object_put(p->parsed_body);
    return_freed_memory(&p->work->memory);
    /* The request keeps its tools, whose schemas may be most of the tree. */
    const generation_request *gen = p->generation;
    if (gen->tool_info)
        memory_account_add(&p->work->memory,
                           json_tree_bytes(gen->tool_info) + json_tree_bytes(gen->parsing.tools));
    memory_account_release(&p->work->memory, p->body_bytes + p->work->temporary_bytes);
    p->work->temporary_bytes = 0;
}
