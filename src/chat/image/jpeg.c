/* JPEG, through libjpeg-turbo, which reports a failure by longjmp(). */
#include "base/common.h"
#include "base/work_monitor.h"
#include "chat/image/formats.h"

#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h> /* needs stdio.h */

#include <jerror.h> /* needs jpeglib.h */

/* Encoders write about ten scans. Each costs a pass over the whole image, however few bytes it has. */
enum { MAX_SCANS = 100, EXIF_MARKER = JPEG_APP0 + 1 };

typedef struct {
    struct jpeg_decompress_struct library;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    error *err;
    int32_t orientation;
} jpeg_reader;

static void on_error(j_common_ptr library)
{
    jpeg_reader *r = library->client_data;
    char message[JMSG_LENGTH_MAX];
    r->errors.format_message(library, message);
    fail(r->err, "%s", r->errors.msg_code == JWRN_JPEG_EOF ? "the file is truncated" : message);
    longjmp(r->escape, 1);
}

/* After these warnings the library would carry on and invent the missing pixels, so they are errors here. */
static void on_message(j_common_ptr library, int level)
{
    int code = library->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_MUST_RESYNC ||
                      code == JWRN_HUFF_BAD_CODE))
        on_error(library);
}

static void on_progress(j_common_ptr library)
{
    jpeg_reader *r = library->client_data;
    if (!work_checkpoint(r->err))
        longjmp(r->escape, 1);
    if (r->library.input_scan_number > MAX_SCANS) {
        fail(r->err, "it has more than %d scans", MAX_SCANS);
        longjmp(r->escape, 1);
    }
}

/* Reads the EXIF segment in place. The library would append each segment to a list, which takes quadratic
 * time. */
static boolean on_exif(j_decompress_ptr library)
{
    jpeg_reader *r = library->client_data;
    const uint8_t *bytes = library->src->next_input_byte;
    size_t n_left = library->src->bytes_in_buffer;
    size_t length = n_left < 2 ? 2 : MAX((size_t)bytes[0] << 8 | bytes[1], 2);
    if (length <= n_left && r->orientation == 0)
        r->orientation = exif_orientation((span){(const char *)bytes + 2, length - 2});
    library->src->skip_input_data(library, (long)length);
    return TRUE;
}

static bool read_pixels(struct jpeg_decompress_struct *library, stored_image *out, error *err)
{
    bool is_ink = library->num_components == 4;
    library->out_color_space = is_ink ? JCS_CMYK : JCS_RGB;
    if (!stored_image_allocate(out, is_ink ? PIXELS_INVERTED_CMYK : PIXELS_RGB, err))
        return false;
    /* For a file with several scans, the library keeps every DCT coefficient. */
    size_t n_samples = (size_t)out->width * (size_t)out->height * (size_t)library->num_components;
    if (jpeg_has_multiple_scans(library) && !work_reserve_memory(n_samples * sizeof(JCOEF), err))
        return false;
    jpeg_start_decompress(library);
    while (library->output_scanline < library->output_height) {
        uint8_t *row = stored_image_row(out, (int32_t)library->output_scanline);
        jpeg_read_scanlines(library, &row, 1);
    }
    return true;
}

static bool read_or_escape(jpeg_reader *r, span file, bool wants_pixels, stored_image *out)
{
    if (setjmp(r->escape))
        return false;
    struct jpeg_decompress_struct *library = &r->library;
    jpeg_create_decompress(library);
    library->progress = &r->progress;
    jpeg_mem_src(library, (const unsigned char *)file.data, file.length);
    jpeg_set_marker_processor(library, EXIF_MARKER, on_exif);
    jpeg_read_header(library, TRUE);
    out->orientation = r->orientation;
    return stored_image_set_size(out, library->image_width, library->image_height, r->err) &&
           (!wants_pixels || read_pixels(library, out, r->err));
}

bool image_read_jpeg(span file, bool wants_pixels, stored_image *out, error *err)
{
    jpeg_reader r = {.progress.progress_monitor = on_progress, .err = err};
    r.library.client_data = &r;
    r.library.err = jpeg_std_error(&r.errors);
    r.errors.error_exit = on_error;
    r.errors.emit_message = on_message;
    bool ok = read_or_escape(&r, file, wants_pixels, out);
    jpeg_destroy_decompress(&r.library);
    return ok;
}
