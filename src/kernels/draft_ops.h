/* The ops that only a drafter needs. It runs in the model's own step, after the sampling, and has
 * several passes. Each pass is a step of its own, which the device derives from the model's step
 * and from what has been sampled since. All other ops then work on that, as on any step.
 *
 * A sequence's *anchor* is the last right token that it has sampled: the one after its right
 * drafts. Rows here may be in FP32 or in the activation format, with a norm or without. */
#pragma once

#include "kernels/ops.h"

typedef enum {
    /* The model's rows, each with the token that follows it in place of its own. No samples. */
    PASS_FOLLOW,
    /* For each sequence that asks for drafts: the anchor at its position, and then mask tokens.
     * There is a sample for each draft, of which only the logits are used. */
    PASS_BLOCK,
    /* One row for each sequence that asks for one more draft, with the token before that draft. Its
     * sample is the anchor's, but for the mask, and draws the draft. */
    PASS_ONE,
    /* Closes the program. The model's step now has the drafts in its result. */
    PASS_END,
} PassKind;

/* Brings each sequence's row from an earlier pass to its place in this one. None without `to`. */
typedef struct {
    Input from;
    Rows to; /* FP32 */
} Carry;

typedef struct {
    PassKind kind;

    /* Of a block. */
    int32_t mask_token;
    bool anchor_drafts; /* otherwise a draft is that of the mask at its own position */

    /* Of one row. After a block it stands at its token's position, and what is carried is the
     * block's row or sample for this draft. Otherwise it stands one earlier, as in PASS_FOLLOW, and
     * what is carried is the row before it: at first the one that sampled the anchor. */
    Carry state;
    Carry logits; /* FP32, with no norm */

    /* Of this or of the end, unless it is zeroed: a logit for each row of the pass before. */
    Rows confidences;
} PassOp;

/* output columns = norm(the mean of some pieces of the input) + plus */
typedef struct {
    Input input;
    Extent piece; /* the first one's columns; the others follow it */
    int pieces;
    Rows plus; /* FP32 and as wide as a piece; or zeroed */
    Rows output;
    int first_column; /* of the output */
} PlaceOp;

/* In a block: overwrites each row but the anchor's. */
typedef struct {
    const float *vector;
    Rows rows; /* FP32 */
} MaskOp;

/* A causal depthwise convolution within each run, whose taps depend on the row:
 *
 *     output[i][c] = the sum over t of (base[t][c] + offsets[i][t][c / group]) * input[i - t][c] */
typedef struct {
    Rows input; /* FP32 */
    const float *base;
    Rows offsets; /* FP32 */
    int first_offset;
    int taps;
    int group;
    Output output;
} ConvolveOp;

enum {
    SELECT_MAX_CANDIDATES = 64,
};

/* Keeps each row's highest logits, the lowest ids among equals, and bans the other tokens. To those
 * that it keeps it adds the sum over r of codes[r] * gates[r] * successors[token][r]. */
typedef struct {
    Rows logits; /* all three are FP32 */
    Rows codes;
    Rows gates;
    const Matrix *successors; /* as an embedding table */
    int candidates;
} SelectOp;

struct DraftOps {
    void (*pass)(Device *device, const PassOp *op);
    void (*place)(Device *device, const PlaceOp *op);
    void (*mask)(Device *device, const MaskOp *op);
    void (*convolve)(Device *device, const ConvolveOp *op);
    void (*select)(Device *device, const SelectOp *op);
};
