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

/* One row for each row of the step (or for each sample), back to back. */
typedef struct {
    void *data;
    int width;
    Format format; /* FORMAT_F32, or the device's activation format */
} Rows;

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
} LinearOp;

/* Rotate-half RoPE: channels i and i + width / 2 of a head turn by the FP32 product
 * position * frequencies[i], and are multiplied by `scale`. Channels from `width` on stay. */
typedef struct {
    const float *frequencies; /* [width / 2] */
    int width;
    float scale;
} Rope;

enum {
    INDEX_MAX_HEADS = 4,
    INDEX_MAX_BUDGET = 512,
};

/* Chooses what sparse attention reads. When a group's last position arrives, the mean of its raw
 * keys is normed, rotated as the group's first position, and stored in the cache's format. A row's
 * queries are normed and rotated too, both with the attention's own RoPE. A finished group, the
 * row's own included, scores the sum over the heads of max(0, query . key). The row attends to the
 * `budget` best groups, the lowest index among equals, and to the unfinished group. */
typedef struct {
    int heads; /* 0 if attention reads every position */
    int width;
    int budget;
    Columns projected; /* the queries, then the raw key; the op may overwrite them */
    Norm query_norm;
    Norm key_norm;
    PagedLog keys;  /* index_page_bytes() of each page */
    SlotState ring; /* of raw keys: ring_bytes() of INDEX_GROUP - 1 rows */
} Indexer;

/* An FP8 cache holds e4m3(x / scale). With both scales 0, the cache has the device's own format. */
typedef struct {
    float key;
    float value;
} CacheScales;

/* Causal attention. Norms each query and key head, rotates it, appends keys and values to the
 * cache, and attends to the cache as it is stored, this step's rows included. */
typedef struct {
    AttentionShape shape;
    /* All queries, then keys, then values, and perhaps columns that are not this op's. In the
     * activation format. The op may overwrite them. */
    Rows qkv;
    bool gated; /* each query head is followed by as many gates, whose sigmoids scale its output */
    Indexer indexer;
    Norm query_norm; /* over one head */
    Norm key_norm;
    Rope rope;
    float softmax_scale;
    PagedLog cache; /* attention_page_bytes() of each page */
    CacheScales cache_scales;
    Rows output; /* activation format */
    /* With one, `shape` is the team's, `qkv` and `output` have only this rank's own query heads,
     * and both paged logs take spread_page_bytes(). */
    Spread spread;
} AttentionOp;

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
 *     output = norm(S^T query) * gate_kind(gate) */
typedef struct {
    DeltaShape shape;
    Columns qkv; /* all queries, then keys, then values */
    Columns gate;
    Columns beta;             /* one for each value head */
    Columns decay;            /* likewise */
    const float *convolution; /* [taps][channels]; the last tap is the row's own */
    const float *decay_rate;  /* [value_heads], negative */
    const float *decay_bias;  /* [value_heads] */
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

/* A routed mixture of experts. Each row takes the top_k experts by router logit, the lowest index
 * among equals, weighted by the softmax over all. Their outputs are summed best first. */
typedef struct {
    Input input;
    /* Part 0 has a row for each expert. With a shared expert it is padded to MATRIX_ROW_UNIT, and
     * part 1 is MATRIX_ROW_UNIT rows, of which the first gives that expert's gate. */
    const Matrix *router;
    int top_k;
    bool renormalize;      /* the chosen weights sum to 1 */
    const Matrix *gate_up; /* gated */
    const Matrix *down;
    /* NULL, or an expert that every row takes. It is added last, times the sigmoid of its gate. */
    const Matrix *shared_gate_up;
    const Matrix *shared_down;
    Output output; /* FP32 */
    /* Of both products of the routed experts. At 4 bits, `down` has a scale for each expert. */
    Narrowing narrowing;
    const float *down_input_scales;
} MoeOp;

typedef enum {
    EXCHANGE_SUM,  /* ((rank 0's + rank 1's) + rank 2's) and so on, and then the output's own */
    EXCHANGE_JOIN, /* the ranks' columns side by side */
} ExchangeKind;

/* For a model that is split. All ranks run it at the same place in their programs, and all get the
 * same bits in `output`, which is FP32. */
typedef struct {
    ExchangeKind kind;
    Rows own;                  /* FP32: this rank's term or columns. The op may overwrite them */
    bool has_no_term;          /* of a sum: nothing has written `own`, and it counts as zeros */
    Extent columns[MAX_RANKS]; /* of a join: each rank's, in the output */
    Output output;
    bool samples_only; /* there is a row for each sample */
} ExchangeOp;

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
    void (*inject)(Device *device, const InjectOp *op);
    void (*moe)(Device *device, const MoeOp *op);
    void (*sample)(Device *device, const SampleOp *op);
    void (*exchange)(Device *device, const ExchangeOp *op); /* NULL if it cannot be a rank */
} Ops;
