/* Chooses an image's size for a model, and cuts it into patches. The sizes must be those of the
 * model's own processor, so the order of its floating-point operations is kept. */
#include <math.h>
#include <stdlib.h>

#include "image/formats.h"

enum {
    MAX_STRETCHED_RATIO = 200,
    /* Part of every key. Raise it when the same file and settings come to give other patches. */
    PROCESSING_VERSION = 1,
};

typedef struct {
    int width;
    int height;
} Size;

/* The resized image lies in the canvas's top left corner. */
typedef struct {
    Size canvas;
    Size content;
} Layout;

static double area(Size size)
{
    return (double)size.width * size.height;
}

static Layout stretch(const ImageSettings *settings, Size image)
{
    int unit = settings->side_multiple;
    /* Halves go to the even neighbour, as in Python. */
    Size size = {
        .width = (int)rint((double)image.width / unit) * unit,
        .height = (int)rint((double)image.height / unit) * unit,
    };
    if (area(size) > settings->max_pixels) {
        double excess = sqrt(area(image) / settings->max_pixels);
        size.width = MAX(1, (int)floor(image.width / excess / unit)) * unit;
        size.height = MAX(1, (int)floor(image.height / excess / unit)) * unit;
    } else if (area(size) < settings->min_pixels) {
        double growth = sqrt(settings->min_pixels / area(image));
        size.width = (int)ceil(image.width * growth / unit) * unit;
        size.height = (int)ceil(image.height * growth / unit) * unit;
    }
    return (Layout){.canvas = size, .content = size};
}

static Size round_up(int width, int height, int unit)
{
    return (Size){.width = ROUND_UP(width, unit), .height = ROUND_UP(height, unit)};
}

/* Bisects for the greatest height at which the image's canvas is within the limit. */
static Size largest_canvas(const ImageSettings *settings, Size image)
{
    Size best = round_up(1, 1, settings->side_multiple);
    int low = 1;
    int high = image.height;
    while (low <= high) {
        int height = (low + high) / 2;
        int width = (int)((int64_t)image.width * height / image.height);
        Size canvas = round_up(MAX(width, 1), height, settings->side_multiple);
        if (area(canvas) <= settings->max_pixels) {
            best = canvas;
            low = height + 1;
        } else {
            high = height - 1;
        }
    }
    return best;
}

static Layout pad(const ImageSettings *settings, Size image)
{
    Size canvas = round_up(image.width, image.height, settings->side_multiple);
    if (area(canvas) < settings->min_pixels) {
        double growth = sqrt(settings->min_pixels / area(image));
        canvas = round_up((int)ceil(image.width * growth), (int)ceil(image.height * growth),
                          settings->side_multiple);
    }
    if (area(canvas) > settings->max_pixels) {
        canvas = largest_canvas(settings, image);
    }
    double scale = MIN((double)canvas.height / image.height, (double)canvas.width / image.width);
    if (area(image) >= settings->min_pixels) {
        scale = MIN(scale, 1);
    }
    Size content = {
        .width = MAX(1, MIN(canvas.width, (int)floor(image.width * scale))),
        .height = MAX(1, MIN(canvas.height, (int)floor(image.height * scale))),
    };
    return (Layout){.canvas = canvas, .content = content};
}

static bool lay_out(const ImageSettings *settings, Size image, Layout *layout, Error *error)
{
    *layout = settings->fit == IMAGE_FIT_PAD ? pad(settings, image) : stretch(settings, image);
    if (settings->fit == IMAGE_FIT_STRETCH &&
        MAX(image.width, image.height) > MAX_STRETCHED_RATIO * MIN(image.width, image.height)) {
        return error_set(error, ERROR_INVALID,
                         "the image has %dx%d pixels, and this model takes none with one side more "
                         "than %d times the other: crop it",
                         image.width, image.height, MAX_STRETCHED_RATIO);
    }
    return true;
}

bool image_plan(const ImageSettings *settings, ImageFile file, ImagePlan *plan, Error *error)
{
    static_assert(sizeof *settings == 13 * sizeof(int), "padding would spoil the key");
    ImageInfo info;
    Layout layout;
    if (!image_probe(file, &info, error) ||
        !lay_out(settings, (Size){info.width, info.height}, &layout, error)) {
        return false;
    }
    Digest key = digest_extend((Digest){{PROCESSING_VERSION}}, settings, sizeof *settings);
    plan->key = digest_extend(key, file.data, file.size);
    plan->rows = layout.canvas.height / settings->patch_size;
    plan->columns = layout.canvas.width / settings->patch_size;
    plan->tokens = (plan->rows / settings->merge_size) * (plan->columns / settings->merge_size);
    return true;
}

/* What lies outside the image is left as it is. */
static void cut_patch(const Pixels *pixels, int left, int top, int side, uint8_t *patch)
{
    int rows = MIN(side, pixels->height - top);
    int columns = MIN(side, pixels->width - left);
    size_t plane = (size_t)side * side;
    for (int y = 0; y < rows; y++) {
        const uint8_t *row = pixels->bytes + (size_t)(top + y) * pixels->width * IMAGE_CHANNELS;
        uint8_t *red = patch + y * side;
        for (int x = 0; x < columns; x++) {
            const uint8_t *pixel = row + (left + x) * IMAGE_CHANNELS;
            red[x] = pixel[0];
            red[plane + x] = pixel[1];
            red[2 * plane + x] = pixel[2];
        }
    }
}

static uint8_t *cut_canvas(const ImageSettings *settings, const Pixels *pixels, Size canvas,
                           Error *error)
{
    Pixels patches = {.width = canvas.width, .height = canvas.height};
    if (!pixels_allocate(&patches, IMAGE_CHANNELS, error)) {
        return NULL;
    }
    int side = settings->patch_size;
    int merge = settings->merge_size;
    uint8_t *patch = patches.bytes;
    for (int top = 0; top < canvas.height; top += merge * side) {
        for (int left = 0; left < canvas.width; left += merge * side) {
            for (int i = 0; i < merge * merge; i++) {
                cut_patch(pixels, left + i % merge * side, top + i / merge * side, side, patch);
                patch += image_patch_bytes(settings);
            }
        }
    }
    return patches.bytes;
}

uint8_t *image_cut(const ImageSettings *settings, ImageFile file, Error *error)
{
    Pixels pixels;
    Layout layout;
    uint8_t *patches = NULL;
    if (image_decode(file, &pixels, error) &&
        lay_out(settings, (Size){pixels.width, pixels.height}, &layout, error) &&
        pixels_resize(&pixels, layout.content.width, layout.content.height, error)) {
        patches = cut_canvas(settings, &pixels, layout.canvas, error);
    }
    free(pixels.bytes);
    return patches;
}

void image_normalize(const ImageSettings *settings, const uint8_t *patches, size_t count,
                     float *values)
{
    float tables[IMAGE_CHANNELS][256];
    for (int channel = 0; channel < IMAGE_CHANNELS; channel++) {
        for (int byte = 0; byte < 256; byte++) {
            tables[channel][byte] =
                ((float)byte - settings->mean[channel]) / settings->deviation[channel];
        }
    }
    size_t size = (size_t)settings->patch_size * settings->patch_size;
    for (size_t plane = 0; plane < count * IMAGE_CHANNELS; plane++) {
        const float *table = tables[plane % IMAGE_CHANNELS];
        float *first_frame = values + plane * settings->frames * size;
        for (size_t i = 0; i < size; i++) {
            first_frame[i] = table[patches[plane * size + i]];
        }
        for (int frame = 1; frame < settings->frames; frame++) {
            memcpy(first_frame + frame * size, first_frame, size * sizeof *values);
        }
    }
}
