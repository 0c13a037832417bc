/* PNG: a signature, and then chunks of {length, type, data, checksum}. */
#include <png.h>
#include <zlib.h>

#include "image/formats.h"

enum {
    SIGNATURE_BYTES = 8,
    CHUNK_FRAME_BYTES = 12,
    IHDR_BYTES = 13,
    /* Twice the longest row. After the last row libpng inflates whatever data is left, which
     * could otherwise take minutes. */
    MAX_BYTES_FOR_ROW = 1024 * 1024,
};

typedef struct {
    const uint8_t *type; /* the data follows it */
    const uint8_t *data;
    size_t size;
} Chunk;

static bool chunk_is(const Chunk *chunk, const char *type)
{
    return memcmp(chunk->type, type, 4) == 0;
}

static bool next_chunk(ImageFile file, size_t *at, Chunk *chunk)
{
    size_t left = file.size - *at;
    const uint8_t *start = file.data + *at;
    if (left < CHUNK_FRAME_BYTES || big_endian(start, 4) > left - CHUNK_FRAME_BYTES) {
        return false;
    }
    *chunk = (Chunk){.type = start + 4, .data = start + 8, .size = big_endian(start, 4)};
    *at += CHUNK_FRAME_BYTES + chunk->size;
    return true;
}

/* A chunk whose type begins in lower case is optional, and viewers forgive its checksum. */
static bool is_damaged(const Chunk *chunk)
{
    bool optional = chunk->type[0] & 0x20;
    return !optional &&
           crc32_z(0, chunk->type, 4 + chunk->size) != big_endian(chunk->data + chunk->size, 4);
}

static void note_orientation(const Chunk *chunk, Header *header)
{
    static const char xmp[] = "XML:com.adobe.xmp";
    if (chunk_is(chunk, "eXIf")) {
        header->exif_orientation = exif_orientation(chunk->data, chunk->size);
    }
    if (chunk_is(chunk, "iTXt") && bytes_begin_with(chunk->data, chunk->size, xmp, sizeof xmp)) {
        header->xmp_orientation = xmp_orientation(chunk->data, chunk->size);
    }
}

bool read_png_header(ImageFile file, Header *header, Error *error)
{
    bool has_pixels = false;
    size_t at = SIGNATURE_BYTES;
    Chunk chunk;
    for (bool first = true; next_chunk(file, &at, &chunk); first = false) {
        if (is_damaged(&chunk)) {
            return error_set(error, ERROR_INVALID, "it is damaged: a checksum is wrong");
        }
        if (first) {
            if (!chunk_is(&chunk, "IHDR") || chunk.size != IHDR_BYTES) {
                return error_set(error, ERROR_INVALID, "it does not begin with its header");
            }
            header->width = big_endian(chunk.data, 4);
            header->height = big_endian(chunk.data + 4, 4);
        }
        if (chunk_is(&chunk, "IEND")) {
            return has_pixels || error_set(error, ERROR_INVALID, "it has no pixels");
        }
        has_pixels |= chunk_is(&chunk, "IDAT");
        note_orientation(&chunk, header);
    }
    return error_set(error, ERROR_INVALID, "it is cut short");
}

typedef struct {
    ImageFile file;
    size_t at;
    size_t end; /* of what may be read now */
} Input;

static void on_read(png_structp png, png_bytep bytes, size_t size)
{
    Input *input = png_get_io_ptr(png);
    if (size > input->end - input->at) {
        png_error(png, "its data does not fit its size");
    }
    memcpy(bytes, input->file.data + input->at, size);
    input->at += size;
}

static void on_error(png_structp png, png_const_charp message)
{
    error_set(png_get_error_ptr(png), ERROR_INVALID, "it is damaged: %s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp message)
{
    (void)png;
    (void)message;
}

/* Asks for 8-bit RGB, with alpha if there is any transparency. Returns the number of passes. */
static int start_reading(png_structp png, png_infop info)
{
    /* The header's reader has seen to the checksums. Profiles, gamma and texts go unread. */
    png_set_crc_action(png, PNG_CRC_QUIET_USE, PNG_CRC_QUIET_USE);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(png, info);
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    return passes;
}

static bool read_rows(png_structp png, png_infop info, Pixels *pixels, Error *error)
{
    Input *input = png_get_io_ptr(png);
    int passes = start_reading(png, info);
    int channels = png_get_channels(png, info);
    size_t row_bytes = (size_t)pixels->width * channels;
    assert(png_get_rowbytes(png, info) == row_bytes);
    if (!pixels_allocate(pixels, channels, error)) {
        return false;
    }
    for (int pass = 0; pass < passes; pass++) {
        for (int y = 0; y < pixels->height; y++) {
            input->end = MIN(input->file.size, input->at + MAX_BYTES_FOR_ROW);
            png_read_row(png, pixels->bytes + y * row_bytes, NULL);
        }
    }
    if (channels > IMAGE_CHANNELS) {
        pixels_put_on_white(pixels);
    }
    return true;
}

static bool try_reading(png_structp png, png_infop info, Pixels *pixels, Error *error)
{
    if (setjmp(png_jmpbuf(png))) {
        return false;
    }
    return read_rows(png, info, pixels, error);
}

bool read_png_pixels(ImageFile file, Pixels *pixels, Error *error)
{
    Input input = {.file = file, .end = file.size};
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, error, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    png_set_read_fn(png, &input, on_read);
    bool ok = info ? try_reading(png, info, pixels, error)
                   : error_set(error, ERROR_SYSTEM, "libpng could not start");
    png_destroy_read_struct(&png, &info, NULL);
    return ok;
}
