/* Reads the first frame of a GIF, through giflib. Later frames are never decoded. */
#include "chat/image/formats.h"

#include "base/common.h"
#include "base/work_monitor.h"

#include <gif_lib.h>
#include <stdlib.h>
#include <string.h>

static int on_read(GifFileType *gif, GifByteType *out, int n_wanted)
{
    span *rest = gif->UserData;
    size_t n_bytes = MIN((size_t)n_wanted, rest->length);
    memcpy(out, rest->data, n_bytes);
    *rest = (span){rest->data + n_bytes, rest->length - n_bytes};
    return (int)n_bytes;
}

static bool fail_with_code(int code, error *err)
{
    const char *cause = code == D_GIF_ERR_READ_FAILED || code == D_GIF_ERR_NO_SCRN_DSCR
                            ? "the file is truncated"
                            : GifErrorString(code);
    return fail(err, "%s", cause ? cause : "the file is damaged");
}

/* Skips an extension, but notes the transparent colour if it gives one. */
static bool read_extension(GifFileType *gif, int *transparent)
{
    int code;
    GifByteType *block;
    GraphicsControlBlock control;
    if (DGifGetExtension(gif, &code, &block) != GIF_OK)
        return false;
    if (block && code == GRAPHICS_EXT_FUNC_CODE &&
        DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK)
        *transparent = control.TransparentColor;
    while (block)
        if (DGifGetExtensionNext(gif, &block) != GIF_OK)
            return false;
    return true;
}

/* Reads up to the pixels of the first frame. */
static bool find_first_frame(GifFileType *gif, int *transparent, error *err)
{
    for (GifRecordType record; DGifGetRecordType(gif, &record) == GIF_OK;) {
        if (record == IMAGE_DESC_RECORD_TYPE)
            return DGifGetImageDesc(gif) == GIF_OK || fail_with_code(gif->Error, err);
        if (record != EXTENSION_RECORD_TYPE)
            return fail(err, "it has no frame");
        if (!read_extension(gif, transparent))
            break;
    }
    return fail_with_code(gif->Error, err);
}

static void paint_row(uint8_t *rgba, const GifPixelType *indices, int width, const ColorMapObject *palette,
                      int transparent)
{
    for (int x = 0; x < width; x++, rgba += 4) {
        GifColorType colour =
            indices[x] < palette->ColorCount ? palette->Colors[indices[x]] : (GifColorType){0};
        if (indices[x] != transparent)
            memcpy(rgba, (uint8_t[]){colour.Red, colour.Green, colour.Blue, 255}, 4);
    }
}

/* The frame may cover only part of the canvas, which is transparent elsewhere. */
static bool read_pixels(GifFileType *gif, int transparent, stored_image *out, error *err)
{
    /* An interlaced frame stores its rows in the last four passes, and any other frame in the first. */
    static const struct {
        int first_row, step;
    } passes[] = {{0, 1}, {0, 8}, {4, 8}, {2, 4}, {1, 2}};
    const GifImageDesc *frame = &gif->Image;
    const ColorMapObject *palette = frame->ColorMap ? frame->ColorMap : gif->SColorMap;
    if (!palette || frame->Width == 0)
        return fail(err, "its first frame has no colours or no pixels");
    if (!stored_image_allocate(out, PIXELS_RGBA, err))
        return false;
    GifPixelType *indices = xcalloc((size_t)frame->Width, sizeof *indices);
    bool ok = true;
    for (size_t pass = frame->Interlace; pass < (frame->Interlace ? COUNT_OF(passes) : 1); pass++) {
        for (int y = passes[pass].first_row; ok && y < frame->Height && work_may_continue();
             y += passes[pass].step) {
            ok = DGifGetLine(gif, indices, frame->Width) == GIF_OK;
            paint_row(stored_image_row(out, frame->Top + y) + (size_t)frame->Left * 4, indices, frame->Width,
                      palette, transparent);
        }
    }
    free(indices);
    return ok || fail_with_code(gif->Error, err);
}

bool image_read_gif(span file, bool wants_pixels, stored_image *out, error *err)
{
    int code = 0, transparent = NO_TRANSPARENT_COLOR;
    GifFileType *gif = DGifOpen(&file, on_read, &code);
    if (!gif)
        return fail_with_code(code, err);
    /* As in viewers, a frame that reaches beyond the canvas enlarges it. */
    const GifImageDesc *frame = &gif->Image;
    bool ok = find_first_frame(gif, &transparent, err) &&
              stored_image_set_size(out, MAX(gif->SWidth, frame->Left + frame->Width),
                                    MAX(gif->SHeight, frame->Top + frame->Height), err) &&
              (!wants_pixels || read_pixels(gif, transparent, out, err));
    DGifCloseFile(gif, &code);
    return ok;
}
