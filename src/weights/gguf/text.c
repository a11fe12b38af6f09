#include "weights/gguf/text.h"

#include "base/utf8.h"
#include "weights/gguf/files.h"

#define TOKENS "tokenizer.ggml.tokens"
#define TOKEN_TYPES "tokenizer.ggml.token_type"
#define MERGES "tokenizer.ggml.merges"

enum { TOKEN_NORMAL = 1, TOKEN_CONTROL = 3, TOKEN_USER_DEFINED = 4, TOKEN_UNUSED = 5 };

/* GGUF names a pre-tokenizer and does not describe it. This is GLM's tokenizer.json, without its tokens. */
static const char GLM_TOKENIZER[] =
    "{\"decoder\": {\"type\": \"ByteLevel\"}, \"added_tokens\": [],"
    " \"model\": {\"type\": \"BPE\", \"ignore_merges\": true, \"vocab\": {}},"
    " \"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": ["
    "  {\"type\": \"Split\", \"behavior\": \"Isolated\", \"pattern\": {\"Regex\": \""
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\\\r\\\\n\\\\p{L}\\\\p{N}]?\\\\p{L}+|\\\\p{N}{1,3}|"
    " ?[^\\\\s\\\\p{L}\\\\p{N}]+[\\\\r\\\\n]*|\\\\s*[\\\\r\\\\n]+|\\\\s+(?!\\\\S)|\\\\s+\"}},"
    "  {\"type\": \"ByteLevel\", \"use_regex\": false}]}}";

static bool check_kind(const json_object *metadata, error *err)
{
    static const char *const additions[] = {"tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"};
    const json_object *model = json_field(metadata, "tokenizer.ggml.model");
    const json_object *splitter = json_field(metadata, "tokenizer.ggml.pre");
    if (!json_is_text(model, "gpt2"))
        return fail(err, "tokenizer.ggml.model is \"%.200s\", but glim reads only \"gpt2\"",
                    json_span(model).data);
    if (!json_is_text(splitter, "glm4") && !json_is_text(splitter, "glm5"))
        return fail(err, "tokenizer.ggml.pre is \"%.200s\", but glim knows only \"glm4\" and \"glm5\"",
                    json_span(splitter).data);
    for (size_t i = 0; i < COUNT_OF(additions); i++)
        if (json_object_get_boolean(json_field(metadata, additions[i])))
            return fail(err, "%s is true, but GLM's tokenizer adds no token", additions[i]);
    return true;
}

static bool add_token(json_object *file, int32_t id, json_object *token, int32_t type, error *err)
{
    span text = json_span(token);
    if (type == TOKEN_UNUSED)
        return true;
    if (text.length == 0 || strlen(text.data) != text.length || !utf8_is_valid(text))
        return fail(err, "token %d is not text", id);
    if (type == TOKEN_NORMAL) {
        json_object *vocab = json_field(json_field(file, "model"), "vocab");
        if (json_field(vocab, text.data))
            return fail(err, "token %d repeats an earlier one", id);
        json_object_object_add(vocab, text.data, json_object_new_int(id));
        return true;
    }
    if (type != TOKEN_CONTROL && type != TOKEN_USER_DEFINED)
        return fail(err, "token %d is of type %d, which byte-level BPE lacks", id, type);
    json_object *added = json_object_new_object();
    json_object_object_add(added, "id", json_object_new_int(id));
    json_object_object_add(added, "content", json_object_get(token));
    json_object_object_add(added, "special", json_object_new_boolean(type == TOKEN_CONTROL));
    json_object_array_add(json_field(file, "added_tokens"), added);
    return true;
}

static bool require_array(const json_object *metadata, const char *key, json_object **out, error *err)
{
    return json_require(metadata, key, err) && json_get_array(metadata, key, out, err);
}

static bool fill_tokenizer(json_object *file, const json_object *metadata, error *err)
{
    json_object *tokens = NULL, *types = NULL, *merges = NULL;
    if (!check_kind(metadata, err) || !require_array(metadata, TOKENS, &tokens, err) ||
        !require_array(metadata, TOKEN_TYPES, &types, err) || !require_array(metadata, MERGES, &merges, err))
        return false;
    if (json_count(types) != json_count(tokens))
        return fail(err, TOKEN_TYPES " has %zu entries for %zu tokens", json_count(types),
                    json_count(tokens));
    for (size_t id = 0; id < json_count(tokens); id++)
        if (!add_token(file, (int32_t)id, json_object_array_get_idx(tokens, id),
                       json_object_get_int(json_object_array_get_idx(types, id)), err))
            return error_prefix(err, TOKENS);
    for (size_t i = 0; i < json_count(merges); i++)
        if (!utf8_is_valid(json_span(json_object_array_get_idx(merges, i))))
            return fail(err, MERGES ": merge %zu is not text", i + 1);
    json_object_object_add(json_field(file, "model"), "merges", json_object_get(merges));
    return true;
}

static bool fill_tokenizer_config(json_object *file, const json_object *metadata, error *err)
{
    static const struct {
        const char *key, *name;
    } specials[] = {
        {"tokenizer.ggml.bos_token_id", "bos_token"},
        {"tokenizer.ggml.eos_token_id", "eos_token"},
        {"tokenizer.ggml.padding_token_id", "pad_token"},
        {"tokenizer.ggml.unknown_token_id", "unk_token"},
    };
    json_object *tokens = NULL;
    span template = {0};
    if (!require_array(metadata, TOKENS, &tokens, err) ||
        !json_get_string(metadata, "tokenizer.chat_template", &template, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(specials); i++) {
        int32_t id = -1;
        if (!json_get_int32(metadata, specials[i].key, 0, (int32_t)json_count(tokens) - 1, &id, err))
            return false;
        if (id >= 0)
            json_object_object_add(file, specials[i].name,
                                   json_object_get(json_object_array_get_idx(tokens, (size_t)id)));
    }
    json_object_object_add(file, "chat_template",
                           json_object_get(json_field(metadata, "tokenizer.chat_template")));
    return true;
}

static json_object *read_as(const char *path, const char *skeleton,
                            bool (*fill)(json_object *, const json_object *, error *), error *err)
{
    json_object *metadata = gguf_read_metadata(path, true, err);
    if (!metadata)
        return NULL;
    json_object *file = json_parse_object(span_of(skeleton), err);
    INVARIANT(file);
    if (!fill(file, metadata, err)) {
        error_prefix(err, "%s", path);
        json_object_put(file);
        file = NULL;
    }
    json_object_put(metadata);
    return file;
}

json_object *gguf_read_tokenizer(const char *path, error *err)
{
    return read_as(path, GLM_TOKENIZER, fill_tokenizer, err);
}

json_object *gguf_read_tokenizer_config(const char *path, error *err)
{
    return read_as(path, "{}", fill_tokenizer_config, err);
}
