#include "tools/check/trial.h"

#include <math.h>

#include "kernels/random_rows.h"
#include "weights/csf.h"

enum {
    EXCEPTION_ODDS = 16,
    UNRULY_ROW_STRIDE = 37, /* such a row keeps all its exceptions */
    E4M3_MAX = 0x7E,
    BAND_BYTES = 16,
    ZERO_SCALE_ODDS = 32,
    LOUDNESS_RUN = 16, /* elements of an input row that share a deviation */
    MAX_MIXED_SEQUENCES = 128,
    MOST_DRIFT = 200,
};

void trial_name_features(Trial *trial, unsigned features, const char *const *names)
{
    for (int bit = 0; features >> bit != 0; bit++) {
        if (features & (1U << bit)) {
            buffer_printf(&trial->name, ", %s", names[bit]);
        }
    }
}

/* Sequences */

void trial_set_sequences(Trial *trial, const TrialSequence *sequences, int count)
{
    trial->sequences = arena_copy(&trial->arena, sequences, count * sizeof *sequences);
    trial->sequence_count = count;
    for (int i = 0; i < count; i++) {
        TrialSequence *sequence = &trial->sequences[i];
        sequence->first_row = trial->row_count;
        sequence->length = sequence->prompt_rows + sequence->generated_rows +
                           sequence->later_prompt_rows + sequence->later_generated_rows;
        trial->row_count += sequence->length;
    }
    trial->rows = arena_new(&trial->arena, trial->row_count, sizeof *trial->rows);
    for (int i = 0; i < count; i++) {
        const TrialSequence *sequence = &trial->sequences[i];
        for (int position = 0; position < sequence->length; position++) {
            int answered = position - sequence->prompt_rows;
            trial->rows[sequence->first_row + position] = (TrialRow){
                .sample = TRIAL_NO_SAMPLE,
                .generated = (answered >= 0 && answered < sequence->generated_rows) ||
                             position >= sequence->length - sequence->later_generated_rows,
            };
        }
    }
}

void trial_set_mixed_steps(Trial *trial)
{
    static const struct {
        int generated_rows;
        int prompts[2];
    } steps[] = {
        {1, {0}},  {3, {0}}, {8, {0}},  {9, {0}},   {17, {0}},    {33, {0}},
        {70, {0}}, {0, {1}}, {0, {64}}, {0, {200}}, {5, {65, 7}},
    };
    static const int runs[] = {1, 1, 3, 1, STEP_MAX_GENERATED_RUN, 2};

    TrialSequence sequences[MAX_MIXED_SEQUENCES];
    int count = 0;
    for (int wave = 0; wave < (int)COUNT_OF(steps); wave++) {
        for (int left = steps[wave].generated_rows; left > 0; count++) {
            int run = MIN(left, runs[count % COUNT_OF(runs)]);
            sequences[count] = (TrialSequence){.generated_rows = run, .wave = wave};
            left -= run;
        }
        for (size_t i = 0; i < COUNT_OF(steps[wave].prompts) && steps[wave].prompts[i] > 0; i++) {
            sequences[count++] =
                (TrialSequence){.prompt_rows = steps[wave].prompts[i], .wave = wave};
        }
    }
    trial_set_sequences(trial, sequences, count);
}

void trial_give_drifts(Trial *trial)
{
    for (int row = 0; row < trial->row_count; row++) {
        int32_t axes[3];
        for (size_t i = 0; i < COUNT_OF(axes); i++) {
            axes[i] = -(int32_t)random_below(&trial->random, MOST_DRIFT);
        }
        TrialRow *own = &trial->rows[row];
        if (!own->generated) {
            own->drift = (Drift){axes[0], axes[1], axes[2]};
        } else {
            bool goes_on = row > 0 && own[-1].generated;
            own->drift = goes_on ? own[-1].drift : (Drift){axes[0], axes[0], axes[0]};
        }
    }
}

void trial_skip_rows(Trial *trial, int stride)
{
    for (int row = 0; stride > 0 && row < trial->row_count; row++) {
        trial->rows[row].skipped = row % stride != 0;
    }
}

StateSizes trial_token_log_sizes(const Trial *trial, const Device *device)
{
    (void)trial;
    (void)device;
    return (StateSizes){.page = {PAGE_TOKENS * sizeof(int32_t)}};
}

/* Rows and vectors */

int trial_count(const Trial *trial, const TrialRows *rows)
{
    return rows->by_sample ? trial->sample_count : trial->row_count;
}

Columns trial_columns(Rows rows, int first)
{
    return (Columns){(char *)rows.data + format_value_bytes(rows.format, first), rows.width};
}

void trial_encode_row(void *to, const float *values, Rows rows)
{
    if (rows.format == FORMAT_F32) {
        memcpy(to, values, rows.width * sizeof *values);
        return;
    }
    for (int i = 0; i < rows.width; i++) {
        ((uint16_t *)to)[i] = bf16_from_float(values[i]);
    }
}

float trial_normal(Trial *trial)
{
    Random *random = &trial->random;
    float sum = random_signed(random);
    sum += random_signed(random);
    return sum + random_signed(random);
}

void trial_fill_row(Trial *trial, const TrialRows *rows, int row, float deviation)
{
    float *values = trial_row(rows, row);
    float loudness = 0.0F;
    for (int i = 0; i < rows->width; i++) {
        if (i % LOUDNESS_RUN == 0) {
            loudness = deviation * (1.0F + 0.5F * random_signed(&trial->random));
        }
        float value = loudness * trial_normal(trial);
        values[i] = rows->float32 ? value : trial_round(value);
    }
}

void trial_fill(Trial *trial, float *values, int count, float deviation)
{
    for (int i = 0; i < count; i++) {
        values[i] = trial_round(deviation * trial_normal(trial));
    }
}

void trial_poison_rows(Trial *trial, TrialRows *rows)
{
    size_t bytes = (size_t)trial_count(trial, rows) * rows->width * sizeof(float);
    rows->values = memset(arena_new(&trial->arena, bytes, 1), TRIAL_POISON, bytes);
}

void trial_fill_rows(Trial *trial, TrialRows *rows, float deviation)
{
    int count = trial_count(trial, rows);
    rows->values = arena_new(&trial->arena, (size_t)count * rows->width, sizeof(float));
    for (int row = 0; row < count; row++) {
        trial_fill_row(trial, rows, row, deviation);
    }
}

void trial_fill_unnormed_rows(Trial *trial, TrialRows *rows)
{
    static const float sizes[] = {1.0F, 0.003F, 40.0F, 0.2F, 3000.0F};
    trial_fill_rows(trial, rows, 1.0F);
    size_t count = (size_t)trial_count(trial, rows) * rows->width;
    for (size_t i = 0; i < count; i++) {
        rows->values[i] *= sizes[i / rows->width % COUNT_OF(sizes)];
    }
}

TrialVector trial_vector(Trial *trial, int count, float middle, float spread)
{
    TrialVector vector = {arena_new(&trial->arena, count, sizeof(float)), count};
    for (int i = 0; i < count; i++) {
        vector.values[i] = middle + spread * random_signed(&trial->random);
    }
    return vector;
}

TrialVector trial_norm(Trial *trial, int count)
{
    return trial_vector(trial, count, 1.0F, 0.5F);
}

TrialVector trial_frequencies(Trial *trial, int width)
{
    const float base = 1e4F;
    TrialVector frequencies = trial_vector(trial, width / 2, 0.0F, 0.0F);
    for (int i = 0; i < frequencies.count; i++) {
        frequencies.values[i] = powf(base, -(float)i / (float)frequencies.count);
    }
    return frequencies;
}

TrialVector trial_sinks(Trial *trial, int heads)
{
    return trial_vector(trial, heads, 3.0F, 2.0F);
}

Norm trial_norm_of(const Operands *operands, int vector)
{
    return (Norm){operands->vectors[vector], TRIAL_EPSILON};
}

/* Matrices */

static double sum_of_squared_scales(const RandomRows *rows, size_t count)
{
    double sum = 0.0;
    for (size_t i = 0; i < count; i++) {
        sum += pow(e4m3_to_float(rows->scales[i]), 2.0);
    }
    return sum;
}

/* Among scales from the whole range, a wrong small one would not show. Hence the bands. */
static void vary_nvfp4_scales(RandomRows *rows, size_t count, int band, Random *random)
{
    int lowest = band == TRIAL_ALL_BANDS ? 0 : band % TRIAL_SCALE_BANDS * BAND_BYTES;
    int highest = band == TRIAL_ALL_BANDS ? E4M3_MAX : MIN(lowest + BAND_BYTES - 1, E4M3_MAX);
    double before = sum_of_squared_scales(rows, count);
    for (size_t i = 0; i < count; i++) {
        bool zero = random_below(random, ZERO_SCALE_ODDS) == 0;
        rows->scales[i] = zero ? 0 : lowest + random_below(random, highest - lowest + 1);
    }
    rows->stored.global_scale *= (float)sqrt(before / sum_of_squared_scales(rows, count));
}

static void vary_e8m0_scales(RandomRows *rows, size_t count, Random *random)
{
    for (size_t i = 0; i < count; i++) {
        bool least = random_below(random, ZERO_SCALE_ODDS) == 0;
        rows->scales[i] = least ? 0 : rows->scales[i] + 1 - random_below(random, 4);
    }
}

/* One byte off, since a checkpoint promises no alignment. */
static const uint8_t *keep_unaligned(Trial *trial, const uint8_t *bytes, size_t size)
{
    return memcpy((uint8_t *)arena_new(&trial->arena, size + 1, 1) + 1, bytes, size);
}

TrialMatrix trial_matrix(Trial *trial, MatrixShape shape, float gain, int band)
{
    int count = shape.experts * shape.part_count;
    TrialMatrix matrix = {shape, arena_new(&trial->arena, count, sizeof(StoredRows))};
    for (int i = 0; i < count; i++) {
        int row_count = shape.part_rows[i % shape.part_count];
        size_t elements = (size_t)row_count * shape.columns;
        RandomRows rows = random_rows_new(shape.format, row_count, shape.columns);
        size_t scale_count = stored_scale_bytes(&rows.stored);
        random_rows_fill(&rows, &trial->random, gain / sqrtf((float)shape.columns));
        if (shape.format == FORMAT_NVFP4) {
            vary_nvfp4_scales(&rows, scale_count, band == TRIAL_ALL_BANDS ? band : band + i,
                              &trial->random);
            rows.stored.global_scale *= 1.0F + 0.25F * random_signed(&trial->random);
        } else if (shape.format == FORMAT_MXFP4 || shape.format == FORMAT_MXFP8) {
            vary_e8m0_scales(&rows, scale_count, &trial->random);
        }
        matrix.parts[i] = rows.stored;
        matrix.parts[i].values =
            keep_unaligned(trial, rows.values, format_value_bytes(shape.format, elements));
        matrix.parts[i].scales = keep_unaligned(trial, rows.scales, scale_count);
        matrix.parts[i].row_scales = memcpy(arena_new(&trial->arena, row_count, sizeof(float)),
                                            rows.row_scales, row_count * sizeof(float));
        random_rows_free(&rows);
    }
    return matrix;
}

TrialMatrix trial_identity_matrix(Trial *trial, int size)
{
    MatrixShape shape = {FORMAT_BF16, 1, size, 1, {size}, .gated = false};
    uint16_t *values = arena_new(&trial->arena, (size_t)size * size, sizeof *values);
    for (int i = 0; i < size; i++) {
        values[i * size + i] = bf16_from_float(1.0F);
    }
    TrialMatrix matrix = trial_matrix(trial, shape, 1.0F, 0);
    matrix.parts->values = values;
    return matrix;
}

/* Returns how many of the row's scales stay outside the reach of its base. */
static int gather_scales(uint8_t *scales, int count, int base, int reach, int odds, Random *random)
{
    int exceptions = 0;
    for (int i = 0; i < count; i++) {
        if (scales[i] >= base && scales[i] < base + reach) {
            continue;
        }
        if (random_below(random, odds) == 0) {
            exceptions++;
        } else {
            scales[i] = base + random_below(random, reach);
        }
    }
    return exceptions;
}

void trial_give_bases(Trial *trial, TrialMatrix *matrix)
{
    MatrixShape *shape = &matrix->shape;
    int count = shape->columns / format_group(shape->format);
    int reach = 1 << csf_offset_bits(shape->format);
    int highest = shape->format == FORMAT_NVFP4 ? E4M3_MAX + 1 - reach : UINT8_MAX;
    shape->has_bases = true;
    for (int i = 0; i < shape->experts * shape->part_count; i++) {
        StoredRows *part = &matrix->parts[i];
        uint8_t *bases = arena_new(&trial->arena, part->rows, 1);
        for (int row = 0; row < part->rows; row++) {
            uint8_t *scales = (uint8_t *)part->scales + row * count;
            bases[row] = MIN(MAX(scales[0] - reach / 2, 0), highest);
            int odds = row % UNRULY_ROW_STRIDE == 1 ? 1 : EXCEPTION_ODDS;
            shape->scale_exceptions +=
                gather_scales(scales, count, bases[row], reach, odds, &trial->random);
        }
        part->bases = bases;
    }
}
