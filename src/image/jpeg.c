/* JPEG: segments of {0xFF, marker, length, data}, with coded pixels after each scan's segment. */
#include <setjmp.h>
#include <stdio.h> /* jpeglib.h needs it first */

#include <jpeglib.h>

#include "image/formats.h"

enum {
    MARKER_BASELINE = 0xC0, /* the first of the frame headers */
    MARKER_PROGRESSIVE = 0xC2,
    MARKER_HUFFMAN_TABLE = 0xC4,
    MARKER_LAST_FRAME = 0xCF,
    MARKER_FIRST_RESTART = 0xD0,
    MARKER_START = 0xD8,
    MARKER_END = 0xD9,
    MARKER_SCAN = 0xDA,
    MARKER_METADATA = 0xE1,
    FRAME_BYTES = 6,
};

/* Passes coded pixels, in which 0xFF is followed by 0 or a restart marker, and any padding.
 * Returns 0 at the file's end. */
static int next_marker(ImageFile file, size_t *at)
{
    while (*at + 1 < file.size) {
        const uint8_t *found = memchr(file.data + *at, 0xFF, file.size - *at - 1);
        if (!found) {
            break;
        }
        *at = (size_t)(found - file.data) + 1;
        int marker = found[1];
        bool stands_alone = marker >= MARKER_FIRST_RESTART && marker <= MARKER_START;
        if (marker >= MARKER_BASELINE && marker != 0xFF && !stands_alone) {
            *at += 1;
            return marker;
        }
    }
    return 0;
}

static bool read_frame(int marker, const uint8_t *data, size_t size, Header *header, Error *error)
{
    if (size < FRAME_BYTES || header->width) {
        return error_set(error, ERROR_INVALID, "its header is damaged");
    }
    if (marker > MARKER_PROGRESSIVE || data[0] != 8) {
        return error_set(error, ERROR_INVALID,
                         "it is lossless, arithmetic-coded or of more than 8 bits: save it as an "
                         "ordinary JPEG or a PNG");
    }
    header->height = big_endian(data + 1, 2);
    header->width = big_endian(data + 3, 2);
    return true;
}

static void note_orientation(const uint8_t *data, size_t size, Header *header)
{
    static const char exif[] = "Exif\0";
    static const char xmp[] = "http://ns.adobe.com/xap/1.0/";
    if (!header->exif_orientation && bytes_begin_with(data, size, exif, sizeof exif)) {
        header->exif_orientation = exif_orientation(data, size);
    }
    if (bytes_begin_with(data, size, xmp, sizeof xmp)) {
        header->xmp_orientation = xmp_orientation(data, size);
    }
}

/* It stops at the first image's end. Phones put depth maps and videos after that. */
bool read_jpeg_header(ImageFile file, Header *header, Error *error)
{
    int scans = 0;
    size_t at = 0;
    for (int marker = next_marker(file, &at); marker != MARKER_END;
         marker = next_marker(file, &at)) {
        if (!marker || file.size - at < 2 || big_endian(file.data + at, 2) > file.size - at) {
            return error_set(error, ERROR_INVALID, "it is cut short");
        }
        size_t size = MAX(big_endian(file.data + at, 2), 2) - 2;
        const uint8_t *data = file.data + at + 2;
        at += 2 + size;
        bool is_frame = marker <= MARKER_LAST_FRAME && marker != MARKER_HUFFMAN_TABLE;
        if (is_frame && !read_frame(marker, data, size, header, error)) {
            return false;
        }
        if (marker == MARKER_METADATA && scans == 0) {
            note_orientation(data, size, header);
        }
        scans += marker == MARKER_SCAN;
    }
    if (scans > IMAGE_MAX_SCANS) {
        return error_set(error, ERROR_INVALID, "it has more than %d scans: save it again",
                         IMAGE_MAX_SCANS);
    }
    return scans > 0 || error_set(error, ERROR_INVALID, "it has no pixels");
}

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf failure;
    Error *error;
} Decoder;

static void on_error(j_common_ptr common)
{
    Decoder *decoder = common->client_data;
    char message[JMSG_LENGTH_MAX];
    common->err->format_message(common, message);
    error_set(decoder->error, ERROR_INVALID, "it is damaged: %s", message);
    longjmp(decoder->failure, 1);
}

/* Cameras write small faults that libjpeg warns of and gets past. Pillow takes such files too. */
static void on_warning(j_common_ptr common, int level)
{
    (void)common;
    (void)level;
}

/* In a damaged file, libjpeg may find scans that the header's reader passed over. */
static void on_progress(j_common_ptr common)
{
    Decoder *decoder = common->client_data;
    if (decoder->jpeg.input_scan_number > IMAGE_MAX_SCANS) {
        error_set(decoder->error, ERROR_INVALID, "it has more than %d scans", IMAGE_MAX_SCANS);
        longjmp(decoder->failure, 1);
    }
}

static bool read_rows(Decoder *decoder, ImageFile file, Pixels *pixels)
{
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &decoder->progress;
    jpeg_mem_src(jpeg, file.data, file.size);
    jpeg_read_header(jpeg, TRUE);
    if ((int)jpeg->image_width != pixels->width || (int)jpeg->image_height != pixels->height) {
        return error_set(decoder->error, ERROR_INVALID, "its header is damaged");
    }
    bool has_inks = jpeg->num_components == 4;
    jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    if (!pixels_allocate(pixels, jpeg->output_components, decoder->error)) {
        return false;
    }
    size_t row_bytes = (size_t)pixels->width * jpeg->output_components;
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = pixels->bytes + jpeg->output_scanline * row_bytes;
        jpeg_read_scanlines(jpeg, &row, 1);
    }
    if (has_inks) {
        pixels_from_inks(pixels);
    }
    return true;
}

static bool try_reading(Decoder *decoder, ImageFile file, Pixels *pixels)
{
    if (setjmp(decoder->failure)) {
        return false;
    }
    return read_rows(decoder, file, pixels);
}

bool read_jpeg_pixels(ImageFile file, Pixels *pixels, Error *error)
{
    Decoder decoder = {.progress.progress_monitor = on_progress, .error = error};
    decoder.jpeg.err = jpeg_std_error(&decoder.errors);
    decoder.jpeg.client_data = &decoder;
    decoder.errors.error_exit = on_error;
    decoder.errors.emit_message = on_warning;
    bool ok = try_reading(&decoder, file, pixels);
    jpeg_destroy_decompress(&decoder.jpeg);
    return ok;
}
