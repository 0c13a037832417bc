/* Reads the codec "csf_32x2_v1". Its streams all run in the order of the blocks, so one walk over
 * the tiles both expands and checks them. */
#include "weights/csf_internal.h"

enum {
    BLOCK_ROWS = 32,
    BLOCK_COLUMNS = 2,
    TILE_ROWS = 128,
    TILE_COLUMNS = 4,
    PAGE_TILES = 32,
};

typedef struct {
    const CsfScales *csf;
    Extent rows; /* that are wanted */
    uint8_t *scales;
    const uint8_t *codes; /* of the next block */
    size_t count_index;   /* of the running count before the next block */
    size_t page_start;    /* the page's first exception */
    size_t exception;     /* the next one */
} Walk;

typedef struct {
    int row;
    int column;
    int columns;
} Block;

bool csf_check_blocks(const CsfScales *csf, Error *error)
{
    size_t rows = (size_t)csf->rows;
    size_t columns = (size_t)csf->columns;
    if (rows % BLOCK_ROWS != 0) {
        return csf_refuse(csf->streams[CSF_BASES], error,
                          "blocks cannot hold the %zu rows that config.json implies", rows);
    }
    size_t blocks = rows / BLOCK_ROWS * DIVIDE_UP(columns, BLOCK_COLUMNS);
    size_t tiles = DIVIDE_UP(rows, TILE_ROWS) * DIVIDE_UP(columns, TILE_COLUMNS);
    size_t pages = DIVIDE_UP(tiles, PAGE_TILES);
    size_t code_bytes = rows * columns * csf_offset_bits(csf->format) / 8;
    return csf_check_size(csf, CSF_BASES, rows, error) &&
           csf_check_size(csf, CSF_CODES, code_bytes, error) &&
           csf_check_size(csf, CSF_PAGE_BASES, pages * sizeof(uint32_t), error) &&
           csf_check_size(csf, CSF_COUNTS, (blocks + pages) * sizeof(uint16_t), error);
}

static uint16_t u16_at(const Tensor *stream, size_t index)
{
    uint16_t value;
    memcpy(&value, stream->data + index * sizeof value, sizeof value);
    return value;
}

static bool begin_page(Walk *walk, size_t page, Error *error)
{
    const Tensor *page_bases = walk->csf->streams[CSF_PAGE_BASES];
    const Tensor *counts = walk->csf->streams[CSF_COUNTS];
    uint32_t first_byte;
    memcpy(&first_byte, page_bases->data + page * sizeof first_byte, sizeof first_byte);
    if (first_byte != walk->exception * sizeof(uint16_t)) {
        return csf_refuse(page_bases, error, "page %zu does not start where the last one ends",
                          page);
    }
    walk->page_start = walk->exception;
    walk->count_index += page > 0; /* past the closing count of the page before */
    return u16_at(counts, walk->count_index) == 0 ||
           csf_refuse(counts, error, "the counts of page %zu do not start at 0", page);
}

static uint8_t *scale_at(const Walk *walk, Block block, int row, int column)
{
    return walk->scales + (size_t)(block.row + row) * walk->csf->columns + block.column + column;
}

static inline void add_offsets(Walk *walk, Block block, int bits, int columns)
{
    const uint8_t *bases = walk->csf->streams[CSF_BASES]->data + block.row;
    const uint8_t *codes = walk->codes;
    uint8_t *scales = scale_at(walk, block, 0, 0);
    size_t stride = (size_t)walk->csf->columns;
    for (int row = 0; row < BLOCK_ROWS; row++, scales += stride) {
        int bit = row * columns * bits;
        unsigned offsets = codes[bit / 8] >> (bit % 8);
        uint8_t base = bases[row];
        for (int column = 0; column < columns; column++) {
            scales[column] = base + ((offsets >> (column * bits)) & ((1 << bits) - 1));
        }
    }
    walk->codes += BLOCK_ROWS * columns * bits / 8;
}

static bool apply_exceptions(Walk *walk, Block block, Error *error)
{
    const Tensor *counts = walk->csf->streams[CSF_COUNTS];
    const Tensor *exceptions = walk->csf->streams[CSF_BLOCK_EXCEPTIONS];
    size_t end = walk->page_start + u16_at(counts, ++walk->count_index);
    if (end < walk->exception || end > exceptions->bytes / sizeof(uint16_t)) {
        return csf_refuse(counts, error, "count %zu %s", walk->count_index,
                          end < walk->exception ? "falls" : "leads past the last exception");
    }
    for (int previous = -1; walk->exception < end; walk->exception++) {
        uint16_t record = u16_at(exceptions, walk->exception);
        int place = record & 0xFF;
        int row = place / BLOCK_COLUMNS;
        int column = place % BLOCK_COLUMNS;
        if (place <= previous || row >= BLOCK_ROWS || column >= block.columns) {
            return csf_refuse(exceptions, error, "exception %zu is %s", walk->exception,
                              place <= previous ? "out of order" : "outside its block");
        }
        *scale_at(walk, block, row, column) = (uint8_t)(record >> 8);
        previous = place;
    }
    return true;
}

static bool expand_tile(Walk *walk, int first_row, int first_column, Error *error)
{
    const CsfScales *csf = walk->csf;
    int end_row = MIN(first_row + TILE_ROWS, csf->rows);
    int end_column = MIN(first_column + TILE_COLUMNS, csf->columns);
    for (int column = first_column; column < end_column; column += BLOCK_COLUMNS) {
        for (int row = first_row; row < end_row; row += BLOCK_ROWS) {
            Block block = {row, column, MIN(BLOCK_COLUMNS, end_column - column)};
            if (!extents_meet(walk->rows, (Extent){row, BLOCK_ROWS})) {
                walk->codes += BLOCK_ROWS * block.columns * csf_offset_bits(csf->format) / 8;
            } else if (csf->format == FORMAT_NVFP4 && block.columns == BLOCK_COLUMNS) {
                add_offsets(walk, block, 4, BLOCK_COLUMNS); /* the usual case, with constants */
            } else {
                add_offsets(walk, block, csf_offset_bits(csf->format), block.columns);
            }
            if (!apply_exceptions(walk, block, error)) {
                return false;
            }
        }
    }
    return true;
}

bool csf_expand_blocks(const CsfScales *csf, Extent rows, uint8_t *scales, Error *error)
{
    for (int row = rows.first; row < extent_end(rows); row++) {
        if (!csf_check_base(csf, CSF_BASES, row, csf->streams[CSF_BASES]->data[row], error)) {
            return false;
        }
    }
    Walk walk = {
        .csf = csf, .rows = rows, .scales = scales, .codes = csf->streams[CSF_CODES]->data};
    size_t tile = 0;
    for (int row = 0; row < csf->rows; row += TILE_ROWS) {
        for (int column = 0; column < csf->columns; column += TILE_COLUMNS, tile++) {
            if ((tile % PAGE_TILES == 0 && !begin_page(&walk, tile / PAGE_TILES, error)) ||
                !expand_tile(&walk, row, column, error)) {
                return false;
            }
        }
    }
    const Tensor *exceptions = csf->streams[CSF_BLOCK_EXCEPTIONS];
    return walk.exception * sizeof(uint16_t) == exceptions->bytes ||
           csf_refuse(exceptions, error, "it has exceptions that belong to no block");
}
