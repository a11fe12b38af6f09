/* PNG, through libpng, which reports a failure by longjmp(). */
#include "base/work_monitor.h"
#include "chat/image/formats.h"

#include <png.h>
#include <string.h>

enum { SIGNATURE_BYTES = 8, CHUNK_HEAD_BYTES = 8, CHUNK_TAIL_BYTES = 4 };

/* Walks the chunks, to detect truncation before anything is inflated and to find EXIF data after the pixels.
 */
static bool survey_chunks(span file, stored_image *out, error *err)
{
    for (size_t at = SIGNATURE_BYTES; at + CHUNK_HEAD_BYTES <= file.length;) {
        const char *type = file.data + at + 4, *data = file.data + at + CHUNK_HEAD_BYTES;
        size_t length = png_get_uint_32((png_const_bytep)file.data + at);
        if (memcmp(type, "IEND", 4) == 0)
            return true;
        at += CHUNK_HEAD_BYTES + length + CHUNK_TAIL_BYTES;
        if (at > file.length)
            break;
        if (memcmp(type, "IHDR", 4) == 0 && length >= 8 &&
            !stored_image_set_size(out, png_get_uint_32((png_const_bytep)data),
                                   png_get_uint_32((png_const_bytep)data + 4), err))
            return false;
        if (memcmp(type, "eXIf", 4) == 0)
            out->orientation = exif_orientation((span){data, length});
    }
    return fail(err, "the file is truncated");
}

static void on_error(png_structp library, const char *message)
{
    fail(png_get_error_ptr(library), "%s", message);
    png_longjmp(library, 1);
}

static void on_warning(png_structp library, const char *message)
{
    (void)library, (void)message;
}

static void on_read(png_structp library, png_bytep to, size_t n_bytes)
{
    span *rest = png_get_io_ptr(library);
    if (n_bytes > rest->length)
        png_error(library, "the file is truncated");
    memcpy(to, rest->data, n_bytes);
    *rest = (span){rest->data + n_bytes, rest->length - n_bytes};
}

static bool read_pixels(png_structp library, png_infop info, stored_image *out, error *err)
{
    png_set_expand(library);
    png_set_strip_16(library);
    png_set_gray_to_rgb(library);
    int n_passes = png_set_interlace_handling(library);
    png_read_update_info(library, info);
    if (!stored_image_allocate(out, png_get_channels(library, info) == 4 ? PIXELS_RGBA : PIXELS_RGB, err))
        return false;
    for (int pass = 0; pass < n_passes; pass++)
        for (int32_t y = 0; y < out->height && work_may_continue(); y++)
            png_read_row(library, stored_image_row(out, y), NULL);
    return work_checkpoint(err);
}

static bool read_or_escape(png_structp library, png_infop info, bool wants_pixels, stored_image *out,
                           error *err)
{
    if (setjmp(png_jmpbuf(library)))
        return false;
    /* Text and colour profiles are of no use here, and may inflate to any size. */
    png_set_keep_unknown_chunks(library, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(library, info);
    return stored_image_set_size(out, png_get_image_width(library, info), png_get_image_height(library, info),
                                 err) &&
           (!wants_pixels || read_pixels(library, info, out, err));
}

bool image_read_png(span file, bool wants_pixels, stored_image *out, error *err)
{
    if (!survey_chunks(file, out, err))
        return false;
    png_structp library = png_create_read_struct(PNG_LIBPNG_VER_STRING, err, on_error, on_warning);
    png_infop info = library ? png_create_info_struct(library) : NULL;
    if (info)
        png_set_read_fn(library, &file, on_read);
    bool ok = info ? read_or_escape(library, info, wants_pixels, out, err) : fail(err, "libpng cannot start");
    png_destroy_read_struct(&library, &info, NULL);
    return ok;
}
