/* The inner loops in plain C, for any processor. routines.h has the data layout.
 *
 * The products widen a little of a panel once, and use it for every input. The innermost loops run
 * over a panel's 16 rows, a fixed length that compilers turn into whatever vectors they have. */
#include <math.h>

#include "kernels/cpu/floats.h"

enum {
    WIDENED_COLUMNS = 32,
};

/* One group of a panel, with its columns in the order of a QuantizedGroup's. */
typedef struct {
    int16_t doubled[GROUP_COLUMNS][PANEL_ROWS];
    float scales[PANEL_ROWS];
} WidenedGroup;

/* e2m1_doubled(), in steps that every vector unit has. */
static inline int16_t double_code(int16_t code)
{
    int16_t magnitude = (int16_t)(code & 7);
    int16_t past_four = (int16_t)(magnitude - 4);
    int16_t past_six = (int16_t)(magnitude - 6);
    int16_t doubled = (int16_t)(magnitude + MAX(past_four, 0) + 2 * MAX(past_six, 0));
    return (int16_t)(code & 8 ? -doubled : doubled);
}

static void widen_group(WidenedGroup *restrict widened, const Fp4Panels *panels,
                        size_t first_column)
{
    const uint8_t *bytes = panels->values + first_column * PANEL_ROWS / 2;
    for (int word = 0; word < GROUP_COLUMNS; word += FP4_WORD_COLUMNS) {
        uint32_t codes[PANEL_ROWS];
        memcpy(codes, bytes + word * PANEL_ROWS / 2, sizeof codes);
        for (int pair = 0; pair < 4; pair++) {
            for (int row = 0; row < PANEL_ROWS; row++) {
                int16_t both = (int16_t)(codes[row] >> (8 * pair));
                widened->doubled[word + pair][row] = double_code(both);
                widened->doubled[word + 4 + pair][row] = double_code((int16_t)(both >> 4));
            }
        }
    }
    const uint8_t *scales =
        panels->scales + first_column / format_group(panels->format) * PANEL_ROWS;
    for (int row = 0; row < PANEL_ROWS; row++) {
        widened->scales[row] = 0.5F * fp4_scale_to_float(panels->format, scales[row]);
    }
}

static void add_group(float *restrict sums, const WidenedGroup *widened,
                      const QuantizedGroup *input)
{
    int16_t dots[PANEL_ROWS] = {0}; /* at most 16 * 12 * 127 */
    for (int column = 0; column < GROUP_COLUMNS; column++) {
        for (int row = 0; row < PANEL_ROWS; row++) {
            dots[row] += widened->doubled[column][row] * input->values[column];
        }
    }
    for (int row = 0; row < PANEL_ROWS; row++) {
        sums[row] += (float)dots[row] * input->scale * widened->scales[row];
    }
}

static void multiply_fp4(const Fp4Panels *panels)
{
    for (int panel = 0; panel < panels->panel_count; panel++) {
        float *sums = panels->sums + panel * PANEL_ROWS;
        for (int input = 0; input < panels->input_count; input++) {
            memset(sums + input * panels->sum_stride, 0, PANEL_ROWS * sizeof *sums);
        }
        const QuantizedGroup *group = panels->inputs;
        for (int column = 0; column < panels->columns; column += GROUP_COLUMNS) {
            WidenedGroup widened;
            widen_group(&widened, panels, (size_t)panel * panels->columns + column);
            for (int input = 0; input < panels->input_count; input++) {
                add_group(sums + input * panels->sum_stride, &widened, group++);
            }
        }
    }
}

static void widen_column(float *restrict widened, const FloatPanels *panels, size_t first)
{
    if (panels->format == FORMAT_F32) {
        memcpy(widened, (const float *)panels->values + first, PANEL_ROWS * sizeof *widened);
        return;
    }
    if (panels->format == FORMAT_E4M3) {
        const uint8_t *bytes = (const uint8_t *)panels->values + first;
        for (int row = 0; row < PANEL_ROWS; row++) {
            widened[row] = signed_e4m3_to_float(bytes[row]) / E4M3_SHORTFALL;
        }
        return;
    }
    const uint16_t *halves = (const uint16_t *)panels->values + first;
    if (panels->format == FORMAT_BF16) {
        for (int row = 0; row < PANEL_ROWS; row++) {
            widened[row] = bf16_to_float(halves[row]);
        }
        return;
    }
    for (int row = 0; row < PANEL_ROWS; row++) {
        widened[row] = f16_to_float(halves[row]);
    }
}

static void add_columns(float *restrict sums, const float *restrict widened,
                        const float *restrict input, int columns)
{
    for (int column = 0; column < columns; column++) {
#pragma GCC unroll 16
        for (int row = 0; row < PANEL_ROWS; row++) {
            sums[row] += widened[column * PANEL_ROWS + row] * input[column];
        }
    }
}

static void multiply_float(const FloatPanels *panels)
{
    for (int panel = 0; panel < panels->panel_count; panel++) {
        for (int first = 0; first < panels->columns; first += WIDENED_COLUMNS) {
            int columns = MIN(WIDENED_COLUMNS, panels->columns - first);
            float widened[WIDENED_COLUMNS * PANEL_ROWS];
            for (int column = 0; column < columns; column++) {
                widen_column(widened + column * PANEL_ROWS, panels,
                             panel * panels->panel_stride +
                                 (first + column) * panels->column_stride);
            }
            for (int input = 0; input < panels->input_count; input++) {
                add_columns(panels->sums + input * panels->sum_stride + panel * PANEL_ROWS, widened,
                            panels->inputs + input * panels->input_stride + first, columns);
            }
        }
    }
}

/* signed_e4m3_to_float() of the low byte, in steps that every vector unit has. */
static inline float widen_e4m3(uint32_t bits)
{
    int32_t magnitude = (int32_t)(bits & 0x7F);
    uint32_t is_normal = -(uint32_t)(magnitude >= 8);
    uint32_t as_normal = (uint32_t)(magnitude << 20) + (120U << 23);
    uint32_t as_subnormal = float_to_bits((float)magnitude * 0x1p-9F);
    uint32_t sign = (bits & 0x80) << 24;
    return float_from_bits((as_normal & is_normal) | (as_subnormal & ~is_normal) | sign);
}

static void widen_fp8_group(float *restrict widened, const uint8_t *restrict bytes)
{
    for (int column = 0; column < FP8_TILE_COLUMNS; column += 2) {
        uint16_t pairs[PANEL_ROWS];
        memcpy(pairs, bytes + column * PANEL_ROWS, sizeof pairs);
        for (int row = 0; row < PANEL_ROWS; row++) {
            widened[column * PANEL_ROWS + row] = widen_e4m3(pairs[row]);
            widened[(column + 1) * PANEL_ROWS + row] = widen_e4m3(pairs[row] >> 8);
        }
    }
}

static void add_fp8_group(const Fp8Panels *panels, int panel, int column)
{
    size_t group = ((size_t)panel * panels->columns + column) / FP8_TILE_COLUMNS;
    float widened[FP8_TILE_COLUMNS * PANEL_ROWS];
    widen_fp8_group(widened, panels->values + group * COUNT_OF(widened));
    float scales[PANEL_ROWS];
    for (int row = 0; row < PANEL_ROWS; row++) {
        scales[row] = panels->format == FORMAT_MXFP8
                          ? e8m0_to_float(panels->scales[group * PANEL_ROWS + row])
                          : ((const float *)panels->scales)[group] *
                                panels->row_scales[panel * PANEL_ROWS + row];
    }
    for (int input = 0; input < panels->input_count; input++) {
        float dots[PANEL_ROWS] = {0};
        add_columns(dots, widened, panels->inputs + input * panels->input_stride + column,
                    FP8_TILE_COLUMNS);
        add_products(panels->sums + input * panels->sum_stride + panel * PANEL_ROWS, dots, scales,
                     PANEL_ROWS);
    }
}

static void multiply_fp8(const Fp8Panels *panels)
{
    for (int panel = 0; panel < panels->panel_count; panel++) {
        for (int column = 0; column < panels->columns; column += FP8_TILE_COLUMNS) {
            add_fp8_group(panels, panel, column);
        }
    }
}

static void sweep_delta(DeltaSweep *sweep)
{
    DeltaUpdate update = sweep->update;
    float by_key[PANEL_ROWS] = {0};
    float by_query[PANEL_ROWS] = {0};
    for (int row = 0; row < sweep->key_width; row++) {
        const float *from = sweep->from + row * PANEL_ROWS;
        float decay = update.decay[row * update.decay_stride];
        float state[PANEL_ROWS];
        for (int i = 0; i < PANEL_ROWS; i++) {
            state[i] = decay * from[i] + update.key[row] * update.correction[i];
            by_key[i] += state[i] * sweep->key[row];
            by_query[i] += state[i] * sweep->query[row];
        }
        memcpy(sweep->to + row * PANEL_ROWS, state, sizeof state);
    }
    memcpy(sweep->by_key, by_key, sizeof by_key);
    memcpy(sweep->by_query, by_query, sizeof by_query);
}

static void quantize_group(QuantizedGroup *group, const float *values)
{
    /* Magnitudes are compared as bits, by which NaN is the largest: it must reach the output. */
    uint32_t largest = float_to_bits(QUANTIZE_SMALLEST);
    for (int column = 0; column < GROUP_COLUMNS; column++) {
        largest = MAX(largest, float_to_bits(fabsf(values[column])));
    }
    *group = (QuantizedGroup){.scale = float_from_bits(largest) / 127.0F};
    if (!isfinite(group->scale)) {
        return;
    }
    float inverse = 127.0F / float_from_bits(largest);
    int sum = 0;
    for (int column = 0; column < GROUP_COLUMNS; column++) {
        int in_word = column % FP4_WORD_COLUMNS;
        int rounded = (int)rintf(values[column] * inverse);
        group->values[column - in_word + in_word % 2 * 4 + in_word / 2] = (int8_t)rounded;
        sum += rounded;
    }
    group->correction = (float)(-FP4_BIAS * sum) * group->scale;
}

static void quantize(QuantizedGroup *groups, size_t stride, const float *values, int count)
{
    for (int group = 0; group < count / GROUP_COLUMNS; group++) {
        quantize_group(&groups[group * stride], values + group * GROUP_COLUMNS);
    }
}

static void normalize(float *normed, const float *values, int count, Norm norm)
{
    double squares = 0.0;
    for (int i = 0; i < count; i++) {
        squares += values[i] * values[i];
    }
    float factor = 1.0F / sqrtf((float)(squares / count) + norm.epsilon);
    for (int i = 0; i < count; i++) {
        normed[i] = values[i] * factor * norm.weight[i];
    }
}

static void gate(float *gates, const float *ups, int count)
{
    for (int i = 0; i < count; i++) {
        gates[i] = gates[i] / (1.0F + expf(-gates[i])) * ups[i];
    }
}

static void sigmoid_gate(float *values, const float *gates, int count)
{
    for (int i = 0; i < count; i++) {
        values[i] /= 1.0F + expf(-gates[i]);
    }
}

static float maximum(const float *values, int count)
{
    float largest = -INFINITY;
    for (int i = 0; i < count; i++) {
        largest = MAX(values[i], largest);
    }
    return largest;
}

static float exponentiate(float *powers, const float *values, int count, float shift)
{
    double sum = 0.0;
    for (int i = 0; i < count; i++) {
        powers[i] = expf(values[i] - shift);
        sum += powers[i];
    }
    return (float)sum;
}

static uint16_t narrow_one(float value)
{
    if (isnan(value)) {
        return 0x7E00;
    }
    uint32_t sign = (float_to_bits(value) >> 16) & 0x8000;
    float magnitude = MIN(fabsf(value), F16_LARGEST);
    if (magnitude < 0x1p-14F) {
        return (uint16_t)(sign | (uint32_t)rintf(magnitude * 0x1p24F));
    }
    uint32_t bits = float_to_bits(magnitude) - (112U << 23);
    return (uint16_t)(sign | ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13));
}

static void narrow(uint16_t *halves, const float *values, int count)
{
    for (int i = 0; i < count; i++) {
        halves[i] = narrow_one(values[i]);
    }
}

static uint64_t read_through(const void *memory, size_t bytes)
{
    const uint64_t *words = memory;
    uint64_t lanes[4] = {0};
    for (size_t i = 0; i < bytes / sizeof *words; i += COUNT_OF(lanes)) {
#pragma GCC unroll 4
        for (size_t lane = 0; lane < COUNT_OF(lanes); lane++) {
            lanes[lane] += words[i + lane];
        }
    }
    return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}

const Routines routines_plain = {
    .name = "plain C",
    .arithmetic = "plain C",
    .multiply_fp4 = multiply_fp4,
    .multiply_fp8 = multiply_fp8,
    .multiply_float = multiply_float,
    .sweep_delta = sweep_delta,
    .quantize = quantize,
    .normalize = normalize,
    .gate = gate,
    .sigmoid_gate = sigmoid_gate,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .narrow = narrow,
    .read_through = read_through,
};
