/* The products with FP4 and float weights, for vectors of any width. multiply_avx2.c and
 * multiply_avx512.c each compile them, after avx2.h or avx512.h. routines.h has the data layout: a
 * panel's 16 rows are two vectors or one, with a row in each 32-bit lane.
 *
 * FP4. One group (16 columns) of two vectors of rows is widened by byte shuffles into eight
 * registers, and stays there while all the inputs pass by. An input broadcasts four int8 columns at
 * a time into a byte multiply. The group's dot product is exact; two FMAs then apply the input's
 * scale and the weights'. The sums wait in the L1 cache. A lone input keeps them in registers. It
 * waits on memory, so it reads the two halves of its panels side by side, each in order: a core
 * keeps more loads in flight for two long runs than for one.
 *
 * Floats. The sums stay in registers while the columns pass by: up to six inputs, by four panels if
 * there are the registers and otherwise by one. One or two inputs take at least two, as they would
 * wait on the latency of their FMAs.
 *
 * Every tile shape and vector width gives a lane the same operations in the same order. */
#pragma once

#include "kernels/cpu/vectors.h"

#ifdef __x86_64__

enum {
    PANEL_VECTORS = PANEL_ROWS / LANES,
    QUADS = GROUP_COLUMNS / 4,
    GROUP_BYTES = PANEL_ROWS * GROUP_COLUMNS / 2,
    MOST_FP4_VECTORS = 2,
    MOST_FP4_PANELS = MOST_FP4_VECTORS / PANEL_VECTORS,
    MOST_FLOAT_INPUTS = 6,
    MOST_FLOAT_PANELS = 4,
};

/* Each instruction set defines these five. */

/* Of each byte, the four bits from bit `shift` on pick a byte of the table. */
SPECIALIZED Integers look_up_nibbles(__m128i table, const uint8_t *bytes, int shift);
/* Shifted left by 7, an E4M3 byte is an F16 that is 2^8 too small, subnormals included. An E8M0
 * byte is an FP32 exponent, but for 2^-127, which becomes 0. */
SPECIALIZED Floats widen_scales(Format format, const uint8_t *scales);
/* Adds four products to each lane of `dots`, in a form that only dots_to_floats() need know. */
SPECIALIZED Integers add_quad(Integers dots, Integers weights, int32_t columns);
SPECIALIZED Floats dots_to_floats(Integers dots);
SPECIALIZED Floats widen_floats(Format format, const char *values);

typedef struct {
    Format format;
    int panels;
    int inputs;
} TileShape;

/* FP4 */

typedef struct {
    int vectors;
    Integers quads[QUADS][MOST_FP4_VECTORS]; /* four columns a lane: doubled, plus FP4_BIAS */
    Floats scales[MOST_FP4_VECTORS];         /* too small by scale_unit() */
} WidenedGroup;

typedef struct {
    Integers of[MOST_FP4_VECTORS];
} GroupDots;

/* Also undoes the doubling of the values. */
SPECIALIZED float scale_unit(Format format)
{
    return format == FORMAT_NVFP4 ? 0x1p7F : 0x1p-1F;
}

/* Groups are numbered through all the panels. */
SPECIALIZED const uint8_t *group_scales(const Fp4Panels *panels, Format format, size_t index)
{
    return panels->scales + index / (format_group(format) / GROUP_COLUMNS) * PANEL_ROWS;
}

SPECIALIZED WidenedGroup widen_group(const Fp4Panels *panels, size_t index, TileShape shape)
{
    const __m128i biased = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    WidenedGroup group;
    group.vectors = shape.panels * PANEL_VECTORS;
    UNROLLED
    for (int i = 0; i < group.vectors; i++) {
        size_t own = index + i / PANEL_VECTORS * (size_t)(panels->columns / GROUP_COLUMNS);
        int row = i % PANEL_VECTORS * LANES;
        UNROLLED
        for (int quad = 0; quad < QUADS; quad++) {
            size_t word = quad / 2 * PANEL_ROWS + row;
            const uint8_t *codes = panels->values + own * GROUP_BYTES + word * sizeof(uint32_t);
            group.quads[quad][i] = look_up_nibbles(biased, codes, quad % 2 * 4);
        }
        group.scales[i] = widen_scales(shape.format, group_scales(panels, shape.format, own) + row);
    }
    return group;
}

/* Near its end, each panel looks ahead to the one that takes its place in the next tile. */
SPECIALIZED void prefetch_group(const Fp4Panels *panels, size_t index, size_t left, TileShape shape)
{
    size_t groups = panels->columns / GROUP_COLUMNS;
    size_t skipped = left <= WEIGHT_LOOKAHEAD_BYTES / GROUP_BYTES ? shape.panels - 1 : 0;
    UNROLLED
    for (int panel = 0; panel < shape.panels; panel++) {
        size_t ahead = (skipped + panel) * groups;
        const uint8_t *values = panels->values + index * GROUP_BYTES;
        ptrdiff_t bytes = (ptrdiff_t)(ahead * GROUP_BYTES) + WEIGHT_LOOKAHEAD_BYTES;
        prefetch(values, bytes);
        prefetch(values, bytes + GROUP_BYTES / 2);
        bytes = (ptrdiff_t)format_scale_bytes(shape.format, ahead * PANEL_ROWS * GROUP_COLUMNS);
        prefetch(group_scales(panels, shape.format, index), bytes + WEIGHT_LOOKAHEAD_BYTES / 4);
    }
}

SPECIALIZED GroupDots multiply_group(const WidenedGroup *group, const QuantizedGroup *input)
{
    GroupDots dots = {0};
    UNROLLED
    for (int quad = 0; quad < QUADS; quad++) {
        int32_t columns;
        memcpy(&columns, input->values + quad * sizeof columns, sizeof columns);
        UNROLLED
        for (int i = 0; i < group->vectors; i++) {
            dots.of[i] = add_quad(dots.of[i], group->quads[quad][i], columns);
        }
    }
    return dots;
}

SPECIALIZED void add_dots(Floats *sums, GroupDots dots, const WidenedGroup *group,
                          const QuantizedGroup *input)
{
    Floats scale = broadcast(input->scale);
    Floats correction = broadcast(input->correction);
    UNROLLED
    for (int i = 0; i < group->vectors; i++) {
        Floats dot = multiply_add(dots_to_floats(dots.of[i]), scale, correction);
        sums[i] = multiply_add(dot, group->scales[i], sums[i]);
    }
}

/* An input's floats wait on a long chain of results, so they come after the next input's integers.
 */
SPECIALIZED void add_group(Floats sums[][MOST_FP4_VECTORS], const WidenedGroup *group,
                           const QuantizedGroup *inputs, int input_count)
{
    GroupDots dots = multiply_group(group, inputs);
#pragma GCC unroll 2
    for (int input = 0; input < input_count - 1; input++) {
        GroupDots next = multiply_group(group, &inputs[input + 1]);
        add_dots(sums[input], dots, group, &inputs[input]);
        dots = next;
    }
    add_dots(sums[input_count - 1], dots, group, &inputs[input_count - 1]);
}

SPECIALIZED void store_sums(float *to, const Floats *sums, TileShape shape)
{
    UNROLLED
    for (int i = 0; i < shape.panels * PANEL_VECTORS; i++) {
        store_floats(to + i * LANES, sums[i] * scale_unit(shape.format));
    }
}

SPECIALIZED void multiply_fp4_tile(const Fp4Panels *panels, int first_panel, TileShape shape,
                                   Floats sums[][MOST_FP4_VECTORS])
{
    const QuantizedGroup *inputs = panels->inputs;
    size_t groups = panels->columns / GROUP_COLUMNS;
    size_t end = (first_panel + 1) * groups;

    memset(sums, 0, shape.inputs * sizeof *sums);
    for (size_t index = first_panel * groups; index < end; index++) {
        prefetch_group(panels, index, end - index, shape);
        WidenedGroup group = widen_group(panels, index, shape);
        add_group(sums, &group, inputs, shape.inputs);
        inputs += shape.inputs;
    }
    for (int input = 0; input < shape.inputs; input++) {
        float *to = panels->sums + input * panels->sum_stride + first_panel * PANEL_ROWS;
        store_sums(to, sums[input], shape);
    }
}

/* A lone input by the panels `first` and `first + apart`. */
SPECIALIZED void multiply_fp4_pair(const Fp4Panels *panels, Format format, int first, int apart)
{
    TileShape shape = {format, 1, 1};
    size_t groups = panels->columns / GROUP_COLUMNS;
    Floats sums[2][MOST_FP4_VECTORS] = {0};
    for (size_t done = 0; done < groups; done++) {
        UNROLLED
        for (int side = 0; side < 2; side++) {
            size_t index = (first + side * apart) * groups + done;
            prefetch_group(panels, index, groups - done, shape);
            WidenedGroup group = widen_group(panels, index, shape);
            add_group(&sums[side], &group, &panels->inputs[done], 1);
        }
    }
    store_sums(panels->sums + first * PANEL_ROWS, sums[0], shape);
    store_sums(panels->sums + (first + apart) * PANEL_ROWS, sums[1], shape);
}

SPECIALIZED void multiply_fp4_as(const Fp4Panels *panels, Format format)
{
    int inputs = panels->input_count;
    int panel = 0;
    if (inputs == 1) {
        int half = panels->panel_count / 2;
        for (int first = 0; first < half; first++) {
            multiply_fp4_pair(panels, format, first, half);
        }
        panel = 2 * half;
    }
    Floats sums[TILE_INPUTS][MOST_FP4_VECTORS];
    for (; panel + MOST_FP4_PANELS <= panels->panel_count; panel += MOST_FP4_PANELS) {
        multiply_fp4_tile(panels, panel, (TileShape){format, MOST_FP4_PANELS, inputs}, sums);
    }
    if (MOST_FP4_PANELS > 1 && panel < panels->panel_count) {
        multiply_fp4_tile(panels, panel, (TileShape){format, 1, inputs}, sums);
    }
}

SPECIALIZED void multiply_fp4(const Fp4Panels *panels)
{
    if (panels->format == FORMAT_NVFP4) {
        multiply_fp4_as(panels, FORMAT_NVFP4);
    } else {
        multiply_fp4_as(panels, FORMAT_MXFP4);
    }
}

/* Floats */

SPECIALIZED void multiply_float_tile(const FloatPanels *panels, int first_panel, int first_input,
                                     TileShape shape)
{
    size_t element = format_value_bytes(shape.format, 1);
    size_t panel_bytes = panels->panel_stride * element;
    const char *values = (const char *)panels->values + first_panel * panel_bytes;
    const float *inputs = panels->inputs + first_input * panels->input_stride;
    float *to = panels->sums + first_input * panels->sum_stride + first_panel * PANEL_ROWS;
    int vectors = shape.panels * PANEL_VECTORS;

    Floats sums[REGISTERS];
    UNROLLED
    for (int i = 0; i < shape.inputs * vectors; i++) {
        sums[i] = load_floats(to + i / vectors * panels->sum_stride + i % vectors * LANES);
    }
    for (int column = 0; column < panels->columns; column++) {
        Floats weights[MOST_FLOAT_PANELS * PANEL_VECTORS];
        UNROLLED
        for (int i = 0; i < vectors; i++) {
            const char *from =
                values + i / PANEL_VECTORS * panel_bytes + i % PANEL_VECTORS * LANES * element;
            weights[i] = widen_floats(shape.format, from);
            if (i % PANEL_VECTORS == 0) {
                prefetch(from, panels->lookahead);
            }
        }
        UNROLLED
        for (int i = 0; i < shape.inputs * vectors; i++) {
            Floats input = broadcast(inputs[i / vectors * panels->input_stride + column]);
            sums[i] = multiply_add(weights[i % vectors], input, sums[i]);
        }
        values += panels->column_stride * element;
    }
    UNROLLED
    for (int i = 0; i < shape.inputs * vectors; i++) {
        store_floats(to + i / vectors * panels->sum_stride + i % vectors * LANES, sums[i]);
    }
}

/* Takes the inputs from `first` on, `count` at a time, and returns the first that is left. */
SPECIALIZED int multiply_float_inputs(const FloatPanels *panels, Format format, int first,
                                      int count)
{
    /* A vector of weights takes a register, and so does its sum with each input. */
    bool widest_fits = MOST_FLOAT_PANELS * PANEL_VECTORS * (1 + count) < REGISTERS;
    for (; first + count <= panels->input_count; first += count) {
        int panel = 0;
        for (; widest_fits && panel + MOST_FLOAT_PANELS <= panels->panel_count;
             panel += MOST_FLOAT_PANELS) {
            multiply_float_tile(panels, panel, first,
                                (TileShape){format, MOST_FLOAT_PANELS, count});
        }
        for (; count <= 2 && panel + 2 <= panels->panel_count; panel += 2) {
            multiply_float_tile(panels, panel, first, (TileShape){format, 2, count});
        }
        for (; panel < panels->panel_count; panel++) {
            multiply_float_tile(panels, panel, first, (TileShape){format, 1, count});
        }
    }
    return first;
}

SPECIALIZED void multiply_float_as(const FloatPanels *panels, Format format)
{
    int first = multiply_float_inputs(panels, format, 0, MOST_FLOAT_INPUTS);
    first = multiply_float_inputs(panels, format, first, 4);
    first = multiply_float_inputs(panels, format, first, 3);
    first = multiply_float_inputs(panels, format, first, 2);
    multiply_float_inputs(panels, format, first, 1);
}

SPECIALIZED void multiply_float(const FloatPanels *panels)
{
    if (panels->format == FORMAT_BF16) {
        multiply_float_as(panels, FORMAT_BF16);
    } else if (panels->format == FORMAT_F16) {
        multiply_float_as(panels, FORMAT_F16);
    } else if (panels->format == FORMAT_E4M3) {
        multiply_float_as(panels, FORMAT_E4M3);
    } else {
        multiply_float_as(panels, FORMAT_F32);
    }
}

#endif
