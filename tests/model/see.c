/* usage: see MODEL cpu|cuda bfloat16|float32 FILE...
 *
 * Writes FILE.pixels and FILE.embeddings, and prints each picture's size in tokens and the seconds that the
 * tower took. A dtype of "none" stops at the pixels. */
#include "chat/image.h"
#include "model/tower.h"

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

static picture *read_picture(const tower_config *config, const char *path)
{
    buffer file = {0};
    image seen = {0};
    need(buffer_read_file(&file, path, SIZE_MAX / 2, &err) && image_decode(buffer_span(&file), &seen, &err));
    picture *p = picture_create(config, seen.rgb, seen.width, seen.height);
    free(seen.rgb);
    buffer_free(&file);
    return p;
}

static double write_embeddings(tower *t, dispatcher *ops, const picture *p, int32_t width, const char *path)
{
    device *dev = dispatcher_device(ops);
    int32_t n_tokens = grid_tokens(p->grid);
    size_t n_bytes = (size_t)n_tokens * (size_t)width * (size_t)dtype_bytes(dispatcher_activations(ops));
    size_t rows_bytes = (size_t)n_tokens * sizeof(batch_row);
    void *streams = device_alloc(dev, n_bytes, &err), *rows = device_alloc(dev, rows_bytes, &err);
    void *copy = xmalloc(n_bytes);
    need(streams && rows);
    device_set_bytes(dev, rows, 0, rows_bytes);
    double start = monotonic_seconds();
    tower_embed(t, (picture_rows){p, 0, n_tokens, 0},
                &(embed_args){.batch.rows = rows, .streams = streams, .n_streams = 1});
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
    bool runs_tower = strcmp(argv[3], "none") != 0;
    dtype activations = strcmp(argv[3], "float32") == 0 ? DTYPE_F32 : DTYPE_BF16;
    device *dev = device_open(strcmp(argv[2], "cpu") == 0 ? DEVICE_CPU : DEVICE_CUDA, &err);
    need(dev && config_read(&config, argv[1], &err));
    dispatcher *ops = dispatcher_create(dev, activations);
    model_weights *weights = weights_describe(&config, runs_tower ? argv[1] : NULL, activations, &err);
    need(weights);
    tower *t = tower_create(&config.tower, &weights->tower, ops, config.tower.max_tokens);
    if (runs_tower) {
        dispatcher_begin_planning(ops);
        tower_plan(t);
        need(dispatcher_end_planning(ops, &err) && dispatcher_allocate(ops, &err) &&
             tower_allocate(t, &err) && weights_load(weights, ops, &err));
    }
    for (int i = 4; i < argc; i++) {
        picture *p = read_picture(&config.tower, argv[i]);
        write_file(argv[i], "pixels", p->pixels, p->n_bytes);
        double seconds = runs_tower ? write_embeddings(t, ops, p, config.hidden_size, argv[i]) : 0;
        printf("%d %d %g\n", p->grid.columns, p->grid.rows, seconds);
        picture_release(p);
    }
    tower_free(t);
    weights_free(weights);
    dispatcher_free(ops);
    device_close(dev);
}
