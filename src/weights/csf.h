/* CSF, a lossless compression of a matrix's FP4 block scales. Each row has a base, and each scale
 * is a small offset from it (4 bits in NVFP4, 1 in MXFP4) or else an exception.
 *
 * "csf" has two streams. The fixed one is slabs of 16 rows: their bases, then each row's offsets,
 * lowest bits first and padded to a byte. An exception is a U32: its scale above a position of 24
 * bits.
 *
 * "csf_32x2_v1" has five. Blocks of 32 rows by 2 columns fill tiles of 128 by 4 from top to bottom,
 * tiles run along the rows, and 32 tiles are a page. The offsets go block after block. An exception
 * is a U16: its scale above its place in the block. A page says at which byte its exceptions start,
 * and has a running count of them before each of its blocks and after the last. */
#pragma once

#include "base/buffer.h"
#include "base/extent.h"
#include "weights/formats.h"
#include "weights/safetensors.h"

enum {
    CSF_MAX_STREAMS = 5,
    CSF_SLAB_ROWS = 16,
    CSF_MAX_SLAB_SCALES = 1 << 24,
};

typedef enum {
    CSF_NONE,
    CSF_SLABS,
    CSF_BLOCKS,
} CsfCodec;

enum {
    CSF_FIXED,
    CSF_SLAB_EXCEPTIONS
};
enum {
    CSF_BASES,
    CSF_CODES,
    CSF_PAGE_BASES,
    CSF_COUNTS,
    CSF_BLOCK_EXCEPTIONS
};

static inline int csf_offset_bits(Format format)
{
    return format == FORMAT_NVFP4 ? 4 : 1;
}

/* A matrix's scales as they are stored. The streams do not hold its size. */
typedef struct {
    CsfCodec codec;
    Format format;
    int rows;
    int columns; /* of scales */
    const Tensor *streams[CSF_MAX_STREAMS];
    int first_row; /* of a slice of the matrix; all else here is of the whole */
} CsfScales;

/* A stream's tensor is called as the plain scales would be, then a dot and the suffix. */
typedef struct {
    const char *suffix;
    const char *dtype;
} CsfStream;

/* In the order of the enums above. The list ends at one with no suffix. */
const CsfStream *csf_streams(CsfCodec codec, Format format);

/* Checks the streams' dtypes and sizes, and reads none of them. Errors name the tensor. */
bool csf_check(const CsfScales *csf, Error *error);

/* After csf_check(). Writes rows * columns bytes, or fails if a stream is not valid. */
bool csf_expand(const CsfScales *csf, uint8_t *scales, Error *error);

/* The same, but only these rows are sure to be written, and the offsets of others are not read. */
bool csf_expand_rows(const CsfScales *csf, Extent rows, uint8_t *scales, Error *error);

/* These two also come after csf_check(). */
uint8_t csf_base(const CsfScales *csf, int row);
size_t csf_exception_count(const CsfScales *csf);

/* Whether scales of this size have an encoding in slabs. */
bool csf_fits_slabs(Format format, int rows, int columns);

/* Appends the two streams of such scales. Each row gets the lowest base that leaves it the fewest
 * exceptions. */
void csf_compress(const StoredRows *matrix, Buffer *fixed, Buffer *exceptions);
