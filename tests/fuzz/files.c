/* The files of a checkpoint, and images. */
#include "chat/image.h"
#include "fuzz/targets.h"
#include "model/model.h"
#include "text/jinja.h"
#include "text/tokenizer.h"
#include "weights/checkpoint.h"
#include "weights/gguf/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static error err;

static void describe_model(const model_config *config)
{
    weights_free(weights_describe(config, NULL, DTYPE_BF16, &err));
    free(model_state_layout(config, DTYPE_BF16));
}

void fuzz_config(span input)
{
    static model_config config;
    if (config_parse(&config, input, &err))
        describe_model(&config);

    static model_config target;
    if (draft_config_parse(&target.draft, input, NULL, &err)) {
        config = config_of_draft_model(&target);
        describe_model(&config);
    }
}

static void use_tokenizer(json_object *file)
{
    tokenizer *t = file ? tokenizer_read(file, &err) : NULL;
    token_list tokens = {0};
    if (t && tokenizer_encode(t, span_of("It's 12345  你好<|user|>\r\n\tab"), &tokens, &err))
        for (size_t i = 0; i < tokens.count; i++)
            INVARIANT(tokens.ids[i] >= 0 && tokens.ids[i] < tokenizer_size(t));
    token_list_free(&tokens);
    tokenizer_close(t);
    json_object_put(file);
}

void fuzz_tokenizer(span input)
{
    use_tokenizer(json_parse_object(input, &err));
}

/* As the only file of a folder. */
static void with_file(const char *name, span input, void (*use)(const char *folder))
{
    char folder[] = "/tmp/glim-fuzz-XXXXXX", path[64];
    INVARIANT(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "wb");
    INVARIANT(file && fwrite(input.data, 1, input.length, file) == input.length && fclose(file) == 0);
    use(folder);
    INVARIANT(unlink(path) == 0 && rmdir(folder) == 0);
}

static void open_checkpoint(const char *folder)
{
    checkpoint_close(checkpoint_open(folder, &err));
}

void fuzz_safetensors(span input)
{
    with_file("model.safetensors", input, open_checkpoint);
}

static void open_gguf(const char *folder)
{
    static model_config config;
    open_checkpoint(folder);
    if (config_read(&config, folder, &err)) {
        describe_model(&config);
        weights_free(weights_describe(&config, folder, DTYPE_BF16, &err));
    }
    use_tokenizer(gguf_read_tokenizer(folder, &err));
    json_object_put(gguf_read_tokenizer_config(folder, &err));
}

void fuzz_gguf(span input)
{
    with_file("model.gguf", input, open_gguf);
}

void fuzz_image(span input)
{
    const int64_t QUICK_PIXELS = 1 << 18;
    static vision_config small = {.patch_side = 14, .merge = 2, .min_tokens = 16, .max_tokens = 64};
    image measured, decoded;
    if (!image_measure(input, &measured, &err) || (int64_t)measured.width * measured.height > QUICK_PIXELS ||
        !image_decode(input, &decoded, &err))
        return;
    INVARIANT(decoded.width == measured.width && decoded.height == measured.height);
    vision_image *p = vision_image_create(&small, decoded.rgb, decoded.width, decoded.height);
    INVARIANT(image_grid_tokens(p->grid) <= small.max_tokens);
    vision_image_release(p);
    free(decoded.rgb);
}

void fuzz_jinja(span input)
{
    static const char variables[] =
        "{\"messages\": [{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \" é \"}]},"
        "{\"role\": \"assistant\", \"content\": \"a</think>b\", \"tool_calls\": [{\"id\": \"1\", "
        "\"function\":"
        "{\"name\": \"f\", \"arguments\": {\"x\": 1.5}}}]}, {\"role\": \"tool\", \"tool_call_id\": \"1\","
        "\"content\": \"\"}], \"tools\": [{\"function\": {\"name\": \"f\"}}], \"add_generation_prompt\": "
        "true}";
    jinja_template *template = jinja_compile(input, &err);
    if (!template)
        return;
    json_object *context = json_parse_object(span_of(variables), &err);
    buffer text = {0};
    jinja_render(template, context, NULL, &text, NULL, &err);
    buffer_free(&text);
    json_object_put(context);
    jinja_free(template);
}
