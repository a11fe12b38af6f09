#include "text/tokenizer/pre_tokenizer.h"

#include "base/common.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_STAGES = 8 };

struct pre_tokenizer {
    pcre2_code *stages[MAX_STAGES];
    int n_stages;
    pcre2_match_context *limits;
    bool is_byte_level;
};

/* PCRE2's own \s also takes U+180E, which is not white space. */
#define WHITE_SPACE "\\t-\\r\\x{85}\\p{Z}"

/* What ByteLevel's use_regex stands for. */
#define GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

static bool translate_escape(char letter, bool in_class, buffer *out, error *err)
{
    if (strchr("wWbBhHvV", letter) || (letter == 'S' && in_class))
        return fail(err, "\\%c%s is not supported", letter, in_class ? " in a class" : "");
    if (letter == 's')
        buffer_append_text(out, in_class ? WHITE_SPACE : "[" WHITE_SPACE "]");
    else if (letter == 'S')
        buffer_append_text(out, "[^" WHITE_SPACE "]");
    else
        buffer_printf(out, "\\%c", letter);
    return true;
}

/* Files are written for Oniguruma. Rewrites or refuses what PCRE2 would read differently. */
static bool translate(span pattern, buffer *out, error *err)
{
    bool in_class = false;
    for (size_t at = 0; at < pattern.length; at++) {
        const char *rest = pattern.data + at;
        if (*rest == '\\' && at + 1 < pattern.length) {
            if (!translate_escape(pattern.data[++at], in_class, out, err))
                return false;
            continue;
        }
        if (in_class && (*rest == '[' || strncmp(rest, "&&", 2) == 0))
            return fail(err, "nested and intersected classes are not supported");
        in_class = *rest == '[' || (in_class && *rest != ']');
        buffer_append_byte(out, *rest);
    }
    return true;
}

static bool fail_with_code(error *err, int code)
{
    PCRE2_UCHAR message[256];
    pcre2_get_error_message(code, message, sizeof message);
    return fail(err, "%s", (const char *)message);
}

static bool add_stage(pre_tokenizer *s, span pattern, error *err)
{
    if (s->n_stages == MAX_STAGES)
        return fail(err, "more than %d splits are not supported", MAX_STAGES);
    buffer translated = {0};
    pcre2_code *code = NULL;
    if (translate(pattern, &translated, err)) {
        int problem;
        PCRE2_SIZE offset;
        code = pcre2_compile((PCRE2_SPTR)buffer_span(&translated).data, translated.length,
                             PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &problem,
                             &offset, NULL);
        if (!code)
            fail_with_code(err, problem);
    }
    buffer_free(&translated);
    if (!code)
        return error_prefix(err, "pattern %s", pattern.data);
    /* Where the system forbids generated code, the interpreter finds the same matches. */
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    s->stages[s->n_stages++] = code;
    return true;
}

static bool read_split(pre_tokenizer *s, const json_object *step, error *err)
{
    const json_object *behavior = json_field(step, "behavior");
    span pattern = json_span(json_field(json_field(step, "pattern"), "Regex"));
    if (!json_is_text(behavior, "Isolated"))
        return fail(err, "Split's behavior '%s' is not supported, only Isolated", json_span(behavior).data);
    if (pattern.length == 0)
        return fail(err, "Split's pattern must be a Regex");
    /* "invert" swaps matches and gaps, which Isolated treats alike. */
    return add_stage(s, pattern, err);
}

static bool read_digits(pre_tokenizer *s, const json_object *step, error *err)
{
    bool individual = false;
    return json_get_bool(step, "individual_digits", &individual, err) &&
           add_stage(s, span_of(individual ? "\\p{N}" : "\\p{N}+"), err);
}

static bool read_byte_level(pre_tokenizer *s, const json_object *step, error *err)
{
    bool add_prefix_space = false, use_regex = true;
    if (!json_get_bool(step, "add_prefix_space", &add_prefix_space, err) ||
        !json_get_bool(step, "use_regex", &use_regex, err))
        return false;
    if (add_prefix_space)
        return fail(err, "ByteLevel's 'add_prefix_space' is not supported");
    s->is_byte_level = true;
    return !use_regex || add_stage(s, span_of(GPT2_PATTERN), err);
}

static bool read_step(pre_tokenizer *s, const json_object *step, error *err)
{
    const json_object *type = json_field(step, "type"), *steps = json_field(step, "pretokenizers");
    if (s->is_byte_level)
        return fail(err, "'%s' after ByteLevel is not supported", json_span(type).data);
    if (json_is_text(type, "Split"))
        return read_split(s, step, err);
    if (json_is_text(type, "Digits"))
        return read_digits(s, step, err);
    if (json_is_text(type, "ByteLevel"))
        return read_byte_level(s, step, err);
    if (!json_is_text(type, "Sequence") || !json_object_is_type(steps, json_type_array))
        return fail(err, "type '%s' is not supported", json_span(type).data);
    for (size_t i = 0; i < json_object_array_length(steps); i++)
        if (!read_step(s, json_object_array_get_idx(steps, i), err))
            return false;
    return true;
}

pre_tokenizer *pre_tokenizer_read(const json_object *config, error *err)
{
    pre_tokenizer *s = xcalloc(1, sizeof *s);
    /* One run of white space can backtrack once for each character, far past the default limit. */
    s->limits = pcre2_match_context_create(NULL);
    INVARIANT(s->limits);
    pcre2_set_match_limit(s->limits, UINT32_MAX);
    if (read_step(s, config, err) && (s->is_byte_level || fail(err, "ByteLevel is missing")))
        return s;
    pre_tokenizer_free(s);
    return NULL;
}

void pre_tokenizer_free(pre_tokenizer *s)
{
    if (!s)
        return;
    for (int i = 0; i < s->n_stages; i++)
        pcre2_code_free(s->stages[i]);
    pcre2_match_context_free(s->limits);
    free(s);
}

typedef struct {
    const pre_tokenizer *pre_tokenizer;
    pcre2_match_data *match;
    word_handler *handle;
    void *context;
    error *err;
} split;

static bool run_stage(const split *job, int stage, span text)
{
    const pre_tokenizer *s = job->pre_tokenizer;
    if (text.length == 0)
        return true;
    if (stage == s->n_stages)
        return job->handle(job->context, text, job->err);
    for (size_t at = 0; at < text.length;) {
        int result = pcre2_match(s->stages[stage], (PCRE2_SPTR)text.data, text.length, at,
                                 PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, job->match, s->limits);
        if (result == PCRE2_ERROR_NOMATCH)
            return run_stage(job, stage + 1, (span){text.data + at, text.length - at});
        if (result < 0)
            return fail_with_code(job->err, result) || error_prefix(job->err, "cannot split the text");
        const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(job->match);
        size_t start = bounds[0], end = bounds[1];
        if (!run_stage(job, stage + 1, (span){text.data + at, start - at}) ||
            !run_stage(job, stage + 1, (span){text.data + start, end - start}))
            return false;
        at = end;
    }
    return true;
}

bool pre_tokenizer_split(const pre_tokenizer *s, span text, word_handler *handle, void *context, error *err)
{
    split job = {s, pcre2_match_data_create(1, NULL), handle, context, err};
    INVARIANT(job.match);
    bool ok = run_stage(&job, 0, text);
    pcre2_match_data_free(job.match);
    return ok;
}
