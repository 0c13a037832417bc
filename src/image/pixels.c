/* Makes upright RGB of what a decoder gives. The rounding is Pillow's. */
#include <stdlib.h>

#include "image/formats.h"

enum {
    TURN_TILE = 64
};

/* An image may take hundreds of megabytes, so a failure here is reported. */
bool pixels_allocate(Pixels *pixels, int channels, Error *error)
{
    pixels->bytes = calloc((size_t)pixels->width * pixels->height * channels + PIXELS_SLACK, 1);
    return pixels->bytes || error_set(error, ERROR_SYSTEM, "there is no memory for %dx%d pixels",
                                      pixels->width, pixels->height);
}

static uint8_t divide_by_255(unsigned value)
{
    return (uint8_t)((value + 127) / 255);
}

void pixels_put_on_white(Pixels *pixels)
{
    size_t count = (size_t)pixels->width * pixels->height;
    const uint8_t *from = pixels->bytes;
    uint8_t *to = pixels->bytes;
    for (size_t i = 0; i < count; i++, from += 4, to += IMAGE_CHANNELS) {
        unsigned alpha = from[3];
        if (alpha == 255) { /* as nearly all of a screenshot is */
            memmove(to, from, 4);
            continue;
        }
        for (int channel = 0; channel < IMAGE_CHANNELS; channel++) {
            to[channel] = divide_by_255(from[channel] * alpha + 255 * (255 - alpha));
        }
    }
}

/* JPEG files follow Adobe in storing 255 for no ink. */
void pixels_from_inks(Pixels *pixels)
{
    size_t count = (size_t)pixels->width * pixels->height;
    const uint8_t *from = pixels->bytes;
    uint8_t *to = pixels->bytes;
    for (size_t i = 0; i < count; i++, from += 4, to += IMAGE_CHANNELS) {
        unsigned lightness = from[3];
        for (int channel = 0; channel < IMAGE_CHANNELS; channel++) {
            to[channel] = divide_by_255(from[channel] * lightness);
        }
    }
}

/* Where the upright image's first pixel is stored, and how far away its neighbours are. */
typedef struct {
    const uint8_t *first;
    ptrdiff_t right;
    ptrdiff_t down;
} Walk;

static Walk plan_walk(const Pixels *stored, int orientation)
{
    static const struct {
        bool from_right;
        bool from_bottom;
    } corners[] = {
        [2] = {true, false}, [3] = {true, true}, [4] = {false, true}, [5] = {false, false},
        [6] = {false, true}, [7] = {true, true}, [8] = {true, false},
    };
    const uint8_t *first = stored->bytes;
    ptrdiff_t along_row = IMAGE_CHANNELS;
    ptrdiff_t along_column = (ptrdiff_t)stored->width * IMAGE_CHANNELS;
    if (corners[orientation].from_right) {
        first += (stored->width - 1) * along_row;
        along_row = -along_row;
    }
    if (corners[orientation].from_bottom) {
        first += (stored->height - 1) * along_column;
        along_column = -along_column;
    }
    if (orientation_swaps_sides(orientation)) {
        return (Walk){.first = first, .right = along_column, .down = along_row};
    }
    return (Walk){.first = first, .right = along_row, .down = along_column};
}

bool pixels_turn_upright(Pixels *pixels, int orientation, Error *error)
{
    if (orientation == 1) {
        return true;
    }
    bool swapped = orientation_swaps_sides(orientation);
    Pixels upright = {
        .width = swapped ? pixels->height : pixels->width,
        .height = swapped ? pixels->width : pixels->height,
    };
    if (!pixels_allocate(&upright, IMAGE_CHANNELS, error)) {
        return false;
    }
    Walk walk = plan_walk(pixels, orientation);
    /* A few columns at a time, so that the stored rows that they cross stay in the cache. */
    for (int left = 0; left < upright.width; left += TURN_TILE) {
        for (int y = 0; y < upright.height; y++) {
            uint8_t *row = upright.bytes + (size_t)y * upright.width * IMAGE_CHANNELS;
            for (int x = left; x < MIN(left + TURN_TILE, upright.width); x++) {
                memcpy(row + x * IMAGE_CHANNELS, walk.first + y * walk.down + x * walk.right,
                       IMAGE_CHANNELS);
            }
        }
    }
    free(pixels->bytes);
    *pixels = upright;
    return true;
}
