/* What the files of this folder share: a reader for each format, and the work on pixels. */
#pragma once

#include "image/image.h"

/* What a file says of itself. The size is as stored, before any rotation. */
typedef struct {
    uint32_t width;
    uint32_t height;
    int exif_orientation; /* 0 if it has none */
    int xmp_orientation;
} Header;

/* A decoder is given pixels of the header's size with no bytes, and allocates those. They are the
 * caller's to free, after a failure too. */
bool read_png_header(ImageFile file, Header *header, Error *error);
bool read_png_pixels(ImageFile file, Pixels *pixels, Error *error);
bool read_jpeg_header(ImageFile file, Header *header, Error *error);
bool read_jpeg_pixels(ImageFile file, Pixels *pixels, Error *error);
bool read_webp_header(ImageFile file, Header *header, Error *error);
bool read_webp_pixels(ImageFile file, Pixels *pixels, Error *error);

/* From 1 to 8, or 0 if the metadata gives none or is damaged. */
int exif_orientation(const uint8_t *data, size_t size);
int xmp_orientation(const uint8_t *data, size_t size);

/* Bytes after the last row, so that the resizer's last block of a row need not be a short one. */
enum {
    PIXELS_SLACK = 48
};

/* Zeroed bytes for the size that `pixels` has, with 3 or 4 channels. */
bool pixels_allocate(Pixels *pixels, int channels, Error *error);

/* These two make three channels of four, in place. */
void pixels_put_on_white(Pixels *pixels);
void pixels_from_inks(Pixels *pixels);

/* These two replace the bytes. After a failure there are still bytes to free. */
bool pixels_turn_upright(Pixels *pixels, int orientation, Error *error);
bool pixels_resize(Pixels *pixels, int width, int height, Error *error);

static inline bool orientation_swaps_sides(int orientation)
{
    return orientation >= 5;
}

static inline uint32_t big_endian(const uint8_t *bytes, int count)
{
    uint32_t value = 0;
    for (int i = 0; i < count; i++) {
        value = value << 8 | bytes[i];
    }
    return value;
}

/* `size` counts a text's own NUL where that is part of the signature. */
static inline bool bytes_begin_with(const uint8_t *data, size_t available, const char *signature,
                                    size_t size)
{
    return available >= size && memcmp(data, signature, size) == 0;
}
