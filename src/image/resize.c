/* Bicubic resizing with antialiasing, equal bit for bit to PyTorch's for 8-bit images, which
 * transformers' processors use: first the width and then the height, with weights in 16-bit fixed
 * point, and a rounding to bytes after each pass.
 *
 * Both passes blend blocks of 48 bytes, in loops that a compiler vectorizes. For the height a block
 * is a piece of a row. For the width it is a piece of a column, one pixel from each of 16 rows. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "image/formats.h"

enum {
    STRIP_ROWS = 16,
    BLOCK_BYTES = STRIP_ROWS * IMAGE_CHANNELS,
    MAX_FRACTION_BITS = 22,
};

static_assert((int)BLOCK_BYTES <= (int)PIXELS_SLACK, "a row's last block may pass its end");

/* The inputs that make one output. */
typedef struct {
    int first;
    int count;
} Window;

typedef struct {
    Window *windows;  /* [outputs] */
    int16_t *weights; /* [outputs][taps] */
    size_t taps;
    int fraction_bits;
} Filter;

/* Keys' kernel, with a = -1/2. */
static double cubic(double distance)
{
    double x = fabs(distance);
    if (x < 1) {
        return (1.5 * x - 2.5) * x * x + 1;
    }
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* The kernel is widened by `spread` when shrinking, so that every input counts. */
static Window weigh_inputs(double center, double spread, int inputs, double *weights)
{
    int first = MAX((int)floor(center - 2 * spread + 0.5), 0);
    int count = MIN((int)floor(center + 2 * spread + 0.5), inputs) - first;
    double total = 0;
    for (int i = 0; i < count; i++) {
        weights[i] = cubic((first + i - center + 0.5) * (1 / spread));
        total += weights[i];
    }
    for (int i = 0; i < count; i++) {
        weights[i] /= total;
    }
    return (Window){.first = first, .count = count};
}

static Filter filter_new(int inputs, int outputs)
{
    double scale = (double)inputs / outputs;
    double spread = MAX(scale, 1);
    Filter filter = {.taps = 2 * (size_t)ceil(2 * spread) + 1};
    size_t count = outputs * filter.taps;
    filter.windows = memory_new(outputs, sizeof *filter.windows);
    filter.weights = memory_new(count, sizeof *filter.weights);
    double *exact = memory_new(count, sizeof *exact);
    for (int i = 0; i < outputs; i++) {
        filter.windows[i] =
            weigh_inputs(scale * (i + 0.5), spread, inputs, exact + i * filter.taps);
    }
    double largest = 0;
    for (size_t i = 0; i < count; i++) {
        largest = MAX(largest, exact[i]);
    }
    while (filter.fraction_bits < MAX_FRACTION_BITS &&
           lround(ldexp(largest, filter.fraction_bits + 1)) <= INT16_MAX) {
        filter.fraction_bits++;
    }
    for (size_t i = 0; i < count; i++) {
        filter.weights[i] = (int16_t)lround(ldexp(exact[i], filter.fraction_bits));
    }
    free(exact);
    return filter;
}

static void filter_free(Filter *filter)
{
    free(filter->windows);
    free(filter->weights);
}

/* Makes one output block of the input blocks, which lie `stride` bytes apart. */
static void blend(const Filter *filter, int output, const uint8_t *restrict inputs, size_t stride,
                  uint8_t *restrict block)
{
    const Window window = filter->windows[output];
    const int16_t *weights = filter->weights + output * filter->taps;
    const int bits = filter->fraction_bits;
    int32_t sums[BLOCK_BYTES];
    for (int i = 0; i < BLOCK_BYTES; i++) {
        sums[i] = (1 << bits) / 2;
    }
    for (int tap = 0; tap < window.count; tap++) {
        const uint8_t *input = inputs + (window.first + tap) * stride;
        for (int i = 0; i < BLOCK_BYTES; i++) {
            sums[i] += input[i] * weights[tap];
        }
    }
    for (int i = 0; i < BLOCK_BYTES; i++) {
        int16_t value = (int16_t)(sums[i] >> bits);
        value = MAX(value, 0);
        block[i] = (uint8_t)MIN(value, 255);
    }
}

static void resize_width(const Pixels *from, Pixels *to)
{
    Filter filter = filter_new(from->width, to->width);
    uint8_t *strip = memory_new(from->width, BLOCK_BYTES);
    uint8_t *resized = memory_new(to->width, BLOCK_BYTES);
    const int from_width = from->width;
    const int to_width = to->width;
    for (int top = 0; top < from->height; top += STRIP_ROWS) {
        int rows = MIN(STRIP_ROWS, from->height - top);
        for (int y = 0; y < rows; y++) {
            const uint8_t *row = from->bytes + (size_t)(top + y) * from_width * IMAGE_CHANNELS;
            for (int x = 0; x < from_width; x++) {
                memcpy(strip + x * BLOCK_BYTES + y * IMAGE_CHANNELS, row + x * IMAGE_CHANNELS,
                       IMAGE_CHANNELS);
            }
        }
        for (int x = 0; x < to_width; x++) {
            blend(&filter, x, strip, BLOCK_BYTES, resized + x * BLOCK_BYTES);
        }
        for (int y = 0; y < rows; y++) {
            uint8_t *row = to->bytes + (size_t)(top + y) * to_width * IMAGE_CHANNELS;
            for (int x = 0; x < to_width; x++) {
                memcpy(row + x * IMAGE_CHANNELS, resized + x * BLOCK_BYTES + y * IMAGE_CHANNELS,
                       IMAGE_CHANNELS);
            }
        }
    }
    free(resized);
    free(strip);
    filter_free(&filter);
}

/* A row's last block spills into the rows below, which are written later, or into the slack. */
static void resize_height(const Pixels *from, Pixels *to)
{
    Filter filter = filter_new(from->height, to->height);
    size_t row_bytes = (size_t)to->width * IMAGE_CHANNELS;
    for (int y = 0; y < to->height; y++) {
        for (size_t at = 0; at < row_bytes; at += BLOCK_BYTES) {
            blend(&filter, y, from->bytes + at, row_bytes, to->bytes + y * row_bytes + at);
        }
    }
    filter_free(&filter);
}

static bool run_pass(void (*pass)(const Pixels *from, Pixels *to), Pixels *pixels, int width,
                     int height, Error *error)
{
    if (width == pixels->width && height == pixels->height) {
        return true;
    }
    Pixels resized = {.width = width, .height = height};
    if (!pixels_allocate(&resized, IMAGE_CHANNELS, error)) {
        return false;
    }
    pass(pixels, &resized);
    free(pixels->bytes);
    pixels->bytes = resized.bytes;
    pixels->width = width;
    pixels->height = height;
    return true;
}

bool pixels_resize(Pixels *pixels, int width, int height, Error *error)
{
    return run_pass(resize_width, pixels, width, pixels->height, error) &&
           run_pass(resize_height, pixels, width, height, error);
}
