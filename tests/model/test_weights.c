/* Loading: what reaches the device, by the CPU's path and by the staged one that a GPU takes. */
#include "model/weights.h"
#include "ops/backend.h"
#include "weights/checkpoint.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define FLASH "tiny/tiny-flash"
#define DSA "tiny/tiny-dsa"

/* ---- A fake GPU on the CPU, whose uploads from pinned memory run as late as they are allowed to ---- */

typedef struct {
    void *to;
    const void *from;
    size_t n_bytes;
} upload;

static struct {
    device_backend backend;
    span pinned[2];
    upload queue[256];
    size_t n_pinned, n_queued, n_done;
} late;

static void run_uploads(size_t count)
{
    for (; late.n_done < count; late.n_done++)
        memcpy(late.queue[late.n_done].to, late.queue[late.n_done].from, late.queue[late.n_done].n_bytes);
}

static void *late_alloc_host(device *d, size_t n_bytes, error *err)
{
    void *memory = late.backend.alloc(d, n_bytes, err);
    assert_true(late.n_pinned < COUNT_OF(late.pinned));
    late.pinned[late.n_pinned++] = (span){memory, n_bytes};
    return memory;
}

static void late_free_host(device *d, void *memory)
{
    assert_int_equal(late.n_done, late.n_queued);
    late.n_pinned--;
    late.backend.free(d, memory);
}

static void late_upload(device *d, void *to, const void *from, size_t n_bytes)
{
    (void)d;
    assert_true(late.n_queued < COUNT_OF(late.queue));
    late.queue[late.n_queued++] = (upload){to, from, n_bytes};
    for (size_t i = 0; i < late.n_pinned; i++)
        if (from == late.pinned[i].data && n_bytes <= late.pinned[i].length)
            return;
    run_uploads(late.n_queued);
}

/* The CPU's events have room for a count. */
static void late_record(device *d, device_event *event)
{
    (void)d;
    *(size_t *)event = late.n_queued;
}

static bool late_event_wait(device *d, device_event *event, error *err)
{
    (void)d, (void)err;
    run_uploads(*(size_t *)event);
    return true;
}

static bool late_wait(device *d, error *err)
{
    return late_event_wait(d, (device_event *)&late.n_queued, err);
}

static void disguise(device *d)
{
    late.n_queued = late.n_done = 0;
    late.backend = *d->backend;
    late.backend.alloc_host = late_alloc_host;
    late.backend.free_host = late_free_host;
    late.backend.upload = late_upload;
    late.backend.event_record = late_record;
    late.backend.event_wait = late_event_wait;
    late.backend.wait = late_wait;
    d->backend = &late.backend;
    d->info.kind = DEVICE_CUDA;
}

/* ---- Models ---- */

typedef struct {
    model_config config;
    device *dev;
    dispatcher *ops;
    model_weights *weights;
    checkpoint *files;
} model;

static model describe(const char *folder, dtype activations)
{
    model m;
    error err;
    assert_true(config_read(&m.config, folder, &err));
    m.dev = device_open(DEVICE_CPU, &err);
    m.ops = dispatcher_create(m.dev, activations);
    m.files = checkpoint_open(folder, &err);
    m.weights = weights_describe(&m.config, folder, activations, &err);
    assert_non_null(m.weights);
    return m;
}

static void load(const model *m)
{
    error err;
    if (!weights_load(m->weights, m->ops, &err))
        fail_msg("%s", err.message);
}

static void release(model *m)
{
    checkpoint_close(m->files);
    weights_free(m->weights);
    dispatcher_free(m->ops);
    device_close(m->dev);
}

/* A tensor's bytes, straight from its file. The caller frees them. */
static void *stored_bytes(const model *m, const char *name, size_t *n_bytes)
{
    error err;
    ptrdiff_t place = checkpoint_find(m->files, name);
    assert_true(place >= 0);
    *n_bytes = (size_t)m->files->tensors[place]->n_bytes;
    void *bytes = xmalloc(*n_bytes);
    assert_true(stored_read(m->files->tensors[place], 0, *n_bytes, bytes, &err));
    return bytes;
}

static void assert_as_stored(const model *m, const void *loaded, const char *name)
{
    size_t n_bytes;
    void *bytes = stored_bytes(m, name, &n_bytes);
    assert_true(memcmp(loaded, bytes, n_bytes) == 0);
    free(bytes);
}

/* ---- Tests ---- */

static void describing_gives_formats_and_shapes_without_data(void **state)
{
    (void)state;
    model m = describe(DSA, DTYPE_BF16);
    const layer_weights *layer = &m.weights->layers[1];
    assert_true(layer->mla.kv_a.format == FORMAT_FP8_BLOCK && layer->mla.kv_a.n_out == 576);
    assert_true(layer->mla.k_up.format == FORMAT_BF16 && layer->mla.k_up.n_out == 4 * 512);
    assert_true(layer->moe.router.format == FORMAT_BF16 && layer->moe.resident.down.arena.n_out == 256);
    assert_true(!layer->mla.kv_a.data && !layer->mla.kv_a.scales && !layer->moe.resident.down.table);
    assert_int_equal(m.weights->layers[2].indexer.key.n_out, 0);
    release(&m);
}

/* Guards against rounding the router's bias to BF16, which would make values as close as these equal. */
static void fp8_codes_and_the_router_bias_arrive_bit_for_bit(void **state)
{
    (void)state;
    model m = describe(DSA, DTYPE_BF16);
    load(&m);
    const moe_weights *moe = &m.weights->layers[2].moe;
    assert_as_stored(&m, moe->router_bias, "model.layers.2.mlp.gate.e_score_correction_bias");
    assert_true(bf16_to_float(bf16_from_float(moe->router_bias[0])) != moe->router_bias[0]);
    assert_as_stored(&m, moe->resident.up.table[7].data, "model.layers.2.mlp.experts.7.up_proj.weight");
    assert_as_stored(&m, moe->resident.up.table[7].scales,
                     "model.layers.2.mlp.experts.7.up_proj.weight_scale_inv");
    assert_ptr_equal(moe->resident.up.table[7].data,
                     (const uint8_t *)moe->resident.up.arena.data + (size_t)7 * 256 * 256);
    release(&m);
}

/* Heads of 192 rows cross the boundaries of FP8's blocks of scales. */
static void kv_b_proj_is_scaled_and_then_split(void **state)
{
    (void)state;
    enum { HEADS = 4, NOPE = 64, VALUE = 128, RANK = 512 };
    model m = describe(DSA, DTYPE_F32);
    load(&m);
    size_t n_bytes;
    uint8_t *codes = stored_bytes(&m, "model.layers.0.self_attn.kv_b_proj.weight", &n_bytes);
    float *scales = stored_bytes(&m, "model.layers.0.self_attn.kv_b_proj.weight_scale_inv", &n_bytes);
    const float *k_up = m.weights->layers[0].mla.k_up.data, *v_up = m.weights->layers[0].mla.v_up.data;
    for (int row = 0; row < HEADS * (NOPE + VALUE); row++) {
        int head = row / (NOPE + VALUE), within = row % (NOPE + VALUE);
        for (int i = 0; i < RANK; i++) {
            float loaded = within < NOPE ? k_up[(head * RANK + i) * NOPE + within]
                                         : v_up[(head * VALUE + within - NOPE) * RANK + i];
            assert_true(loaded == fp8_to_float(codes[row * RANK + i]) * scales[row / 128 * 4 + i / 128]);
        }
    }
    free(codes);
    free(scales);
    release(&m);
}

static void rope_frequencies_are_those_of_transformers_to_the_bit(void **state)
{
    (void)state;
    model m = describe(DSA, DTYPE_BF16);
    load(&m);
    const float *f = m.weights->rope_frequencies;
    assert_true(f[0] == 1 && f[1] == 0x1.379098p-1F && f[7] == 0x1.fa4132p-6F && f[31] == 0x1.b91ff2p-23F);
    release(&m);
}

static void staged_uploads_never_overwrite_a_buffer_in_flight(void **state)
{
    (void)state;
    model m = describe(FLASH, DTYPE_BF16);
    disguise(m.dev);
    load(&m);
    assert_as_stored(&m, m.weights->embedding.data, "model.language_model.embed_tokens.weight");
    for (int layer = 1; layer < m.config.checkpoint.n_layers; layer++) {
        for (int expert = 0; expert < m.config.checkpoint.moe.n_experts; expert++) {
            buffer name = {0};
            expert_pointers loaded = m.weights->layers[layer].moe.resident.down.table[expert];
            buffer_printf(&name, "model.language_model.layers.%d.mlp.experts.%d.down_proj.weight", layer,
                          expert);
            assert_as_stored(&m, loaded.data, name.data);
            buffer_append_text(&name, "_scale_inv");
            assert_as_stored(&m, loaded.scales, name.data);
            buffer_free(&name);
        }
    }
    release(&m);
}

static void dummy_weights_take_the_formats_of_the_official_release(void **state)
{
    (void)state;
    const char *const folders[] = {FLASH, DSA};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        error err;
        model m = describe(folders[i], DTYPE_BF16);
        model_weights *dummy = weights_describe(&m.config, NULL, DTYPE_BF16, &err);
        assert_int_equal(dummy->device_bytes, m.weights->device_bytes);
        assert_int_equal(dummy->layers[1].indexer.key.format, m.weights->layers[1].indexer.key.format);
        weights_free(dummy);

        m.config.checkpoint.formats =
            (declared_formats){.experts = FORMAT_BF16, .experts_down = FORMAT_BF16, .matrices = FORMAT_BF16};
        dummy = weights_describe(&m.config, NULL, DTYPE_BF16, &err);
        assert_int_equal(dummy->layers[1].moe.resident.gate.arena.format, FORMAT_BF16);
        weights_free(dummy);
        release(&m);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(describing_gives_formats_and_shapes_without_data),
        cmocka_unit_test(fp8_codes_and_the_router_bias_arrive_bit_for_bit),
        cmocka_unit_test(kv_b_proj_is_scaled_and_then_split),
        cmocka_unit_test(rope_frequencies_are_those_of_transformers_to_the_bit),
        cmocka_unit_test(staged_uploads_never_overwrite_a_buffer_in_flight),
        cmocka_unit_test(dummy_weights_take_the_formats_of_the_official_release),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
