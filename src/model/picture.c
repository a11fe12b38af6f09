/* Sizes follow transformers' Glm5NextImageProcessor, down to where it rounds. */
#include "model/picture.h"

#include "model/bicubic.h"

#include <math.h>
#include <stdlib.h>

static picture_grid grid_around(int64_t width, int64_t height, int32_t side)
{
    return (picture_grid){(int32_t)CEIL_DIV(width, side), (int32_t)CEIL_DIV(height, side)};
}

static int64_t area_of(picture_grid grid)
{
    return (int64_t)grid.columns * grid.rows;
}

/* Around the tallest copy that has the picture's proportions and is within the bound. */
static picture_grid largest_grid(const tower_config *config, int64_t width, int64_t height)
{
    picture_grid best = {1, 1};
    for (int64_t low = 1, high = height; low <= high;) {
        int64_t tried = (low + high) / 2;
        picture_grid grid = grid_around(MAX(width * tried / height, 1), tried, tower_token_side(config));
        if (area_of(grid) <= config->max_tokens) {
            best = grid;
            low = tried + 1;
        } else {
            high = tried - 1;
        }
    }
    return best;
}

static double fewest_pixels(const tower_config *config)
{
    return (double)config->min_tokens * tower_token_side(config) * tower_token_side(config);
}

picture_grid picture_grid_for(const tower_config *config, int32_t width, int32_t height)
{
    int32_t side = tower_token_side(config);
    picture_grid grid = grid_around(width, height, side);
    if (area_of(grid) < config->min_tokens) {
        double scale = sqrt(fewest_pixels(config) / ((double)width * height));
        grid = grid_around((int64_t)ceil(width * scale), (int64_t)ceil(height * scale), side);
    }
    return area_of(grid) > config->max_tokens ? largest_grid(config, width, height) : grid;
}

static int32_t scaled_side(int32_t side, double scale, int32_t room)
{
    return MAX(MIN((int32_t)floor(side * scale), room), 1);
}

picture *picture_create(const tower_config *config, const uint8_t *rgb, int32_t width, int32_t height)
{
    picture_grid grid = picture_grid_for(config, width, height);
    int32_t canvas_width = grid.columns * tower_token_side(config);
    int32_t canvas_height = grid.rows * tower_token_side(config);
    double scale = fmin((double)canvas_width / width, (double)canvas_height / height);
    if ((double)width * height >= fewest_pixels(config))
        scale = fmin(scale, 1);

    size_t n_bytes = tower_pixel_bytes(config, grid_tokens(grid));
    picture *p = xcalloc(1, sizeof *p + n_bytes);
    atomic_init(&p->n_references, 1);
    p->grid = grid;
    p->n_bytes = n_bytes;
    rgb_size content = {scaled_side(width, scale, canvas_width), scaled_side(height, scale, canvas_height)};
    bicubic_resize(p->pixels, 3 * (size_t)canvas_width, content, rgb, (rgb_size){width, height});
    p->digest = prefix_key_of_picture(grid.columns, (span){(const char *)p->pixels, n_bytes});
    return p;
}

picture *picture_retain(picture *p)
{
    atomic_fetch_add(&p->n_references, 1);
    return p;
}

void picture_release(picture *p)
{
    if (p && atomic_fetch_sub(&p->n_references, 1) == 1)
        free(p);
}
