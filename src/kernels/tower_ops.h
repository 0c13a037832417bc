/* The ops of a vision tower. It runs only in a step that has a piece of an image, which is never
 * recorded, so its part of a program may depend on the piece.
 *
 * Between enter() and leave(), these ops and the linear op work on the piece's rows in place of the
 * step's, and those count as prompt rows. No row's bits depend on the piece that it is in. */
#pragma once

#include <math.h>

#include "kernels/ops.h"

enum {
    TOWER_CHANNELS = 3,
    TOWER_HEAD_UNIT = 8, /* a head's width is a multiple of this */
    TOWER_MAX_HEAD_WIDTH = 128,
    TOWER_SPOT_WIDTH = 2,
};

typedef struct {
    StepPiece piece;
    const uint8_t *pixels; /* on the device */
} TowerWork;

/* What a device gives while it plans: the most tokens, through every stage. */
SHARED_INLINE TowerWork tower_largest_work(StepCounts limits)
{
    TowerWork work = {
        {.stages = limits.piece_tokens > 0 ? INT32_MAX : 0, .tokens = limits.piece_tokens}, NULL};
    return work;
}

/* Gives each patch its *spot*: its row and its column in the image. */
typedef struct {
    int first_patch;
    int columns; /* of the image */
    int merge;   /* a token's side, in patches */
    Rows spots;  /* FP32 */
} LocateOp;

SHARED_INLINE void tower_locate(const LocateOp *op, int row)
{
    int patch = op->first_patch + row;
    int token = patch / (op->merge * op->merge);
    int across = op->columns / op->merge;
    int spot_row = token / across * op->merge + patch / op->merge % op->merge;
    int spot_column = token % across * op->merge + patch % op->merge;
    float *spot = (float *)op->spots.data + (size_t)row * TOWER_SPOT_WIDTH;
    spot[0] = (float)spot_row;
    spot[1] = (float)spot_column;
}

/* From a patch's bytes, [channel][area], to (byte - mean) / deviation, [channel][frames][area]. Any
 * further columns become zeros. */
typedef struct {
    const uint8_t *pixels;
    int area;
    int frames;
    float mean[TOWER_CHANNELS];
    float deviation[TOWER_CHANNELS];
    Rows output; /* activation format */
} UnpackOp;

SHARED_INLINE float tower_unpack(const UnpackOp *op, int row, int column)
{
    int channel = column / (op->frames * op->area);
    if (channel >= TOWER_CHANNELS) {
        return 0;
    }
    size_t index = ((size_t)row * TOWER_CHANNELS + channel) * op->area + column % op->area;
    return ((float)op->pixels[index] - op->mean[channel]) / op->deviation[channel];
}

/* Stretches a square table over the image, corner to corner, and adds to each patch the bilinear
 * blend of the four entries around it. */
typedef struct {
    Rows spots;
    int rows; /* of the image */
    int columns;
    const float *table; /* [side][side][width] */
    int side;
    Rows output; /* FP32 */
} PositionOp;

enum {
    TOWER_CORNERS = 4,
};

typedef struct {
    const float *entry;
    float weight;
} TowerCorner;

SHARED_INLINE TowerCorner tower_corner(const PositionOp *op, int row, int corner)
{
    const float *spot = (const float *)op->spots.data + (size_t)row * TOWER_SPOT_WIDTH;
    size_t entry = 0;
    float weight = 1;
    for (int axis = 0; axis < TOWER_SPOT_WIDTH; axis++) {
        int last = MAX((axis == 0 ? op->rows : op->columns) - 1, 1);
        float exact = spot[axis] * (float)(op->side - 1) / (float)last;
        float beyond = exact - floorf(exact);
        int is_far = corner >> axis & 1;
        entry = entry * op->side + MIN((int)exact + is_far, op->side - 1);
        weight *= is_far ? beyond : 1 - beyond;
    }
    TowerCorner found = {op->table + entry * op->output.width, weight};
    return found;
}

/* LayerNorm; or without a bias, RMSNorm. */
typedef struct {
    Rows input; /* FP32 */
    LayerNorm norm;
    Rows output; /* activation format */
} NormOp;

/* In place. */
typedef struct {
    Rows rows;      /* activation format */
    bool uses_tanh; /* in place of the error function */
} GeluOp;

SHARED_INLINE float tower_gelu(float value, bool uses_tanh)
{
    if (uses_tanh) {
        const float root_of_two_over_pi = 0.7978845608F;
        float inner = root_of_two_over_pi * (value + 0.044715F * value * value * value);
        return value / (1 + expf(-2 * inner));
    }
    return 0.5F * value * (1 + erff(value * (float)M_SQRT1_2));
}

/* Norms each query and key head in place, and gives it rotate-half RoPE. The first half of its
 * pairs turn by the patch's row, and the second by its column. */
typedef struct {
    Rows qkv; /* all queries, then keys, then values; activation format */
    int heads;
    Norm query_norm;
    Norm key_norm;
    Rows spots;
    const float *frequencies; /* one for each pair of a half */
} RotateOp;

SHARED_INLINE int tower_head_width(Rows qkv, int heads)
{
    return qkv.width / (3 * heads);
}

SHARED_INLINE float tower_angle(const RotateOp *op, int row, int pair)
{
    int per_axis = tower_head_width(op->qkv, op->heads) / 4;
    const float *spot = (const float *)op->spots.data + (size_t)row * TOWER_SPOT_WIDTH;
    return spot[pair / per_axis] * op->frequencies[pair % per_axis];
}

/* Each row's queries attend to all the patches of the image, with the scale 1 / sqrt(width). */
typedef struct {
    Rows qkv;   /* of the rows */
    Rows image; /* likewise, of every patch */
    int patches;
    int heads;
    Rows output; /* activation format */
} SurveyOp;

/* On the step's own rows: overwrites those that name a feature. */
typedef struct {
    Rows features; /* both are FP32 */
    Rows output;
} SpliceOp;

struct TowerOps {
    TowerWork (*work)(Device *device);
    void (*enter)(Device *device, int rows_a_token); /* 1, or a row for each patch */
    void (*leave)(Device *device);

    void (*locate)(Device *device, const LocateOp *op);
    void (*unpack)(Device *device, const UnpackOp *op);
    void (*position)(Device *device, const PositionOp *op);
    void (*norm)(Device *device, const NormOp *op);
    void (*gelu)(Device *device, const GeluOp *op);
    void (*rotate)(Device *device, const RotateOp *op);
    void (*survey)(Device *device, const SurveyOp *op);
    void (*splice)(Device *device, const SpliceOp *op);
};
