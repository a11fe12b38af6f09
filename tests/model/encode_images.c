/* usage: encode_images MODEL cpu|cuda bfloat16|float32 FILE...
 *
 * Writes FILE.pixels and FILE.embeddings, and prints each image's size in tokens and the seconds that the
 * encoder took. A dtype of "none" stops at the pixels. */
#include "chat/image.h"
#include "model/vision/vision_encoder.h"

#include <stdio.h>
#include <stdlib.h>

static error err;

static void need(bool ok)
{
    if (!ok)
        die("%s", err.message);
}

static void write_file(const char *path, const char *suffix, const void *data, size_t n_bytes)
{
    char name[4096];
    snprintf(name, sizeof name, "%s.%s", path, suffix);
    FILE *file = fopen(name, "wb");
    INVARIANT(file && fwrite(data, 1, n_bytes, file) == n_bytes && fclose(file) == 0);
}

static vision_image *read_image(const vision_config *config, const char *path)
{
    buffer file = {0};
    image seen = {0};
    need(buffer_read_file(&file, path, SIZE_MAX / 2, &err) && image_decode(buffer_span(&file), &seen, &err));
    vision_image *p = vision_image_create(config, seen.rgb, seen.width, seen.height);
    free(seen.rgb);
    buffer_free(&file);
    return p;
}

static double write_embeddings(vision_encoder *t, dispatcher *ops, const vision_image *p, int32_t width,
                               const char *path)
{
    device *dev = dispatcher_device(ops);
    int32_t n_tokens = image_grid_tokens(p->grid);
    size_t n_bytes = (size_t)n_tokens * (size_t)width * (size_t)dtype_bytes(dispatcher_activations(ops));
    size_t rows_bytes = (size_t)n_tokens * sizeof(batch_token);
    void *streams = device_alloc(dev, n_bytes, &err), *rows = device_alloc(dev, rows_bytes, &err);
    void *copy = xmalloc(n_bytes);
    need(streams && rows);
    device_set_bytes(dev, rows, 0, rows_bytes);
    double start = monotonic_seconds();
    vision_encoder_embed(t, (image_span){p, 0, n_tokens, 0},
                         &(embed_args){.batch.token_info = rows, .streams = streams, .n_streams = 1});
    need(device_wait(dev, &err));
    double seconds = monotonic_seconds() - start;
    device_download(dev, copy, streams, n_bytes);
    need(device_wait(dev, &err));
    write_file(path, "embeddings", copy, n_bytes);
    free(copy);
    device_free(dev, streams);
    device_free(dev, rows);
    return seconds;
}

int main(int argc, char **argv)
{
    static model_config config;
    INVARIANT(argc >= 4);
    bool runs_vision = strcmp(argv[3], "none") != 0;
    dtype activations = strcmp(argv[3], "float32") == 0 ? DTYPE_F32 : DTYPE_BF16;
    device *dev = device_open(strcmp(argv[2], "cpu") == 0 ? DEVICE_CPU : DEVICE_CUDA, &err);
    need(dev && config_read(&config, argv[1], &err));
    dispatcher *ops = dispatcher_create(dev, activations);
    model_weights *weights = weights_describe(&config, runs_vision ? argv[1] : NULL, activations, &err);
    need(weights);
    vision_encoder *t = vision_encoder_create(&config.checkpoint.vision, &weights->vision, ops,
                                              config.checkpoint.vision.max_tokens);
    if (runs_vision) {
        dispatcher_begin_planning(ops);
        vision_encoder_plan(t);
        need(dispatcher_end_planning(ops, &err) && dispatcher_allocate(ops, &err) &&
             vision_encoder_allocate(t, &err) && weights_load(weights, ops, &err));
    }
    for (int i = 4; i < argc; i++) {
        vision_image *p = read_image(&config.checkpoint.vision, argv[i]);
        write_file(argv[i], "pixels", p->pixels, p->n_bytes);
        double seconds =
            runs_vision ? write_embeddings(t, ops, p, config.checkpoint.hidden_size, argv[i]) : 0;
        printf("%d %d %g\n", p->grid.columns, p->grid.rows, seconds);
        vision_image_release(p);
    }
    vision_encoder_free(t);
    weights_free(weights);
    dispatcher_free(ops);
    device_close(dev);
}
