/* The interface between image.c and the reader of each file format. */
#pragma once

#include "chat/image.h"

typedef enum { PIXELS_RGB, PIXELS_RGBA, PIXELS_INVERTED_CMYK } pixel_layout;

/* An image as its file stores it. Starts zeroed. */
typedef struct {
    int32_t width, height;
    pixel_layout layout;
    uint8_t *pixels;     /* the caller's to free, even after a failure */
    int32_t orientation; /* EXIF's, from 1 to 8; or 0 */
} stored_image;

/* Without wants_pixels it reads only the size and the orientation. */
typedef bool image_reader(span file, bool wants_pixels, stored_image *out, error *err);
image_reader image_read_jpeg, image_read_png, image_read_webp, image_read_gif;

/* ---- For readers ---- */

/* Fails on a size beyond the limits. Call it before anything is allocated for the pixels. */
bool stored_image_set_size(stored_image *s, int64_t width, int64_t height, error *err);
/* The pixels are zeroed lazily by the system, so a file that only claims to be large costs nothing. */
bool stored_image_allocate(stored_image *s, pixel_layout layout, error *err);
uint8_t *stored_image_row(const stored_image *s, int32_t y);

/* Returns 0 if the data give no orientation or are damaged. Viewers then show the image as it is stored. */
int32_t exif_orientation(span exif);
