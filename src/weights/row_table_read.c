/* Looks up a table's rows. They are small and scattered over gigabytes, so the time goes to
 * waiting: for memory if the page cache holds a row, and for the disk if not. Rows are therefore
 * taken in batches, all of whose addresses are known before the first is touched. */
#include <math.h>

#include "base/clock.h"
#include "base/random.h"
#include "weights/row_table_internal.h"

/* Longer than a fault takes on a page that is in memory, and shorter than a read from any disk. */
#define DISK_WAIT_SECONDS 25e-6
#define UNIFORM_BYTE_DEVIATION 73.9F

enum {
    BATCH_ROWS = 256,
    CACHE_LINE_BYTES = 64,
    PREFETCH_BYTES = 512, /* further into a row, the processor's own prefetcher takes over */
    E4M3_SIGN = 0x80,
    E4M3_NAN = 0x7F,
    NVFP4_GROUP_BYTES = 8,
    BF16_EXPONENT = 0x7F80,
    BF16_BLOCK = 16,
};

/* ---- Decoding one row ---- */

static float finite_output(const RowTable *table, float value)
{
    if (table->output == FORMAT_BF16) {
        value = bf16_to_float(bf16_from_float(value));
    }
    return isfinite(value) ? value : 0;
}

static float signed_e4m3(int byte)
{
    return (byte & ~E4M3_SIGN) == E4M3_NAN ? NAN : signed_e4m3_to_float((uint8_t)byte);
}

void row_table_set_levels(RowTable *table, float scale)
{
    int count = table->encoding == ROWS_NVFP4 ? BYTE_VALUES * FP4_CODES : BYTE_VALUES;
    for (int index = 0; index < count; index++) {
        float level;
        if (table->encoding == ROWS_NVFP4) {
            level = e2m1_to_float(index % FP4_CODES) * signed_e4m3(index / FP4_CODES);
        } else if (table->encoding == ROWS_FP8) {
            level = signed_e4m3(index);
        } else {
            level = ((float)index - (BYTE_VALUES - 1) / 2.0F) / UNIFORM_BYTE_DEVIATION;
        }
        table->levels[index] = finite_output(table, level * scale);
    }
}

/* The value is exact in the format. */
static inline void put(void *row, Format format, int column, float value)
{
    if (format == FORMAT_F32) {
        ((float *)row)[column] = value;
    } else {
        ((uint16_t *)row)[column] = (uint16_t)(float_to_bits(value) >> 16);
    }
}

static void decode_nvfp4(const RowTable *table, TableShard stored, void *row)
{
    const Format format = table->output;
    for (int group = 0; group < (int)table->scale_bytes; group++) {
        const float *levels = &table->levels[stored.scales[group] * FP4_CODES];
#pragma GCC unroll 8
        for (int offset = 0; offset < NVFP4_GROUP_BYTES; offset++) {
            int pair = group * NVFP4_GROUP_BYTES + offset;
            unsigned codes = stored.values[pair];
            put(row, format, 2 * pair, levels[codes % FP4_CODES]);
            put(row, format, 2 * pair + 1, levels[codes / FP4_CODES]);
        }
    }
}

static void decode_fp8(const RowTable *table, TableShard stored, void *row)
{
    const Format format = table->output;
    const int width = table->width;
    for (int column = 0; column < width; column++) {
        put(row, format, column, table->levels[stored.values[column]]);
    }
}

/* Blocks of a fixed size, which the compiler vectorizes. Returns how many columns are done. */
static int decode_bf16_blocks(const RowTable *table, TableShard stored, void *row)
{
    int done = 0;
    for (; done + BF16_BLOCK <= table->width; done += BF16_BLOCK) {
        uint16_t block[BF16_BLOCK];
        memcpy(block, stored.values + done * sizeof *block, sizeof block);
        for (int i = 0; i < BF16_BLOCK; i++) {
            block[i] = (block[i] & BF16_EXPONENT) == BF16_EXPONENT ? 0 : block[i];
        }
        if (table->output == FORMAT_BF16) {
            memcpy((uint16_t *)row + done, block, sizeof block);
            continue;
        }
        for (int i = 0; i < BF16_BLOCK; i++) {
            ((float *)row)[done + i] = bf16_to_float(block[i]);
        }
    }
    return done;
}

static void decode_floats(const RowTable *table, TableShard stored, void *row)
{
    StoredRows source = {table->float_format, 1, table->width, stored.values, .global_scale = 1};
    assert(!format_is_quantized(source.format));
    int column = source.format == FORMAT_BF16 ? decode_bf16_blocks(table, stored, row) : 0;
    for (; column < table->width; column++) {
        put(row, table->output, column, finite_output(table, stored_element(&source, 0, column)));
    }
}

static void invent_row(const RowTable *table, int64_t index, void *row)
{
    const Format format = table->output;
    const int width = table->width;
    Random random = {.seed = random_at(table->seed, (uint64_t)index)};
    uint64_t bytes = 0;
    for (int column = 0; column < width; column++) {
        bytes = column % sizeof bytes == 0 ? random_next(&random) : bytes / BYTE_VALUES;
        put(row, format, column, table->levels[bytes % BYTE_VALUES]);
    }
}

/* ---- Batches ---- */

static TableShard locate(const RowTable *table, int64_t index)
{
    assert(index >= 0 && index < table->rows);
    TableShard place = table->shards[index / table->shard_rows];
    size_t row = (size_t)(index % table->shard_rows);
    place.values += row * table->value_bytes;
    if (place.scales) {
        place.scales += row * table->scale_bytes;
    }
    return place;
}

static void prefetch(const uint8_t *start, size_t size)
{
    size = MIN(size, PREFETCH_BYTES);
    for (size_t offset = 0; offset < size; offset += CACHE_LINE_BYTES) {
        __builtin_prefetch(start + offset);
    }
    __builtin_prefetch(start + size - 1);
}

static void for_each_range(const RowTable *table, const TableShard *places, int count,
                           void (*visit)(const uint8_t *start, size_t size))
{
    for (int i = 0; i < count; i++) {
        visit(places[i].values, table->value_bytes);
        if (places[i].scales) {
            visit(places[i].scales, table->scale_bytes);
        }
    }
}

/* Asking the disk for a row takes a system call, which would be most of the work where the table is
 * in memory. So we ask only once a row has kept us waiting, and then for all that remain: a batch
 * on disk waits about twice, not once for each row. */
static void read_batch(const RowTable *table, const int64_t *rows, int count, char *output)
{
    static void (*const DECODERS[])(const RowTable *, TableShard, void *) = {
        [ROWS_FLOAT] = decode_floats,
        [ROWS_FP8] = decode_fp8,
        [ROWS_NVFP4] = decode_nvfp4,
    };
    TableShard places[BATCH_ROWS];
    for (int i = 0; i < count; i++) {
        places[i] = locate(table, rows[i]);
    }
    for_each_range(table, places, count, prefetch);

    size_t row_bytes = format_value_bytes(table->output, (size_t)table->width);
    bool requested = false;
    double before = clock_seconds();
    for (int i = 0; i < count; i++) {
        DECODERS[table->encoding](table, places[i], output + (size_t)i * row_bytes);
        double now = requested ? before : clock_seconds();
        if (now - before > DISK_WAIT_SECONDS) {
            for_each_range(table, places + i + 1, count - i - 1, mapping_request);
            requested = true;
        }
        before = now;
    }
}

void row_table_read(const RowTable *table, const int64_t *rows, int count, void *output)
{
    size_t row_bytes = format_value_bytes(table->output, (size_t)table->width);
    if (table->encoding == ROWS_INVENTED) {
        for (int i = 0; i < count; i++) {
            invent_row(table, rows[i], (char *)output + (size_t)i * row_bytes);
        }
        return;
    }
    for (int first = 0; first < count; first += BATCH_ROWS) {
        read_batch(table, rows + first, MIN(BATCH_ROWS, count - first),
                   (char *)output + (size_t)first * row_bytes);
    }
}
