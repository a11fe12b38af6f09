/* WebP, through libwebp. A still image is read as an animation of one frame. */
#include "base/work_monitor.h"
#include "chat/image/formats.h"

#include <webp/decode.h>
#include <webp/demux.h>

enum { RIFF_HEAD_BYTES = 8 };

static bool is_truncated(span file)
{
    const uint8_t *size = (const uint8_t *)file.data + 4;
    return (size[0] | size[1] << 8 | size[2] << 16 | (size_t)size[3] << 24) > file.length - RIFF_HEAD_BYTES;
}

/* The frame may cover only part of the canvas, which is transparent elsewhere. */
static bool read_first_frame(const WebPDemuxer *parts, stored_image *out, error *err)
{
    WebPIterator frame;
    /* The library decodes a lossless image into a buffer of its own, which is as large as ours. */
    if (!work_reserve_memory((size_t)out->width * (size_t)out->height * 4, err) ||
        !stored_image_allocate(out, PIXELS_RGBA, err))
        return false;
    if (!WebPDemuxGetFrame(parts, 1, &frame))
        return fail(err, "it has no frame");
    uint8_t *corner = stored_image_row(out, frame.y_offset) + (size_t)frame.x_offset * 4;
    size_t room = (size_t)(stored_image_row(out, out->height) - corner);
    bool ok = WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, corner, room, out->width * 4);
    WebPDemuxReleaseIterator(&frame);
    return ok || fail(err, "its pixels are damaged");
}

bool image_read_webp(span file, bool wants_pixels, stored_image *out, error *err)
{
    if (is_truncated(file))
        return fail(err, "the file is truncated");
    WebPDemuxer *parts = WebPDemux(&(WebPData){(const uint8_t *)file.data, file.length});
    if (!parts)
        return fail(err, "its header is damaged");
    WebPChunkIterator exif;
    if (WebPDemuxGetChunk(parts, "EXIF", 1, &exif)) {
        out->orientation = exif_orientation((span){(const char *)exif.chunk.bytes, exif.chunk.size});
        WebPDemuxReleaseChunkIterator(&exif);
    }
    bool ok = stored_image_set_size(out, WebPDemuxGetI(parts, WEBP_FF_CANVAS_WIDTH),
                                    WebPDemuxGetI(parts, WEBP_FF_CANVAS_HEIGHT), err) &&
              (!wants_pixels || read_first_frame(parts, out, err));
    WebPDemuxDelete(parts);
    return ok;
}
