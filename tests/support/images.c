#include "support/images.h"

#include <stdio.h>
#include <stdlib.h>

#include <jpeglib.h>
#include <png.h>
#include <webp/encode.h>
#include <zlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "image/formats.h"

enum {
    WIDTH = 37,
    HEIGHT = 21,
    ROW_BYTES = WIDTH * 8,
    MAX_DECODED_PIXELS = 256 * 1024,
};

/* Orientation 6. */
static const uint8_t exif[] =
    "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0";

static void on_write(png_structp png, png_bytep bytes, size_t size)
{
    buffer_append(png_get_io_ptr(png), bytes, size);
}

static void write_png(uint8_t *noise, int type, int depth, int interlace, Buffer *file)
{
    png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, NULL, NULL, NULL);
    png_infop info = png_create_info_struct(png);
    png_set_write_fn(png, file, on_write, NULL);
    png_set_IHDR(png, info, WIDTH, HEIGHT, depth, type, interlace, 0, 0);
    if (type == PNG_COLOR_TYPE_PALETTE) {
        png_set_PLTE(png, info, (png_colorp)noise, 1 << depth);
        png_set_tRNS(png, info, noise, 1 << depth, NULL);
    }
    png_write_info(png, info);
    png_write_chunk(png, (png_const_bytep) "eXIf", exif, sizeof exif);
    for (int passes = png_set_interlace_handling(png); passes > 0; passes--) {
        for (int y = 0; y < HEIGHT; y++) {
            png_write_row(png, noise + y * ROW_BYTES);
        }
    }
    png_write_end(png, NULL);
    png_destroy_write_struct(&png, &info);
}

static void write_jpeg(uint8_t *noise, J_COLOR_SPACE space, bool progressive, Buffer *file)
{
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    jpeg_create_compress(&jpeg);
    uint8_t *bytes = NULL;
    unsigned long size = 0;
    jpeg_mem_dest(&jpeg, &bytes, &size);
    jpeg.image_width = WIDTH;
    jpeg.image_height = HEIGHT;
    jpeg.input_components = space == JCS_RGB ? 3 : 4;
    jpeg.in_color_space = space;
    jpeg_set_defaults(&jpeg);
    if (progressive) {
        jpeg_simple_progression(&jpeg);
    }
    jpeg_start_compress(&jpeg, TRUE);
    jpeg_write_marker(&jpeg, JPEG_APP0 + 1, exif, sizeof exif);
    for (int y = 0; y < HEIGHT; y++) {
        jpeg_write_scanlines(&jpeg, &(JSAMPROW){noise + y * ROW_BYTES}, 1);
    }
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    buffer_append(file, bytes, size);
    free(bytes);
}

static void write_webp(const uint8_t *noise, bool lossless, Buffer *file)
{
    uint8_t *bytes = NULL;
    size_t size = lossless ? WebPEncodeLosslessRGB(noise, WIDTH, HEIGHT, ROW_BYTES, &bytes)
                           : WebPEncodeRGBA(noise, WIDTH, HEIGHT, ROW_BYTES, 80, &bytes);
    buffer_append(file, bytes, size);
    WebPFree(bytes);
}

void write_sample_image(int index, Buffer *file)
{
    uint8_t noise[HEIGHT * ROW_BYTES];
    for (size_t i = 0; i < sizeof noise; i++) {
        noise[i] = (uint8_t)(i + random_at(index, i) % 8);
    }
    static const int png_types[] = {PNG_COLOR_TYPE_RGB, PNG_COLOR_TYPE_RGBA, PNG_COLOR_TYPE_PALETTE,
                                    PNG_COLOR_TYPE_GRAY};
    static const int png_depths[] = {8, 16, 4, 2};
    if (index < 4) {
        write_png(noise, png_types[index], png_depths[index], index % 2, file);
    } else if (index < 7) {
        write_jpeg(noise, index == 4 ? JCS_CMYK : JCS_RGB, index == 5, file);
    } else {
        write_webp(noise, index == 7, file);
    }
}

void mend_png_checksums(uint8_t *data, size_t size)
{
    if (!bytes_begin_with(data, size, "\x89PNG", 4)) {
        return;
    }
    for (size_t at = 8; at + 12 <= size && big_endian(data + at, 4) <= size - at - 12;) {
        size_t length = big_endian(data + at, 4);
        png_save_uint_32(data + at + 8 + length, (uint32_t)crc32_z(0, data + at + 4, 4 + length));
        at += 12 + length;
    }
}

static void check_refusal(const Error *error)
{
    assert(error->kind == ERROR_INVALID && error->message[0]);
}

bool check_image_file(ImageFile file)
{
    const ImageSettings settings = {
        .fit = file.size % 2 ? IMAGE_FIT_PAD : IMAGE_FIT_STRETCH,
        .patch_size = 3,
        .merge_size = 2,
        .frames = 1,
        .side_multiple = 6,
        .min_pixels = 36 * 4,
        .max_pixels = 36 * (4 + (int)(file.size % 29)),
        .deviation = {1, 1, 1},
    };
    Error error = {0};
    ImagePlan plan;
    ImageInfo info;
    if (!image_probe(file, &info, &error) || !image_plan(&settings, file, &plan, &error)) {
        check_refusal(&error);
        return false;
    }
    assert(plan.tokens > 0 && 4 * plan.tokens == plan.rows * plan.columns);
    if (info.width * info.height > MAX_DECODED_PIXELS) {
        return false;
    }
    uint8_t *patches = image_cut(&settings, file, &error);
    if (!patches) {
        check_refusal(&error);
        return false;
    }
    size_t count = (size_t)plan.rows * plan.columns;
    float *values = memory_new(count * image_patch_bytes(&settings), sizeof *values);
    image_normalize(&settings, patches, count, values);
    free(values);
    free(patches);
    return true;
}
