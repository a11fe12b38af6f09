#include "chat/image.h"

#include "base/common.h"
#include "base/work_monitor.h"
#include "chat/image/formats.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* ---- For the readers ---- */

bool stored_image_set_size(stored_image *s, int64_t width, int64_t height, error *err)
{
    if (width < 1 || height < 1 || MAX(width, height) > IMAGE_MAX_SIDE || width * height > IMAGE_MAX_PIXELS)
        return fail(
            err, "it claims %" PRId64 " x %" PRId64 " pixels, but the limit is %d in all, and 1 to %d a side",
            width, height, IMAGE_MAX_PIXELS, IMAGE_MAX_SIDE);
    s->width = (int32_t)width;
    s->height = (int32_t)height;
    return true;
}

static size_t pixel_bytes(const stored_image *s)
{
    return s->layout == PIXELS_RGB ? 3 : 4;
}

static size_t count_pixels(const stored_image *s)
{
    return (size_t)s->width * (size_t)s->height;
}

bool stored_image_allocate(stored_image *s, pixel_layout layout, error *err)
{
    s->layout = layout;
    if (!work_reserve_memory(count_pixels(s) * pixel_bytes(s), err))
        return false;
    s->pixels = calloc(count_pixels(s), pixel_bytes(s));
    return s->pixels || fail(err, "there is no memory for %d x %d pixels", s->width, s->height);
}

uint8_t *stored_image_row(const stored_image *s, int32_t y)
{
    return s->pixels + (size_t)y * (size_t)s->width * pixel_bytes(s);
}

/* ---- Converting stored pixels to upright RGB ---- */

/* Converts in place. As in Pillow, CMYK is converted without a colour profile. */
static void convert_to_rgb(stored_image *s)
{
    size_t n_pixels = s->layout == PIXELS_RGB ? 0 : count_pixels(s);
    for (size_t i = 0; i < n_pixels && (i % 65536 != 0 || work_may_continue()); i++) {
        uint8_t pixel[4];
        memcpy(pixel, s->pixels + 4 * i, sizeof pixel);
        unsigned opacity = pixel[3], background = s->layout == PIXELS_RGBA ? 255 * (255 - opacity) : 0;
        for (size_t channel = 0; channel < 3; channel++)
            s->pixels[3 * i + channel] = (uint8_t)((pixel[channel] * opacity + background + 127) / 255);
    }
    s->layout = PIXELS_RGB;
}

static bool is_sideways(const stored_image *s)
{
    return s->orientation >= 5;
}

static bool apply_orientation(stored_image *s, error *err)
{
    if (s->orientation < 2)
        return true;
    static const bool starts_right[9] = {[2] = true, [3] = true, [7] = true, [8] = true};
    static const bool starts_below[9] = {[3] = true, [4] = true, [6] = true, [7] = true};
    ptrdiff_t along_row = starts_right[s->orientation] ? -3 : 3;
    ptrdiff_t along_column = (ptrdiff_t)s->width * (starts_below[s->orientation] ? -3 : 3);
    const uint8_t *corner =
        stored_image_row(s, along_column < 0 ? s->height - 1 : 0) + (along_row < 0 ? 3 * (s->width - 1) : 0);
    ptrdiff_t across = is_sideways(s) ? along_column : along_row;
    ptrdiff_t down = is_sideways(s) ? along_row : along_column;

    stored_image upright = {.width = is_sideways(s) ? s->height : s->width,
                            .height = is_sideways(s) ? s->width : s->height};
    if (!stored_image_allocate(&upright, PIXELS_RGB, err))
        return false;
    for (int32_t y = 0; y < upright.height && work_may_continue(); y++) {
        uint8_t *row = stored_image_row(&upright, y);
        for (ptrdiff_t x = 0; x < upright.width; x++)
            memcpy(row + 3 * x, corner + y * down + x * across, 3);
    }
    free(s->pixels);
    *s = upright;
    return true;
}

/* ---- Formats ---- */

static const struct {
    const char *name, *signature;
    size_t signature_at;
    image_reader *read; /* null for a format that is recognised only so that the error can name it */
} formats[] = {
    {"JPEG", "\xFF\xD8\xFF", 0, image_read_jpeg},
    {"PNG", "\x89PNG", 0, image_read_png},
    {"WebP", "WEBP", 8, image_read_webp},
    {"GIF", "GIF8", 0, image_read_gif},
    {"BMP", "BM", 0, NULL},
    {"TIFF", "II*", 0, NULL},
    {"PDF", "%PDF", 0, NULL},
    {"HEIC, AVIF or MP4", "ftyp", 4, NULL},
};

static bool read_file(span file, bool wants_pixels, stored_image *out, error *err)
{
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        size_t at = formats[i].signature_at, length = strlen(formats[i].signature);
        if (file.length < at + length || memcmp(file.data + at, formats[i].signature, length) != 0)
            continue;
        if (!formats[i].read)
            return fail(err, "the image is %s, but only JPEG, PNG, WebP and GIF are supported",
                        formats[i].name);
        return formats[i].read(file, wants_pixels, out, err) ||
               error_prefix(err, "the %s image cannot be read", formats[i].name);
    }
    return fail(err, "the image is not JPEG, PNG, WebP or GIF");
}

bool image_measure(span file, image *out, error *err)
{
    stored_image s = {0};
    if (!read_file(file, false, &s, err))
        return false;
    *out = is_sideways(&s) ? (image){s.height, s.width, NULL} : (image){s.width, s.height, NULL};
    return true;
}

bool image_decode(span file, image *out, error *err)
{
    stored_image s = {0};
    bool ok = read_file(file, true, &s, err);
    if (ok)
        convert_to_rgb(&s);
    if (!ok || !apply_orientation(&s, err) || !work_checkpoint(err)) {
        free(s.pixels);
        return false;
    }
    *out = (image){s.width, s.height, s.pixels};
    return true;
}
