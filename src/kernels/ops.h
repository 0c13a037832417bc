/* The coarse ops that models are written in. Fusion lives inside an op, so a back end is free to
 * run one as a single kernel or as several. kernels/reference says what each computes.
 *
 * A row's result depends only on that row's inputs, its sequence's state and its row type: never on
 * which other rows share the step, nor on the number of threads.
 *
 * Pointers in an op's description are to device memory, but for the Matrix handles. */
#pragma once

#include "kernels/matrix.h"
#include "kernels/spread.h"
#include "kernels/state.h"
#include "kernels/step.h"

typedef struct Device Device;
typedef struct DraftOps DraftOps;
typedef struct ExchangeOp ExchangeOp;
typedef struct TowerOps TowerOps;

/* One row for each row of the step (or for each sample), back to back. */
typedef struct {
    void *data;
    int width;
    Format format; /* FORMAT_F32, or the device's activation format */
} Rows;

/* For a factor that a zeroed description leaves at 1. */
SHARED_INLINE float factor_or_one(float factor)
{
    return factor == 0.0F ? 1.0F : factor;
}

/* RMSNorm: x / sqrt(mean(x^2) + epsilon) * weight. None if `weight` is NULL. */
typedef struct {
    const float *weight;
    float epsilon;
} Norm;

/* Rows with a norm are FP32. Rows without one are in the device's activation format. */
typedef struct {
    Rows rows;
    Norm norm;
} Input;

typedef struct {
    Rows rows;
    bool add; /* to what the rows hold, which are then FP32 */
    /* NULL, or the very next op, which sums these rows over the ranks. A back end may do that as it
     * makes them, and then need not write them. In host memory. */
    const ExchangeOp *sum;
} Output;

/* Some neighbouring columns of rows in the activation format, such as one part of a fused matrix's
 * output. Both the start and the stride are multiples of 16 elements. */
typedef struct {
    void *data; /* the first row's first column */
    int stride; /* in elements */
} Columns;

/* Comes before all other ops: makes the step's copies. Both sizes are multiples of 256. */
typedef struct {
    char *pages;
    size_t page_bytes;
    char *slots;
    size_t slot_bytes; /* 0 in a model with attention alone; its last part may be short */
} CopyOp;

/* Opens a step. Looks each row's token up in the table, and appends it to the token log, which
 * holds an int32_t for each position. */
typedef struct {
    /* One part, not FP4; the output head may be the same matrix. With NULL, the op only logs. */
    const Matrix *table;
    PagedLog tokens;
    Rows output;     /* FP32 */
    int first_token; /* of a rank's part of the table; a token that it lacks gives zeros */
} EmbedOp;

enum {
    LOOKUP_MAX_HISTORY = 4,
    LOOKUP_NO_TOKEN = -1,
    LOOKUP_MAX_OPS = 4, /* in a program */
};

/* What a table in host memory is asked for. Here the pointers are to host memory. */
typedef struct {
    /* A row's own token, then those before it, latest first; LOOKUP_NO_TOKEN before the start. */
    const int32_t (*tokens)[LOOKUP_MAX_HISTORY];
    int count;
    Rows output; /* `count` rows */
} LookupRequest;

/* Rows that only the host can make, from the tokens alone. A GPU sends the tokens when the step
 * opens and works on, and waits for the answer here. */
typedef struct {
    /* Called from several threads at once, for different rows. It cannot fail. */
    void (*fill)(const void *table, const LookupRequest *request);
    const void *table; /* host memory */
    PagedLog tokens;
    Rows output;
} LookupOp;

/* Rounds the prompt rows that meet FP4 weights to fewer bits, as narrow.h says. Generated rows are
 * left as they are. A zeroed one does nothing. */
typedef struct {
    int bits;          /* 0, 8, or with NVFP4 weights 4 */
    float input_scale; /* at 4 bits: the largest magnitude that is expected, over 6 * 448 */
} Narrowing;

/* output = matrix * norm(input) + bias, then the gate if the matrix is gated. */
typedef struct {
    Input input;
    const Matrix *matrix;
    const float *bias; /* one for each row of the matrix, part after part; or NULL */
    Output output;     /* a gated matrix writes the activation format, and does not add */
    /* Output row i is for the step's sample i, and has the arithmetic of a generated row. */
    bool samples_only;
    Narrowing narrowing; /* not with samples_only */
    /* Unless it is 0, the matrix's rows are so many equal groups, each a multiple of
     * MATRIX_ROW_UNIT. The first reads the input's first columns, the second the next, and so on;
     * any more are not read. A matrix of several parts has one for each group. Not with a norm, a
     * gated matrix or a narrowing. */
    int groups;
} LinearOp;

/* Rotate-half RoPE: channels i and i + width / 2 of a head turn by the FP32 product
 * position * frequencies[i], and are multiplied by `scale`. The other channels stay. */
typedef struct {
    const float *frequencies; /* [width / 2] */
    int width;
    float scale;
    bool trailing; /* the pairs are instead neighbours, and fill the head's last `width` channels */
    /* With axes, a row's Drift counts. The pairs take time, down and across in turn, until the last
     * two have had so many each, and then time in their place. Not for a latent. */
    bool has_axes;
    int down_pairs;
    int across_pairs;
} Rope;

/* A position, with its drift. */
typedef struct {
    int position;
    Drift drift;
} RopePlace;

SHARED_INLINE RopePlace rope_row_place(const Step *step, int row)
{
    RopePlace place = {step_rows(step)[row].position, step_rows(step)[row].drift};
    return place;
}

/* Of the first position in the row's group of so many. Only in an INDEX_GROUP is the drift right.
 */
SHARED_INLINE RopePlace rope_group_place(const Step *step, int row, int group)
{
    const StepSequence *run = step_row_sequence(step, row);
    int position = step_rows(step)[row].position;
    int first_row = row - position % group;
    RopePlace place = {position - position % group, first_row < run->first_row
                                                        ? run->group_drift
                                                        : step_rows(step)[first_row].drift};
    return place;
}

/* The position that a pair turns by. */
SHARED_INLINE int rope_position(const Rope *rope, RopePlace place, int pair)
{
    if (!rope->has_axes) {
        return place.position;
    }
    if (pair % 3 == 1 && pair / 3 < rope->down_pairs) {
        return place.position + place.drift.down;
    }
    bool is_across = pair % 3 == 2 && pair / 3 < rope->across_pairs;
    return place.position + (is_across ? place.drift.across : place.drift.time);
}

/* The two channels of a head that turn together. */
typedef struct {
    int first;
    int second;
} RopePair;

SHARED_INLINE RopePair rope_pair(const Rope *rope, int head_width, int pair)
{
    RopePair channels = {pair, rope->width / 2 + pair};
    if (rope->trailing) {
        channels.first = head_width - rope->width + 2 * pair;
        channels.second = channels.first + 1;
    }
    return channels;
}

/* LayerNorm: (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias. */
typedef struct {
    Norm norm; /* none if it has no weight */
    const float *bias;
} LayerNorm;

/* Makes one row of each group of positions, when the group's last position arrives. The row is the
 * mean of their values; with gates, each channel's is weighted by the softmax of gate + gate_bias
 * over the positions. It is normed, rotated as the group's first position with the attention's own
 * RoPE, and stored.
 *
 * Where groups overlap, a position has two sets of values and gates side by side. The second counts
 * for its own group, and the first for the next. */
typedef struct {
    PoolShape shape;
    Columns values;
    Columns gates;
    const float *gate_bias; /* [place in the group][pool_source_width()] */
    LayerNorm value_norm;   /* of each position's; not where groups overlap */
    Norm norm;
    PagedLog rows;  /* pool_page_bytes() of each page */
    SlotState ring; /* pool_ring_bytes() */
} Pooler;

enum {
    INDEX_MAX_HEADS = 64,
    INDEX_MAX_BUDGET = 512,
};

/* Chooses what sparse attention reads. Each group of INDEX_GROUP positions has a pooled key, in the
 * device's cache format. A row's queries are normed, and rotated with the attention's own RoPE. A
 * finished group, the row's own included, scores the sum over the heads of
 * weight * max(0, query . key). The `budget` best are chosen, the lowest index among equals. */
typedef struct {
    int heads; /* 0 if attention reads everything */
    int budget;
    Columns queries; /* as wide as the keys; the op may overwrite them */
    Columns weights; /* one for each head; without them, all are 1 */
    Norm query_norm;
    Pooler keys;
} Indexer;

/* An FP8 cache holds e4m3(x / scale). With both scales 0, the cache has the device's own format. */
typedef struct {
    float key;
    float value;
} CacheScales;

/* Causal attention. Norms each query and key head, rotates it, stores keys and values, and attends
 * to them as they are stored, this step's rows included. One softmax covers what a row reads:
 *
 *     without an indexer    every position
 *     with one              those of the chosen groups, and of the unfinished group
 *     with a window         the last `window` positions, and the pooled rows, if there are any:
 *                           all finished groups', or those that the indexer chose
 *
 * A latent's value is its rotated key, so the output is turned back by the row's own position. */
typedef struct {
    AttentionShape shape;
    /* All queries, then keys, then values, and perhaps columns that are not this op's. In the
     * activation format. The op may overwrite them. */
    Rows qkv;
    Columns latents; /* if the shape has one; `qkv` then has only the queries */
    bool gated; /* each query head is followed by as many gates, whose sigmoids scale its output */
    Indexer indexer;
    Norm query_norm; /* over one head */
    Norm key_norm;
    Rope rope;
    float softmax_scale;
    float value_scale;  /* multiplies values on their way to the cache; 0 stands for 1 */
    const float *sinks; /* NULL, or for each head one more score, which has no value */
    PagedLog cache;     /* attention_page_bytes() of each page, unless there is a window */
    int window;
    SlotState window_ring; /* window_bytes() */
    Pooler pooled;         /* latents, beside a window */
    CacheScales cache_scales;
    Rows output; /* activation format */
    /* With one, `shape` is the team's, `qkv`, `sinks` and `output` have only this rank's own query
     * heads, and all paged logs take spread_page_bytes(). Pooled rows then need an indexer. */
    Spread spread;

    /* For drafters, and only on a device that runs them. */
    bool stores_only; /* no row reads anything, and `output` is left as it is */
    /* These two are for generated rows, with no indexer, no pooling and no spread. */
    bool sees_whole_run; /* a row also reads the later rows of its run */
    bool shares_window;  /* a row's window starts where that of its run's first row does */
} AttentionOp;

/* The positions that a row reads, if all are stored as they came. */
SHARED_INLINE Extent attention_reach(const AttentionOp *op, const Step *step, int row)
{
    const StepSequence *run = step_row_sequence(step, row);
    int first_row = op->shares_window ? run->first_row : row;
    int last_row = op->sees_whole_run ? run->first_row + run->row_count - 1 : row;
    int first = op->window > 0 ? MAX(step_rows(step)[first_row].position + 1 - op->window, 0) : 0;
    Extent reach = {first, step_rows(step)[last_row].position + 1 - first};
    return reach;
}

typedef enum {
    GATE_SILU,
    GATE_SIGMOID,
} GateKind;

/* The gated delta rule. Queries, keys and values pass a causal depthwise convolution and a SiLU.
 * Queries and keys are divided by sqrt(sum of squares + 1e-6), and queries by sqrt(key_width).
 * Value head h has an FP32 matrix S [key_width][value_width], and key head h / (value_heads /
 * key_heads). For each position:
 *
 *     S *= exp(decay_rate * softplus(decay + decay_bias))
 *     S += key * (sigmoid(beta) * (value - S^T key))^T
 *     output = norm(S^T query) * gate_kind(gate)
 *
 * Decays by channel multiply the rows of S. With a floor, the first line is instead
 *
 *     S *= exp(decay_floor * sigmoid(-decay_rate * (decay + decay_bias))) */
typedef struct {
    DeltaShape shape;
    Columns qkv; /* all queries, then keys, then values */
    Columns gate;
    Columns beta;             /* one for each value head */
    Columns decay;            /* delta_decay_count() for each */
    const float *convolution; /* [taps][channels]; the last tap is the row's own */
    const float *decay_rate;  /* [value_heads], negative */
    const float *decay_bias;  /* one for each of `decay` */
    float decay_floor;        /* negative; or 0 for none */
    Norm norm;                /* over one head */
    GateKind gate_kind;
    SlotState state; /* delta_state_bytes() */
    SlotState ring;  /* of qkv: ring_bytes() of taps - 1 rows */
    Rows output;     /* activation format */
} DeltaOp;

enum {
    STREAMS_MAX_COUNT = 4,
};

typedef enum {
    FOLD_NOTHING,
    FOLD_START,  /* each stream = update */
    FOLD_UPDATE, /* stream i += gates[i] * update */
} Fold;

/* A residual of several streams. An op on them first folds in what the sublayer before it left, so
 * writing to them takes no pass of its own. */
typedef struct {
    Rows values; /* FP32: the streams side by side */
    int count;
    Fold fold;
    Rows update;  /* FP32, as wide as one stream */
    float *gates; /* [row][STREAMS_MAX_COUNT] */
} Streams;

/* Makes a sublayer's input from the streams, and the gates for its output:
 *
 *     normed = each stream normed by itself
 *     low, logits = down * normed / count
 *     output = mean over the streams of sigmoid(up * silu(low)) * normed
 *     streams.gates = 2 * sigmoid(logits) */
typedef struct {
    Streams streams;
    Norm norm; /* with a weight for every column of every stream */
    /* Part 0 gives `low`. Part 1 is MATRIX_ROW_UNIT rows, of which the first give `logits`; without
     * it the gates stay as they are. */
    const Matrix *down;
    const Matrix *up;
    Rows output; /* activation format */
} MixOp;

enum {
    HYPER_MIXING_WIDTH = STREAMS_MAX_COUNT * STREAMS_MAX_COUNT,
};

/* Hyper-connections: another way to make a sublayer's input from n streams. Its FOLD_UPDATE also
 * mixes them, as stream j = gates[j] * update + the sum over i of mixing[i][j] * stream i. Then
 *
 *     read, write, mix = scales * (projection * x / rms(x)) + bias     where x is all the streams
 *     output = norm(the sum over i of (sigmoid(read[i]) + epsilon) * stream i)
 *     streams.gates = 2 * sigmoid(write)
 *     mixing = the softmax of each row of mix, + epsilon
 *
 * Last, the columns of `mixing` are divided by their sums + epsilon, `rounds` times, and its rows
 * likewise in between. */
typedef struct {
    Streams streams;
    float *mixing; /* [row][STREAMS_MAX_COUNT][STREAMS_MAX_COUNT] */
    /* n + n + n * n rows. With only the first n, the gates and `mixing` stay as they are; and with
     * NULL, the output is of the streams' mean. */
    const Matrix *projection;
    const float *bias;   /* one for each of those rows */
    const float *scales; /* one for each of the three parts */
    float epsilon;
    int rounds;
    Norm norm;   /* its epsilon is that of rms() too */
    Rows output; /* activation format */
} HyperOp;

/* Adds what an n-gram table says to each stream. Every norm is of one stream by itself, with a
 * weight for every column of every stream.
 *
 *     match = key_norm(key) . query_norm(stream) / sqrt(width)
 *     gated = sigmoid(sign(match) * sqrt(max(|match|, 1e-6))) * value
 *     stream += gated + silu(convolution over positions of history_norm(gated)) */
typedef struct {
    Streams streams;
    Columns keys;  /* one for each stream */
    Columns value; /* one for all */
    Norm key_norm;
    Norm query_norm;
    Norm history_norm;
    const float *convolution; /* [taps][channels], causal and depthwise */
    int taps;
    int dilation;
    SlotState ring; /* of history_norm(gated): ring_bytes() of (taps - 1) * dilation rows */
} InjectOp;

enum {
    MOE_MAX_EXPERTS = 1024,
    MOE_MAX_TOP_K = 16,
};

/* What an expert's score is, of its router logit. */
typedef enum {
    SCORE_SOFTMAX, /* over all the experts */
    SCORE_SIGMOID,
    SCORE_ROOT_SOFTPLUS,
} ScoreKind;

#define MOE_LEAST_TOTAL 1e-20F /* is added to a sum of scores that need not be near 1 */

/* A routed mixture of experts. Each row takes the top_k experts by score, the lowest index among
 * equals, weighted by their scores. Their outputs are summed best first. */
typedef struct {
    Input input;
    /* Part 0 has a row for each expert. If a shared expert has a gate, that part is padded to
     * MATRIX_ROW_UNIT, and part 1 is MATRIX_ROW_UNIT rows, of which the first gives the gate. */
    const Matrix *router;
    const float *router_bias; /* NULL, or as in a linear op */
    ScoreKind score;
    const float *choice_bias; /* NULL, or added to the scores for choosing; not with a softmax */
    /* NULL, or [token][top_k]: whole numbers that name a row's experts, in place of the best.
     * Not with a softmax either. */
    const float *experts_by_token;
    PagedLog tokens; /* for those */
    int top_k;
    bool renormalize;      /* the chosen weights sum to 1 */
    float weight_scale;    /* then multiplies them; 0 stands for 1 */
    const Matrix *gate_up; /* gated */
    const Matrix *down;
    const float *gate_up_bias; /* NULL, or as in a linear op, expert after expert */
    const float *down_bias;
    /* NULL, or an expert that every row takes. It is added last, times the sigmoid of any gate. */
    const Matrix *shared_gate_up;
    const Matrix *shared_down;
    Output output; /* FP32 */
    /* Of both products of the routed experts. At 4 bits, `down` has a scale for each expert. */
    Narrowing narrowing;
    const float *down_input_scales;
} MoeOp;

/* Of an op with `experts_by_token`. */
SHARED_INLINE int moe_listed_expert(const MoeOp *op, const Step *step, int row, int k)
{
    int position = step_rows(step)[row].position;
    int32_t token = *token_log_entry(op->tokens, step_row_pages(step, row), position);
    return (int)op->experts_by_token[(size_t)token * op->top_k + k];
}

typedef enum {
    EXCHANGE_SUM,  /* ((rank 0's + rank 1's) + rank 2's) and so on, and then the output's own */
    EXCHANGE_JOIN, /* the ranks' columns side by side */
} ExchangeKind;

/* For a model that is split. All ranks run it at the same place in their programs, and all get the
 * same bits in `output`, which is FP32. */
struct ExchangeOp {
    ExchangeKind kind;
    Rows own;                  /* FP32: this rank's term or columns. The op may overwrite them */
    bool has_no_term;          /* of a sum: nothing has written `own`, and it counts as zeros */
    Extent columns[MAX_RANKS]; /* of a join: each rank's, in the output */
    Output output;
    bool samples_only; /* there is a row for each sample */
};

/* Closes a step: fills an outcome for each sample, and puts sampled tokens in their slots. */
typedef struct {
    Rows logits; /* FP32, a row for each sample, as wide as the vocabulary; left as they are */
    PagedLog tokens;
} SampleOp;

/* Each op works on the step that the device is running. With no rows to do, it does nothing. */
typedef struct {
    void (*copy)(Device *device, const CopyOp *op);
    void (*embed)(Device *device, const EmbedOp *op);
    void (*lookup)(Device *device, const LookupOp *op);
    void (*linear)(Device *device, const LinearOp *op);
    void (*attention)(Device *device, const AttentionOp *op);
    void (*delta)(Device *device, const DeltaOp *op);
    void (*mix)(Device *device, const MixOp *op);
    void (*hyper)(Device *device, const HyperOp *op);
    void (*inject)(Device *device, const InjectOp *op);
    void (*moe)(Device *device, const MoeOp *op);
    void (*sample)(Device *device, const SampleOp *op);
    void (*exchange)(Device *device, const ExchangeOp *op); /* NULL if it cannot be a rank */
    const DraftOps *drafting; /* NULL if it runs no drafter; see draft_ops.h */
    const TowerOps *tower;    /* see tower_ops.h */
} Ops;
