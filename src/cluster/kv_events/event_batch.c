#include "cluster/kv_events/event_batch.h"

#include "state/cache_events.h"

#include <endian.h>
#include <msgpack.h>

static const char *const MEDIA[N_CACHE_TIERS] = {
    [TIER_DEVICE] = "GPU", [TIER_HOST] = "CPU", [TIER_DISK] = "STORAGE"};

/* ---- Values ---- */

static int append_bytes(void *to, const char *bytes, size_t n_bytes)
{
    buffer_append(to, bytes, n_bytes);
    return 0;
}

static void write_string(msgpack_packer *out, span text)
{
    msgpack_pack_str(out, text.length);
    msgpack_pack_str_body(out, text.data, text.length);
}

/* Writes a map's key, and returns where to write its value. */
static msgpack_packer *field(msgpack_packer *out, const char *name)
{
    write_string(out, span_of(name));
    return out;
}

/* vLLM publishes the last 64 bits of a hash, as an integer. llm-d takes no shorter encoding of it. */
static void write_hash(msgpack_packer *out, const block_hash *key)
{
    uint64_t last;
    memcpy(&last, key->bytes + sizeof key->bytes - sizeof last, sizeof last);
    msgpack_pack_fix_uint64(out, be64toh(last));
}

static void write_integers(msgpack_packer *out, const int32_t *values, int32_t count)
{
    for (int32_t i = 0; i < count; i++)
        msgpack_pack_int32(out, values[i]);
}

/* ---- Events ---- */

/* Consecutive entries of the log that make one of vLLM's events. */
typedef struct {
    const cache_event *events;
    size_t count;
} event_run;

static bool continues(const cache_event *last, const cache_event *next)
{
    const page_contents *page = next->contents;
    return next->kind == last->kind && next->kind != CACHE_CLEARED && next->tier == last->tier &&
           next->is_page == last->is_page &&
           (!page || (page->has_parent && block_hash_equal(&page->parent, &last->key)));
}

static event_run run_at(const buffer *log, size_t first)
{
    event_run run = {.events = cache_events_at(log, first), .count = 1};
    while (first + run.count < cache_events_count(log) &&
           continues(&run.events[run.count - 1], &run.events[run.count]))
        run.count++;
    return run;
}

enum { N_COMMON_FIELDS = 4, N_STORED_FIELDS = 3, N_PLACEHOLDER_FIELDS = 3, N_CONTENT_FIELDS = 5 };

static void write_common_fields(msgpack_packer *out, const char *type, event_run run)
{
    write_string(field(out, "type"), span_of(type));
    msgpack_pack_array(field(out, "block_hashes"), run.count);
    for (size_t i = 0; i < run.count; i++)
        write_hash(out, &run.events[i].key);
    write_string(field(out, "medium"), span_of(MEDIA[run.events->tier]));
    msgpack_pack_int32(field(out, "group_idx"), run.events->is_page ? 0 : 1);
}

/* A router hashes these in this order: the images, and then the salt. */
static void write_extra_keys(msgpack_packer *out, const page_contents *page)
{
    const page_image *images = (const page_image *)page->images.data;
    size_t n_images = page->images.length / sizeof *images, n_keys = n_images + (page->salt.length > 0);
    if (n_keys == 0) {
        msgpack_pack_nil(out);
        return;
    }
    msgpack_pack_array(out, n_keys);
    for (size_t i = 0; i < n_images; i++) {
        block_hash_text digest = block_hash_to_text(&images[i].digest);
        msgpack_pack_array(out, 2);
        write_string(out, span_of(digest.text));
        msgpack_pack_int32(out, images[i].offset);
    }
    if (page->salt.length > 0)
        write_string(out, buffer_span(&page->salt));
}

static void write_lookahead(msgpack_packer *out, event_run run)
{
    int32_t n_ahead = run.events->contents->n_tokens - PAGE_TOKENS;
    if (n_ahead == 0) {
        msgpack_pack_nil(out);
        return;
    }
    msgpack_pack_array(out, run.count);
    for (size_t i = 0; i < run.count; i++) {
        msgpack_pack_array(out, (size_t)n_ahead);
        write_integers(out, run.events[i].contents->tokens + PAGE_TOKENS, n_ahead);
    }
}

static void write_content_fields(msgpack_packer *out, event_run run)
{
    if (run.events->contents->has_parent)
        write_hash(field(out, "parent_block_hash"), &run.events->contents->parent);
    else
        msgpack_pack_nil(field(out, "parent_block_hash"));
    msgpack_pack_int32(field(out, "block_size"), PAGE_TOKENS);
    msgpack_pack_array(field(out, "token_ids"), run.count * PAGE_TOKENS);
    for (size_t i = 0; i < run.count; i++)
        write_integers(out, run.events[i].contents->tokens, PAGE_TOKENS);
    msgpack_pack_array(field(out, "extra_keys"), run.count);
    for (size_t i = 0; i < run.count; i++)
        write_extra_keys(out, run.events[i].contents);
    write_lookahead(field(out, "lookahead_token_ids"), run);
}

/* For blocks that are named by their hashes alone. */
static void write_placeholder_fields(msgpack_packer *out)
{
    msgpack_pack_nil(field(out, "parent_block_hash"));
    msgpack_pack_int32(field(out, "block_size"), 0);
    msgpack_pack_array(field(out, "token_ids"), 0);
}

static void write_stored(msgpack_packer *out, const event_batch_header *header, event_run run)
{
    bool has_contents = run.events->contents != NULL;
    const char *page_kind = header->has_mla ? "mla_attention" : "full_attention";
    msgpack_pack_map(out, N_COMMON_FIELDS + N_STORED_FIELDS +
                              (has_contents ? N_CONTENT_FIELDS : N_PLACEHOLDER_FIELDS));
    write_common_fields(out, "BlockStored", run);
    write_string(field(out, "kv_cache_spec_kind"), span_of(run.events->is_page ? page_kind : "mamba"));
    msgpack_pack_nil(field(out, "lora_id"));
    msgpack_pack_nil(field(out, "lora_name"));
    if (has_contents)
        write_content_fields(out, run);
    else
        write_placeholder_fields(out);
}

static void write_event(msgpack_packer *out, const event_batch_header *header, event_run run)
{
    switch (run.events->kind) {
    case CACHE_STORED:
        write_stored(out, header, run);
        break;
    case CACHE_REMOVED:
        msgpack_pack_map(out, N_COMMON_FIELDS);
        write_common_fields(out, "BlockRemoved", run);
        break;
    case CACHE_CLEARED:
        msgpack_pack_map(out, 1);
        write_string(field(out, "type"), span_of("AllBlocksCleared"));
        break;
    }
}

void event_batch_write(buffer *out, const event_batch_header *header, const buffer *log)
{
    size_t n_runs = 0;
    for (size_t i = 0; i < cache_events_count(log); i += run_at(log, i).count)
        n_runs++;
    msgpack_packer packer;
    msgpack_packer_init(&packer, out, append_bytes);
    msgpack_pack_array(&packer, 3);
    msgpack_pack_double(&packer, header->unix_seconds);
    msgpack_pack_array(&packer, n_runs);
    for (size_t i = 0; i < cache_events_count(log);) {
        event_run run = run_at(log, i);
        write_event(&packer, header, run);
        i += run.count;
    }
    msgpack_pack_int32(&packer, header->dp_rank);
}
