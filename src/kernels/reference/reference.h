/* The reference back end: what each op computes, in plain scalar C. Weights, activations and the
 * cache are FP32, and sums are taken in double. It is the truth that `nybble check` holds the tuned
 * back ends to, so it does next to nothing for speed. This header joins its files. */
#pragma once

#include <math.h>

#include "kernels/host_ops.h"
#include "kernels/host_tower.h"

/* Of a row of FP4. */
typedef struct {
    float global;
    float largest; /* of its piece's block scales */
} RowScales;

typedef struct {
    Matrix matrix;
    float *weights;    /* [experts][rows][columns], with every scale applied */
    RowScales *scales; /* [experts][rows], after the weights */
} ReferenceMatrix;

/* `row` counts through all parts. */
static inline float *reference_weights(const Matrix *matrix, int expert, int row)
{
    size_t index = (size_t)expert * (size_t)matrix_rows(&matrix->shape) + (size_t)row;
    return ((const ReferenceMatrix *)matrix)->weights + index * (size_t)matrix->shape.columns;
}

/* Those of an expert's rows. */
static inline RowScales *reference_scales(const Matrix *matrix, int expert)
{
    return ((const ReferenceMatrix *)matrix)->scales + (size_t)expert * matrix_rows(&matrix->shape);
}

static inline float *reference_row(Rows rows, int row)
{
    assert(rows.format == FORMAT_F32);
    return (float *)rows.data + (size_t)row * (size_t)rows.width;
}

static inline float *reference_columns(Columns columns, int row)
{
    return (float *)columns.data + (size_t)row * (size_t)columns.stride;
}

static inline double reference_sigmoid(double value)
{
    return 1.0 / (1.0 + exp(-value));
}

static inline double reference_silu(double value)
{
    return value / (1.0 + exp(-value));
}

static inline double reference_softplus(double value)
{
    return fmax(value, 0.0) + log1p(exp(-fabs(value)));
}

/* Four sums, since one that waits for itself is most of the time that a check takes. */
static inline double reference_dot(const float *left, const float *right, int count)
{
    double sums[4] = {0};
    int whole = count - count % 4;
    for (int i = 0; i < whole; i += 4) {
        for (int lane = 0; lane < 4; lane++) {
            sums[lane] += (double)left[i + lane] * right[i + lane];
        }
    }
    for (int i = whole; i < count; i++) {
        sums[0] += (double)left[i] * right[i];
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* A copy, if there is no norm. `output` may be `input`. */
void reference_norm(float *output, const float *input, int width, Norm norm);

/* One expert's matrix, about to be multiplied with one row. */
typedef struct {
    const Matrix *matrix;
    int expert;
    const float *bias;
    const float *input;
    float weight_factor; /* not 0 if the weights are to be rounded to 8 bits */
} Product;

void reference_multiply(float *output, Product product);

/* None, for a generated row. */
Narrowing reference_narrowing(const HostDevice *host, Narrowing narrowing, int row);

/* `rounded` has room for the input. */
Product reference_narrowed(Product product, Narrowing narrowing, float *rounded);

void reference_write_row(Output output, int row, const float *values);

/* One sequence's ring. */
typedef struct {
    float *values;
    int rows;
    int width;
} Ring;

/* That of the sequence which `row` belongs to. */
Ring reference_ring(SlotState state, const Step *step, int row, int history, int width);

static inline float *ring_row(Ring ring, int position)
{
    return ring.values + (size_t)(position % ring.rows) * (size_t)ring.width;
}

typedef struct {
    const float *weights; /* [taps][channels] */
    int taps;
    int dilation;
} Convolution;

/* The SiLU of a causal convolution. The ring already holds `position`. */
void reference_convolve(float *output, Ring ring, int position, Convolution convolution);

/* Norms a query or a key, and rotates it. */
void reference_prepare_head(float *head, int width, Norm norm, Rope rope, RopePlace place);

/* Into a cache: as they are, or with a scale as e4m3(value / scale). */
void reference_store(char *to, const float *values, int count, float scale);

/* Makes one position's row of a pool's ring. */
void reference_pool_keep(const Pooler *pool, const float *values, const float *gates, float *kept);

/* Of the group that starts at this place. */
void reference_pool_group(const Pooler *pool, Rope rope, Ring ring, RopePlace first, float *pooled);

/* Keeps a row's values and gates, and stores its group's pooled row if it finishes that. */
void reference_pool_row(const AttentionOp *op, const Pooler *pool, float scale, const Step *step,
                        int row);

char *reference_pooled_row(const AttentionOp *op, const Pooler *pool, Format format,
                           const int32_t *pages, int group);

/* Prepares a row's index queries in place, and stores its group's key if the row finishes that. */
void reference_index_row(const AttentionOp *op, const Step *step, int row);

typedef struct {
    int index;
    double score;
} RankedGroup;

/* Returns how many groups the row reads, and lists them in rising order. `groups` has room for all
 * that are finished. */
int reference_choose_groups(const AttentionOp *op, const Step *step, int row, RankedGroup *groups);

void reference_embed(Device *device, const EmbedOp *op);
void reference_linear(Device *device, const LinearOp *op);
void reference_attention(Device *device, const AttentionOp *op);
void reference_delta(Device *device, const DeltaOp *op);
void reference_mix(Device *device, const MixOp *op);
void reference_hyper(Device *device, const HyperOp *op);
void reference_inject(Device *device, const InjectOp *op);
void reference_moe(Device *device, const MoeOp *op);
void reference_sample(Device *device, const SampleOp *op);
void reference_survey(Device *device, const SurveyOp *op);
