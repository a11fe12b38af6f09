/* Reads tokenizer.json and runs its stages in the order of the `tokenizers` library: added tokens,
 * normalisation, the added tokens that are marked "normalized", splitting, BPE. */
#include "text/tokenizer.h"

#include "base/common.h"
#include "base/utf8.h"
#include "base/work_monitor.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/trie.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

struct tokenizer {
    vocabulary vocabulary;
    trie raw_tokens, normalized_tokens;
    bool uses_nfc, has_first_token;
    int32_t first_token; /* of a plain prompt */
    pre_tokenizer *pre_tokenizer;
    bpe bpe;
};

void token_list_append(token_list *list, int32_t id)
{
    if (list->count == list->capacity) {
        list->capacity = MAX(2 * list->capacity, 64);
        list->ids = xrealloc(list->ids, list->capacity, sizeof *list->ids);
    }
    list->ids[list->count++] = id;
}

void token_list_free(token_list *list)
{
    free(list->ids);
    *list = (token_list){0};
}

/* Points *text, which is valid UTF-8, at its normal form. Returns the memory to free after using it. */
static void *normalize(const tokenizer *t, span *text)
{
    if (!t->uses_nfc)
        return NULL;
    utf8proc_uint8_t *composed;
    utf8proc_ssize_t length =
        utf8proc_map((const utf8proc_uint8_t *)text->data, (utf8proc_ssize_t)text->length, &composed,
                     UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    if (length < 0)
        die("cannot normalise text: %s", utf8proc_errmsg(length));
    *text = (span){(const char *)composed, (size_t)length};
    return composed;
}

/* Checks the type of a section, if the file has it. */
static bool check_section(const json_object *file, const char *key, const char *supported, error *err)
{
    const json_object *section = json_field(file, key), *type = json_field(section, "type");
    return !section || json_is_text(type, supported) ||
           fail(err, "%s: type '%s' is not supported, only %s", key, json_span(type).data, supported);
}

static bool check_sections(const json_object *file, error *err)
{
    static const char *const required[] = {"model", "pre_tokenizer", "decoder"};
    for (size_t i = 0; i < COUNT_OF(required); i++)
        if (!json_require(file, required[i], err))
            return false;
    /* "truncation" and "padding" are defaults for batches, which transformers overrides at every call. */
    return check_section(file, "normalizer", "NFC", err) && check_section(file, "decoder", "ByteLevel", err);
}

/* Role and media markers that a tokenizer.json may leave without the `special` flag, as GLM's does <|image|>.
 */
static bool is_marker(span content)
{
    static const char *const markers[] = {"<|system|>", "<|user|>",  "<|assistant|>", "<|observation|>",
                                          "<|image|>",  "<|video|>", "<|audio|>"};
    for (size_t i = 0; i < COUNT_OF(markers); i++)
        if (span_equal(content, span_of(markers[i])))
            return true;
    return false;
}

static bool read_added_token(tokenizer *t, const json_object *token, error *err)
{
    int32_t id = 0;
    span content = {0};
    bool is_special = false, is_normalized = false;
    if (!json_require(token, "id", err) || !json_get_int32(token, "id", 0, VOCABULARY_MAX_ID, &id, err) ||
        !json_get_string(token, "content", &content, err) ||
        !json_get_bool(token, "special", &is_special, err) ||
        !json_get_bool(token, "normalized", &is_normalized, err))
        return false;
    if (content.length == 0)
        return fail(err, "token %d has no content", id);
    static const char *const unsupported[] = {"single_word", "lstrip", "rstrip"};
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (json_object_get_boolean(json_field(token, unsupported[i])))
            return fail(err, "'%s', set on %s, is not supported", unsupported[i], content.data);

    void *memory = is_normalized ? normalize(t, &content) : NULL;
    vocabulary_add(&t->vocabulary, id, content, is_special);
    trie_add(is_normalized ? &t->normalized_tokens : &t->raw_tokens, content, id,
             is_special || is_marker(content) ? ORIGIN_TEMPLATE : ORIGIN_MESSAGE);
    free(memory);
    return true;
}

/* Reads a TemplateProcessing step. It may put one token before a single text, and nothing after it. */
static bool read_template(tokenizer *t, const json_object *step, error *err)
{
    const json_object *parts = json_field(step, "single");
    size_t n_parts = json_count(parts);
    if (n_parts < 1 || n_parts > 2 || t->has_first_token ||
        !json_field(json_object_array_get_idx(parts, n_parts - 1), "Sequence"))
        return fail(err, "'TemplateProcessing' is not supported, unless it only puts one token first");
    if (n_parts == 1)
        return true;
    span name = json_span(json_field(json_field(json_object_array_get_idx(parts, 0), "SpecialToken"), "id"));
    const json_object *ids = json_field(json_field(json_field(step, "special_tokens"), name.data), "ids");
    int64_t id = 0;
    if (json_count(ids) != 1)
        return fail(err, "special_tokens must give one id for '%.200s'", name.data);
    t->has_first_token =
        json_to_int(json_object_array_get_idx(ids, 0), "ids", 0, t->vocabulary.size - 1, &id, err);
    t->first_token = (int32_t)id;
    return t->has_first_token;
}

static bool read_post_processor(tokenizer *t, const json_object *step, error *err)
{
    const json_object *type = json_field(step, "type"), *steps = json_field(step, "processors");
    if (!step || json_is_text(type, "ByteLevel"))
        return true;
    if (json_is_text(type, "TemplateProcessing"))
        return read_template(t, step, err);
    if (!json_is_text(type, "Sequence") || !json_object_is_type(steps, json_type_array))
        return fail(err, "type '%s' is not supported", json_span(type).data);
    for (size_t i = 0; i < json_object_array_length(steps); i++)
        if (!read_post_processor(t, json_object_array_get_idx(steps, i), err))
            return false;
    return true;
}

static bool read_sections(tokenizer *t, const json_object *file, error *err)
{
    json_object *added = NULL;
    if (!check_sections(file, err) || !json_get_array(file, "added_tokens", &added, err))
        return false;
    t->uses_nfc = json_field(file, "normalizer") != NULL;
    t->pre_tokenizer = pre_tokenizer_read(json_field(file, "pre_tokenizer"), err);
    if (!t->pre_tokenizer)
        return error_prefix(err, "pre_tokenizer");
    if (!bpe_read(&t->bpe, &t->vocabulary, json_field(file, "model"), err))
        return error_prefix(err, "model");
    for (size_t i = 0; added && i < json_object_array_length(added); i++)
        if (!read_added_token(t, json_object_array_get_idx(added, i), err))
            return error_prefix(err, "added_tokens");
    return read_post_processor(t, json_field(file, "post_processor"), err) ||
           error_prefix(err, "post_processor");
}

tokenizer *tokenizer_read(const json_object *file, error *err)
{
    tokenizer *t = xcalloc(1, sizeof *t);
    if (read_sections(t, file, err))
        return t;
    tokenizer_close(t);
    return NULL;
}

tokenizer *tokenizer_open(const char *path, error *err)
{
    json_object *file = json_read_file(path, err);
    if (!file)
        return NULL;
    tokenizer *t = tokenizer_read(file, err);
    if (!t)
        error_prefix(err, "%s", path);
    json_object_put(file);
    return t;
}

void tokenizer_close(tokenizer *t)
{
    if (!t)
        return;
    vocabulary_free(&t->vocabulary);
    trie_free(&t->raw_tokens);
    trie_free(&t->normalized_tokens);
    pre_tokenizer_free(t->pre_tokenizer);
    bpe_free(&t->bpe);
    free(t);
}

typedef struct {
    const tokenizer *tokenizer;
    bpe_scratch scratch;
    token_list *out;
    size_t n_unreserved; /* ids that the work monitor has not been told of */
} encoder;

static bool report_progress(encoder *e, size_t n_new_ids, error *err)
{
    const size_t IDS_A_CHECKPOINT = 1024;
    e->n_unreserved += n_new_ids;
    if (e->n_unreserved < IDS_A_CHECKPOINT)
        return true;
    size_t n_bytes = e->n_unreserved * sizeof *e->out->ids;
    e->n_unreserved = 0;
    return work_checkpoint(err) && work_reserve_memory(n_bytes, err);
}

static bool encode_word(void *context, span word, error *err)
{
    encoder *e = context;
    if (word.length > INT32_MAX)
        return fail(err, "a word of %zu bytes is too long", word.length);
    size_t old_count = e->out->count;
    return bpe_encode(&e->tokenizer->bpe, word, &e->scratch, e->out, err) &&
           report_progress(e, e->out->count - old_count, err);
}

/* A stage of encoding. `origins` has one entry for each byte of the text, or is null. */
typedef bool text_encoder(encoder *e, span text, const text_origin *origins, error *err);

static bool encode_ordinary_text(encoder *e, span text, const text_origin *origins, error *err)
{
    (void)origins;
    return pre_tokenizer_split(e->tokenizer->pre_tokenizer, text, encode_word, e, err);
}

/* Appends the added tokens that the trie finds, and passes the text between them to the next stage. */
static bool encode_around(encoder *e, const trie *tokens, span text, const text_origin *origins,
                          text_encoder *encode_gap, error *err)
{
    for (size_t at = 0; at < text.length;) {
        trie_match match = trie_search(tokens, text, origins, at);
        span gap = {text.data + at, match.start - at};
        if (gap.length > 0 && !encode_gap(e, gap, origins ? origins + at : NULL, err))
            return false;
        if (match.id >= 0)
            token_list_append(e->out, match.id);
        at = match.end;
    }
    return true;
}

/* The origins of the text's normal form, which has `n_normal_bytes`. Release them with free(). */
static text_origin *normalize_origins(const tokenizer *t, span text, const text_origin *origins,
                                      size_t n_normal_bytes)
{
    buffer normal = {0};
    text_origin least_trusted = ORIGIN_TEMPLATE;
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        while (end < text.length && origins[end] == origins[start])
            end++;
        span run = {text.data + start, end - start};
        free(normalize(t, &run));
        memset(buffer_extend(&normal, run.length), origins[start], run.length);
        least_trusted = MAX(least_trusted, origins[start]);
    }
    /* Characters of two origins were combined, so the boundaries are lost. Trust the least. */
    if (normal.length != n_normal_bytes) {
        buffer_truncate(&normal, 0);
        memset(buffer_extend(&normal, n_normal_bytes), least_trusted, n_normal_bytes);
    }
    return (text_origin *)normal.data;
}

static bool normalize_and_encode(encoder *e, span text, const text_origin *origins, error *err)
{
    const tokenizer *t = e->tokenizer;
    span normal = text;
    void *memory = normalize(t, &normal);
    text_origin *moved = origins && memory && !span_equal(normal, text)
                             ? normalize_origins(t, text, origins, normal.length)
                             : NULL;
    bool ok =
        encode_around(e, &t->normalized_tokens, normal, moved ? moved : origins, encode_ordinary_text, err);
    free(moved);
    free(memory);
    return ok;
}

bool tokenizer_encode_with_origins(const tokenizer *t, span text, const text_origin *origins, token_list *out,
                                   error *err)
{
    size_t n_valid = utf8_valid_length(text), old_count = out->count;
    if (n_valid < text.length)
        return fail(err, "the text is not UTF-8 at byte %zu", n_valid);
    encoder e = {.tokenizer = t, .out = out};
    bool ok = encode_around(&e, &t->raw_tokens, text, origins, normalize_and_encode, err);
    bpe_scratch_free(&e.scratch);
    if (!ok)
        out->count = old_count;
    return ok;
}

bool tokenizer_encode(const tokenizer *t, span text, token_list *out, error *err)
{
    return tokenizer_encode_with_origins(t, text, NULL, out, err);
}

void tokenizer_begin_prompt(const tokenizer *t, token_list *out)
{
    if (t->has_first_token)
        token_list_append(out, t->first_token);
}

int32_t tokenizer_size(const tokenizer *t)
{
    return t->vocabulary.size;
}

span tokenizer_bytes(const tokenizer *t, int32_t id)
{
    return vocabulary_bytes(&t->vocabulary, id);
}

bool tokenizer_is_special(const tokenizer *t, int32_t id)
{
    return id >= 0 && id < t->vocabulary.size && t->vocabulary.entries[id].is_special;
}

int32_t tokenizer_find(const tokenizer *t, span bytes)
{
    const trie *added[] = {&t->raw_tokens, &t->normalized_tokens};
    for (size_t i = 0; i < COUNT_OF(added); i++) {
        trie_match match = trie_search(added[i], bytes, NULL, 0);
        if (match.start == 0 && match.end == bytes.length)
            return match.id;
    }
    return vocabulary_find(&t->vocabulary, bytes);
}
