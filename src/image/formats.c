/* Tells the formats apart by their first bytes, since media types and names are often wrong. */
#include "image/formats.h"

#include <stdlib.h>

enum {
    TEXT_SEARCH_BYTES = 1024
};

typedef struct {
    const char *name;
    size_t offset;
    const char *signature;
    size_t size;
} Signature;

static const struct {
    Signature signature;
    bool (*read_header)(ImageFile file, Header *header, Error *error);
    bool (*read_pixels)(ImageFile file, Pixels *pixels, Error *error);
} readers[] = {
    [IMAGE_PNG] = {{"PNG", 0, "\x89PNG\r\n\x1A\n", 8}, read_png_header, read_png_pixels},
    [IMAGE_JPEG] = {{"JPEG", 0, "\xFF\xD8\xFF", 3}, read_jpeg_header, read_jpeg_pixels},
    [IMAGE_WEBP] = {{"WebP", 8, "WEBP", 4}, read_webp_header, read_webp_pixels},
};

static const Signature other_formats[] = {
    {"GIF", 0, "GIF8", 4},       {"AVIF", 4, "ftypavi", 7},     {"HEIC", 4, "ftyphe", 6},
    {"HEIF", 4, "ftypmif1", 8},  {"HEIF", 4, "ftypmsf1", 8},    {"MP4 or QuickTime", 4, "ftyp", 4},
    {"TIFF", 0, "II*\0", 4},     {"TIFF", 0, "MM\0*", 4},       {"BMP", 0, "BM", 2},
    {"ICO", 0, "\0\0\1\0", 4},   {"JPEG XL", 0, "\xFF\x0A", 2}, {"JPEG XL", 4, "JXL ", 4},
    {"JPEG 2000", 4, "jP  ", 4}, {"Photoshop", 0, "8BPS", 4},   {"PDF", 0, "%PDF", 4},
};

static bool has_signature(ImageFile file, const Signature *sign)
{
    return file.size > sign->offset &&
           bytes_begin_with(file.data + sign->offset, file.size - sign->offset, sign->signature,
                            sign->size);
}

static bool mentions(ImageFile file, const char *text)
{
    return memmem(file.data, MIN(file.size, TEXT_SEARCH_BYTES), text, strlen(text)) != NULL;
}

static const char *name_other_format(ImageFile file)
{
    for (size_t i = 0; i < COUNT_OF(other_formats); i++) {
        if (has_signature(file, &other_formats[i])) {
            return other_formats[i].name;
        }
    }
    if (mentions(file, "<html") || mentions(file, "<HTML")) {
        return "HTML";
    }
    return mentions(file, "<svg") ? "SVG" : NULL;
}

static bool find_reader(ImageFile file, ImageFormat *format)
{
    for (size_t i = 0; i < COUNT_OF(readers); i++) {
        if (has_signature(file, &readers[i].signature)) {
            *format = (ImageFormat)i;
            return true;
        }
    }
    return false;
}

bool image_is_of_other_format(ImageFile file)
{
    ImageFormat format;
    return !find_reader(file, &format) && name_other_format(file);
}

static bool find_format(ImageFile file, ImageFormat *format, Error *error)
{
    if (file.size == 0) {
        return error_set(error, ERROR_INVALID, "the image is empty");
    }
    if (file.size > IMAGE_MAX_BYTES) {
        return error_set(error, ERROR_INVALID, "the image is larger than %d MiB: scale it down",
                         IMAGE_MAX_BYTES >> 20);
    }
    if (find_reader(file, format)) {
        return true;
    }
    const char *name = name_other_format(file);
    return error_set(error, ERROR_INVALID, "the image's format is %s: send PNG, JPEG or WebP",
                     name ? name : "unknown");
}

static bool blame_file(ImageFormat format, Error *error)
{
    return error_prefix(error, "cannot read the %s image", readers[format].signature.name);
}

static bool check_size(const Header *header, Error *error)
{
    if (header->width == 0 || header->height == 0) {
        return error_set(error, ERROR_INVALID, "the image has no pixels");
    }
    if (MAX(header->width, header->height) > IMAGE_MAX_SIDE ||
        (uint64_t)header->width * header->height > IMAGE_MAX_PIXELS) {
        return error_set(error, ERROR_INVALID,
                         "the image has %ux%u pixels, and the limit is %d in all and %d on a side: "
                         "scale it down",
                         header->width, header->height, IMAGE_MAX_PIXELS, IMAGE_MAX_SIDE);
    }
    return true;
}

bool image_probe(ImageFile file, ImageInfo *info, Error *error)
{
    *info = (ImageInfo){0};
    if (!find_format(file, &info->format, error)) {
        return false;
    }
    Header header = {0};
    if (!readers[info->format].read_header(file, &header, error)) {
        return blame_file(info->format, error);
    }
    if (!check_size(&header, error)) {
        return false;
    }
    int orientation = header.exif_orientation ? header.exif_orientation : header.xmp_orientation;
    bool swapped = orientation_swaps_sides(orientation);
    info->orientation = MAX(orientation, 1);
    info->width = (int)(swapped ? header.height : header.width);
    info->height = (int)(swapped ? header.width : header.height);
    return true;
}

bool image_decode(ImageFile file, Pixels *pixels, Error *error)
{
    *pixels = (Pixels){0};
    ImageInfo info;
    if (!image_probe(file, &info, error)) {
        return false;
    }
    bool swapped = orientation_swaps_sides(info.orientation);
    pixels->width = swapped ? info.height : info.width;
    pixels->height = swapped ? info.width : info.height;
    if (readers[info.format].read_pixels(file, pixels, error) &&
        pixels_turn_upright(pixels, info.orientation, error)) {
        return true;
    }
    free(pixels->bytes);
    *pixels = (Pixels){0};
    return blame_file(info.format, error);
}
