/* The codec "csf", both ways. */
#include <stdlib.h>

#include "base/memory.h"
#include "weights/csf_internal.h"

enum {
    POSITION_BITS = 24,
    RUN_BYTES = 16, /* a fixed count, which the compiler vectorizes */
};

/* Where things are in the fixed stream. */
typedef struct {
    int bits;
    size_t row_bytes;
    size_t slab_bytes;
} Layout;

static Layout layout_of(Format format, int columns)
{
    int bits = csf_offset_bits(format);
    size_t row_bytes = DIVIDE_UP((size_t)columns * bits, 8);
    return (Layout){bits, row_bytes, CSF_SLAB_ROWS * (1 + row_bytes)};
}

static size_t base_at(Layout layout, int row)
{
    return row / CSF_SLAB_ROWS * layout.slab_bytes + row % CSF_SLAB_ROWS;
}

static size_t codes_at(Layout layout, int row)
{
    return row / CSF_SLAB_ROWS * layout.slab_bytes + CSF_SLAB_ROWS +
           row % CSF_SLAB_ROWS * layout.row_bytes;
}

bool csf_fits_slabs(Format format, int rows, int columns)
{
    return rows % CSF_SLAB_ROWS == 0 && (int64_t)rows * columns <= CSF_MAX_SLAB_SCALES &&
           (format == FORMAT_MXFP4 || columns % 2 == 0);
}

uint8_t csf_base_in_slabs(const CsfScales *csf, int row)
{
    return csf->streams[CSF_FIXED]->data[base_at(layout_of(csf->format, csf->columns), row)];
}

bool csf_check_slabs(const CsfScales *csf, Error *error)
{
    if (!csf_fits_slabs(csf->format, csf->rows, csf->columns)) {
        return csf_refuse(csf->streams[CSF_FIXED], error,
                          "slabs cannot hold the %d by %d scales that config.json implies",
                          csf->rows, csf->columns);
    }
    size_t slab_bytes = layout_of(csf->format, csf->columns).slab_bytes;
    return csf_check_size(csf, CSF_FIXED, csf->rows / CSF_SLAB_ROWS * slab_bytes, error);
}

static void add_nibbles(const uint8_t *restrict codes, int bytes, uint8_t base,
                        uint8_t *restrict scales)
{
    for (; bytes >= RUN_BYTES; bytes -= RUN_BYTES, codes += RUN_BYTES, scales += 2 * RUN_BYTES) {
        for (size_t i = 0; i < RUN_BYTES; i++) {
            scales[2 * i] = base + (codes[i] & 15);
            scales[2 * i + 1] = base + (codes[i] >> 4);
        }
    }
    for (int i = 0; i < 2 * bytes; i++) {
        scales[i] = base + fp4_code_at(codes, i);
    }
}

static void add_bits(const uint8_t *codes, int count, uint8_t base, uint8_t *scales)
{
    const uint64_t ones = 0x0101010101010101;
    int i = 0;
    for (; i + 8 <= count; i += 8) {
        /* Byte k keeps bit k of a copy, and the sum carries that to its top. */
        uint64_t kept = (codes[i / 8] * ones) & 0x8040201008040201;
        uint64_t eight = (((kept + 0x7F * ones) >> 7) & ones) + base * ones;
        memcpy(scales + i, &eight, sizeof eight);
    }
    for (; i < count; i++) {
        scales[i] = base + ((codes[i / 8] >> (i % 8)) & 1);
    }
}

static bool expand_row(const CsfScales *csf, int row, uint8_t *scales, Error *error)
{
    const Tensor *fixed = csf->streams[CSF_FIXED];
    Layout layout = layout_of(csf->format, csf->columns);
    uint8_t base = fixed->data[base_at(layout, row)];
    const uint8_t *codes = fixed->data + codes_at(layout, row);
    if (!csf_check_base(csf, CSF_FIXED, row, base, error)) {
        return false;
    }
    if (csf->format == FORMAT_NVFP4) {
        add_nibbles(codes, csf->columns / 2, base, scales);
        return true;
    }
    add_bits(codes, csf->columns, base, scales);
    int last_bits = csf->columns % 8;
    return last_bits == 0 || codes[layout.row_bytes - 1] >> last_bits == 0 ||
           csf_refuse(fixed, error, "row %d has bits set after its last scale", row);
}

bool csf_expand_slabs(const CsfScales *csf, Extent rows, uint8_t *scales, Error *error)
{
    for (int row = rows.first; row < extent_end(rows); row++) {
        if (!expand_row(csf, row, scales + row * csf->columns, error)) {
            return false;
        }
    }
    const Tensor *exceptions = csf->streams[CSF_SLAB_EXCEPTIONS];
    int previous = -1;
    for (size_t i = 0; i < exceptions->bytes / sizeof(uint32_t); i++) {
        uint32_t word;
        memcpy(&word, exceptions->data + i * sizeof word, sizeof word);
        int position = (int)(word % CSF_MAX_SLAB_SCALES);
        if (position <= previous || position >= csf->rows * csf->columns) {
            return csf_refuse(exceptions, error, "exception %zu is %s", i,
                              position <= previous ? "out of order" : "outside the matrix");
        }
        scales[position] = (uint8_t)(word >> POSITION_BITS);
        previous = position;
    }
    return true;
}

static int best_base(const uint8_t *scales, int count, int window)
{
    int counts[256] = {0};
    for (int i = 0; i < count; i++) {
        counts[scales[i]]++;
    }
    int best = 0;
    int most = -1;
    int covered = 0;
    for (int last = 0; last < 256; last++) {
        int base = last + 1 - window;
        covered += counts[last] - (base > 0 ? counts[base - 1] : 0);
        if (base >= 0 && covered > most) {
            best = base;
            most = covered;
        }
    }
    return best;
}

void csf_compress(const StoredRows *matrix, Buffer *fixed, Buffer *exceptions)
{
    int columns = matrix->columns / format_group(matrix->format);
    assert(csf_fits_slabs(matrix->format, matrix->rows, columns));
    Layout layout = layout_of(matrix->format, columns);
    size_t bytes = matrix->rows / CSF_SLAB_ROWS * layout.slab_bytes;
    uint8_t *slabs = memory_new(bytes, 1);
    int window = 1 << layout.bits;
    for (int row = 0; row < matrix->rows; row++) {
        const uint8_t *scales = matrix->scales + row * columns;
        uint8_t *codes = slabs + codes_at(layout, row);
        int base = best_base(scales, columns, window);
        slabs[base_at(layout, row)] = (uint8_t)base;
        for (int column = 0; column < columns; column++) {
            int offset = scales[column] - base;
            if (offset >= 0 && offset < window) {
                codes[column * layout.bits / 8] |= offset << (column * layout.bits % 8);
            } else {
                uint32_t word = (uint32_t)scales[column] << POSITION_BITS;
                word |= (uint32_t)(row * columns + column);
                buffer_append(exceptions, &word, sizeof word);
            }
        }
    }
    buffer_append(fixed, slabs, bytes);
    free(slabs);
}
