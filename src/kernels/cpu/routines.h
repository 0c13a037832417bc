/* The inner loops of the CPU back end: one table for each instruction set, and the data layout that
 * all the tables share. Everything outside them is plain C, written once.
 *
 * A matrix is stored as panels of 16 rows, and a panel is stored transposed, so that a vector holds
 * the same column of many rows. Each lane then sums one output from the first column to the last:
 * there is no sum across lanes, and the order of additions is the same for any batch and any
 * tiling.
 *
 *     float values    [column][16 rows]       one element
 *     FP4 values      [column / 8][16 rows]   four bytes of codes, just as checkpoints store them
 *     FP4 scales      [group][16 rows]        one byte; in an array of their own
 *     FP8 values      [column / 2][16 rows]   two bytes, just as checkpoints store them
 *     FP8 scales      as FP4's in MXFP8; or else a float for each group, and one for each row */
#pragma once

#include "kernels/narrow.h"
#include "kernels/ops.h"

enum {
    PANEL_ROWS = 16,
    FP4_WORD_COLUMNS = 8,
    TILE_INPUTS = 48,   /* the most inputs that share one pass over FP4 weights */
    GROUP_COLUMNS = 16, /* activations that share a scale; few, so that an outlier harms few */
    /* Doubled E2M1 values run from -12 to 12. With this added they are the unsigned bytes that the
     * processor's byte multiply wants. */
    FP4_BIAS = 12,
    /* The processor's own prefetcher stops at every 4 KB, and starts slowly. */
    WEIGHT_LOOKAHEAD_BYTES = 2048,
};

/* Activations as int8. Of each 8 columns the even ones come first, then the odd ones: the order in
 * which a mask and a shift take the codes out of an FP4 word. */
typedef struct {
    int8_t values[GROUP_COLUMNS];
    float scale;
    float correction; /* -FP4_BIAS * scale * the sum of the values */
} QuantizedGroup;

/* sums[input][row] = the sum over columns of panel[row][column] * inputs[input][column] */
typedef struct {
    Format format; /* NVFP4 or MXFP4 */
    const uint8_t *values;
    const uint8_t *scales;
    int panel_count; /* back to back */
    int columns;
    const QuantizedGroup *inputs; /* [columns / GROUP_COLUMNS][input_count] */
    int input_count;              /* at most TILE_INPUTS */
    float *sums;
    size_t sum_stride; /* floats from one input's sums to the next's */
} Fp4Panels;

/* sums[input][row] += the same, in FP32. Each group is summed first, and then scaled. */
typedef struct {
    Format format; /* MXFP8 or FP8 */
    const uint8_t *values;
    const uint8_t *scales;
    const float *row_scales; /* FP8 only */
    int panel_count;         /* back to back */
    int columns;
    const float *inputs;
    size_t input_stride;
    int input_count;
    float *sums;
    size_t sum_stride;
} Fp8Panels;

/* sums[input][row] += the same, in FP32. */
typedef struct {
    Format format; /* F32, BF16, F16; or E4M3, which reads as E4M3_SHORTFALL times too small */
    const void *values;
    int panel_count;     /* back to back */
    size_t panel_stride; /* in elements */
    /* PANEL_ROWS, or less for a narrow panel. 16 lanes are read and summed all the same. */
    size_t column_stride;
    /* While it reads a byte, a routine may prefetch the one that lies this far on. */
    ptrdiff_t lookahead;
    int columns;
    const float *inputs;
    size_t input_stride;
    int input_count;
    float *sums;
    size_t sum_stride;
} FloatPanels;

/* One row's change to a panel of the delta rule's matrix: S = decay * S + key * correction^T. */
typedef struct {
    const float *decay;      /* that of key channel i is decay[i * decay_stride] */
    int decay_stride;        /* 0 or 1 */
    const float *key;        /* [key_width] */
    const float *correction; /* [PANEL_ROWS] */
} DeltaUpdate;

/* One pass over such a panel, [key_width][16]: updates it, and multiplies the result two ways. */
typedef struct {
    const float *from;
    float *to; /* may be the same */
    int key_width;
    DeltaUpdate update;
    const float *key;
    const float *query;
    float by_key[PANEL_ROWS];   /* becomes S^T key */
    float by_query[PANEL_ROWS]; /* becomes S^T query */
} DeltaSweep;

/* `count` may be any number, unless a routine says otherwise. */
typedef struct {
    const char *name;
    /* Tables that give the same bits have the same one. It is part of the device's identity. */
    const char *arithmetic;
    void (*multiply_fp4)(const Fp4Panels *panels);
    void (*multiply_fp8)(const Fp8Panels *panels);
    void (*multiply_float)(const FloatPanels *panels);
    void (*sweep_delta)(DeltaSweep *sweep);
    /* Group i goes to groups[i * stride]. `count` is a multiple of GROUP_COLUMNS. */
    void (*quantize)(QuantizedGroup *groups, size_t stride, const float *values, int count);
    /* May work in place. */
    void (*normalize)(float *normed, const float *values, int count, Norm norm);
    /* gates = silu(gates) * ups. `count` is a multiple of PANEL_ROWS. */
    void (*gate)(float *gates, const float *ups, int count);
    /* values *= sigmoid(gates). With the values as their own gates, this is their SiLU. */
    void (*sigmoid_gate)(float *values, const float *gates, int count);
    /* Passes over NaN. -INFINITY if there is nothing else. */
    float (*maximum)(const float *values, int count);
    /* powers = exp(values - shift), none of them above 1. Returns their sum. May work in place. */
    float (*exponentiate)(float *powers, const float *values, int count, float shift);
    /* To the nearest F16. What is too large becomes the largest finite one. */
    void (*narrow)(uint16_t *halves, const float *values, int count);
    /* Reads memory as fast as it can. `bytes` is a multiple of 256. */
    uint64_t (*read_through)(const void *memory, size_t bytes);
} Routines;

extern const Routines routines_plain;

#ifdef __x86_64__
extern const Routines routines_avx2;
extern const Routines routines_avx512;

/* Those of their entries that are in other files. */
void multiply_fp4_avx2(const Fp4Panels *panels);
void multiply_fp8_avx2(const Fp8Panels *panels);
void multiply_float_avx2(const FloatPanels *panels);
void sweep_delta_avx2(DeltaSweep *sweep);
void multiply_fp4_avx512(const Fp4Panels *panels);
void multiply_float_avx512(const FloatPanels *panels);
#endif

/* With its bits moved into an F16's places, an E4M3 number is too small by this factor. */
#define E4M3_SHORTFALL_BITS 8
#define E4M3_SHORTFALL ((float)(1 << E4M3_SHORTFALL_BITS))

#define F16_LARGEST 65504.0F

/* Keeps 127 / largest finite. Activations this small count for nothing. */
#define QUANTIZE_SMALLEST 1e-30F
