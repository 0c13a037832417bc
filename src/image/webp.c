/* WebP: a RIFF file with one frame or many, each somewhere on a canvas. */
#include <webp/decode.h>
#include <webp/demux.h>

#include "image/formats.h"

static WebPDemuxer *open_container(ImageFile file, Error *error)
{
    WebPDemuxer *container = WebPDemux(&(WebPData){.bytes = file.data, .size = file.size});
    if (!container) {
        error_set(error, ERROR_INVALID, "it is cut short or damaged");
    }
    return container;
}

static int find_orientation(const WebPDemuxer *container, const char *type,
                            int (*read)(const uint8_t *data, size_t size))
{
    WebPChunkIterator found;
    if (!WebPDemuxGetChunk(container, type, 1, &found)) {
        return 0;
    }
    int orientation = read(found.chunk.bytes, found.chunk.size);
    WebPDemuxReleaseChunkIterator(&found);
    return orientation;
}

bool read_webp_header(ImageFile file, Header *header, Error *error)
{
    WebPDemuxer *container = open_container(file, error);
    if (!container) {
        return false;
    }
    header->width = WebPDemuxGetI(container, WEBP_FF_CANVAS_WIDTH);
    header->height = WebPDemuxGetI(container, WEBP_FF_CANVAS_HEIGHT);
    header->exif_orientation = find_orientation(container, "EXIF", exif_orientation);
    header->xmp_orientation = find_orientation(container, "XMP ", xmp_orientation);
    WebPDemuxDelete(container);
    return true;
}

/* The container's reader has checked that the frame lies within the canvas. */
static bool paint_frame(const WebPIterator *frame, bool has_alpha, Pixels *pixels, Error *error)
{
    int channels = IMAGE_CHANNELS + has_alpha;
    if (!pixels_allocate(pixels, channels, error)) {
        return false;
    }
    size_t row_bytes = (size_t)pixels->width * channels;
    size_t corner = frame->y_offset * row_bytes + (size_t)frame->x_offset * channels;
    size_t room = pixels->height * row_bytes - corner;
    if (!(has_alpha ? WebPDecodeRGBAInto
                    : WebPDecodeRGBInto)(frame->fragment.bytes, frame->fragment.size,
                                         pixels->bytes + corner, room, (int)row_bytes)) {
        return error_set(error, ERROR_INVALID, "it is damaged");
    }
    if (has_alpha) {
        pixels_put_on_white(pixels);
    }
    return true;
}

bool read_webp_pixels(ImageFile file, Pixels *pixels, Error *error)
{
    WebPDemuxer *container = open_container(file, error);
    if (!container) {
        return false;
    }
    WebPBitstreamFeatures features;
    WebPIterator frame;
    bool ok = false;
    if (WebPGetFeatures(file.data, file.size, &features) == VP8_STATUS_OK &&
        WebPDemuxGetFrame(container, 1, &frame)) {
        ok = paint_frame(&frame, features.has_alpha, pixels, error);
        WebPDemuxReleaseIterator(&frame);
    } else {
        error_set(error, ERROR_INVALID, "it is damaged");
    }
    WebPDemuxDelete(container);
    return ok;
}
