/* Finds which way up an image is. Damaged metadata is no error, as viewers show such files. */
#include "image/formats.h"

enum {
    TIFF_HEADER_BYTES = 8,
    ENTRY_BYTES = 12, /* a tag of 2 bytes, a type of 2, a count of 4 and a value of 4 */
    TAG_ORIENTATION = 0x112,
    TYPE_LONG = 4,
};

static uint32_t read_number(const uint8_t *bytes, int count, bool is_big_endian)
{
    uint32_t value = 0;
    for (int i = 0; i < count; i++) {
        value = value << 8 | bytes[is_big_endian ? i : count - 1 - i];
    }
    return value;
}

static int valid_or_zero(uint32_t orientation)
{
    return orientation <= 8 ? (int)orientation : 0;
}

/* EXIF is a TIFF file, whose first directory has the tag. */
int exif_orientation(const uint8_t *data, size_t size)
{
    /* JPEG needs this prefix, and some programs copy it into the other formats. */
    static const char prefix[] = "Exif\0";
    while (bytes_begin_with(data, size, prefix, sizeof prefix)) {
        data += sizeof prefix;
        size -= sizeof prefix;
    }
    bool big = bytes_begin_with(data, size, "MM", 2);
    if (size < TIFF_HEADER_BYTES || !(big || bytes_begin_with(data, size, "II", 2))) {
        return 0;
    }
    size_t directory = read_number(data + 4, 4, big);
    if (directory > size - 2) {
        return 0;
    }
    size_t count = MIN(read_number(data + directory, 2, big), (size - directory - 2) / ENTRY_BYTES);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *entry = data + directory + 2 + i * ENTRY_BYTES;
        if (read_number(entry, 2, big) == TAG_ORIENTATION) {
            int bytes = read_number(entry + 2, 2, big) == TYPE_LONG ? 4 : 2;
            return valid_or_zero(read_number(entry + 8, bytes, big));
        }
    }
    return 0;
}

/* XMP is XML, with the value in an attribute or an element. */
int xmp_orientation(const uint8_t *data, size_t size)
{
    static const char *const openings[] = {"tiff:Orientation=\"", "tiff:Orientation>"};
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        size_t length = strlen(openings[i]);
        const uint8_t *found = memmem(data, size, openings[i], length);
        if (found && found + length < data + size) {
            return valid_or_zero((uint32_t)(found[length] - '0'));
        }
    }
    return 0;
}
