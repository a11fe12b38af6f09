/* The sizes follow transformers' Glm5NextImageProcessor exactly, including its rounding. */
#include "model/vision/image.h"

#include "model/vision/bicubic.h"

#include <math.h>
#include <stdlib.h>

static image_grid grid_around(int64_t width, int64_t height, int32_t side)
{
    return (image_grid){(int32_t)CEIL_DIV(width, side), (int32_t)CEIL_DIV(height, side)};
}

static int64_t area_of(image_grid grid)
{
    return (int64_t)grid.columns * grid.rows;
}

/* Searches for the tallest size that keeps the image's aspect ratio and stays within max_tokens. */
static image_grid largest_grid(const vision_config *config, int64_t width, int64_t height)
{
    image_grid best = {1, 1};
    for (int64_t low = 1, high = height; low <= high;) {
        int64_t tried = (low + high) / 2;
        image_grid grid = grid_around(MAX(width * tried / height, 1), tried, vision_token_side(config));
        if (area_of(grid) <= config->max_tokens) {
            best = grid;
            low = tried + 1;
        } else {
            high = tried - 1;
        }
    }
    return best;
}

static double min_pixels(const vision_config *config)
{
    return (double)config->min_tokens * vision_token_side(config) * vision_token_side(config);
}

image_grid image_grid_for(const vision_config *config, int32_t width, int32_t height)
{
    int32_t side = vision_token_side(config);
    image_grid grid = grid_around(width, height, side);
    if (area_of(grid) < config->min_tokens) {
        double scale = sqrt(min_pixels(config) / ((double)width * height));
        grid = grid_around((int64_t)ceil(width * scale), (int64_t)ceil(height * scale), side);
    }
    return area_of(grid) > config->max_tokens ? largest_grid(config, width, height) : grid;
}

static int32_t scaled_side(int32_t side, double scale, int32_t room)
{
    return MAX(MIN((int32_t)floor(side * scale), room), 1);
}

vision_image *vision_image_create(const vision_config *config, const uint8_t *rgb, int32_t width,
                                  int32_t height)
{
    image_grid grid = image_grid_for(config, width, height);
    int32_t canvas_width = grid.columns * vision_token_side(config);
    int32_t canvas_height = grid.rows * vision_token_side(config);
    double scale = fmin((double)canvas_width / width, (double)canvas_height / height);
    if ((double)width * height >= min_pixels(config))
        scale = fmin(scale, 1);

    size_t n_bytes = vision_pixel_bytes(config, image_grid_tokens(grid));
    vision_image *p = xcalloc(1, sizeof *p + n_bytes);
    atomic_init(&p->n_references, 1);
    p->grid = grid;
    p->n_bytes = n_bytes;
    rgb_size content = {scaled_side(width, scale, canvas_width), scaled_side(height, scale, canvas_height)};
    bicubic_resize(p->pixels, 3 * (size_t)canvas_width, content, rgb, (rgb_size){width, height});
    p->digest = block_hash_of_image(grid.columns, (span){(const char *)p->pixels, n_bytes});
    return p;
}

vision_image *vision_image_retain(vision_image *p)
{
    atomic_fetch_add(&p->n_references, 1);
    return p;
}

void vision_image_release(vision_image *p)
{
    if (p && atomic_fetch_sub(&p->n_references, 1) == 1)
        free_large(p);
}
