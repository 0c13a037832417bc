/* A model's matrices, vectors and tables, declared before any of them exists.
 *
 * A block says what each is called in a checkpoint, its shape, its role and how it is cut for this
 * rank, and keeps the handle. Loading then fills every handle, from a checkpoint or at random,
 * without knowing any family. */
#pragma once

#include "base/arena.h"
#include "kernels/device.h"
#include "model/host_table.h"
#include "model/split.h"

/* Decides what --quantization touches, and how large dummy weights are. */
typedef enum {
    WEIGHT_EMBEDDING,
    WEIGHT_HEAD,
    WEIGHT_ROUTER,
    WEIGHT_STREAMS,  /* mixes the streams of a residual */
    WEIGHT_NGRAM,    /* reads an n-gram table's rows */
    WEIGHT_INNER,    /* a small one within a block, which is never quantized here */
    WEIGHT_MIXER_IN, /* these two read the residual, or a low rank of it */
    WEIGHT_FFN_IN,
    WEIGHT_OUT, /* adds to the residual */
} WeightRole;

/* What happens if a part is in another format than the one before it. */
typedef enum {
    PART_JOINED,    /* loading fails: one op needs them in one matrix */
    PART_SEPARABLE, /* it starts a matrix of its own */
    PART_CONTROL,   /* likewise. It steers the others, has no bias, and --quantization spares it */
} PartKind;

/* For a part that is only some rows of its module: `count` equal bands, `stride` rows apart. */
typedef struct {
    int count; /* 0 if it is the whole module */
    int stride;
    int first;       /* stored row */
    bool transposed; /* each band by itself */
} Bands;

typedef struct {
    const char *name; /* "q_proj" */
    int rows;         /* as stored; among several parts, the matrix pads it to MATRIX_ROW_UNIT */
    PartKind kind;
    Cut cut; /* of the rows; all its runs but the last are multiples of MATRIX_ROW_UNIT */
    Bands bands;
} WeightPart;

/* The parts are the modules SCOPE.NAME, or SCOPE.EXPERT.NAME. The list ends at one with no name. */
typedef struct {
    WeightRole role;
    const char *scope; /* "model.layers.0.self_attn"; NULL at the top */
    WeightPart parts[MATRIX_MAX_PARTS];
    int columns;
    Cut column_cut; /* one run. The bias is added by the rank that has the first column */
    bool gated;
    Activation activation;
    bool biased;
    int experts; /* 0 for a dense matrix */
    /* Experts may instead be one tensor SCOPE.STACKED, of [experts][all parts' rows][columns]. */
    const char *stacked;
    /* As gpt-oss stacks them: the parts' rows take turns, also in SCOPE.STACKED_bias, and unless
     * they are in MXFP4 each expert is transposed. Only such experts may be biased. */
    bool woven;
    /* NULL, or the parts may instead be one module SCOPE.FUSED. In block FP8 that is `chunks`
     * chunks, each with its share of every part, and with blocks of its own. */
    const char *fused;
    int chunks;
} WeightSpec;

typedef struct Weight Weight;
struct Weight {
    WeightSpec spec;
    MatrixShape shape; /* of this rank's cut; loading sets the format */
    /* A head that is tied shares this weight's matrix, unless the checkpoint holds another. */
    Weight *tied_to;
    const HostTable *on_host; /* for embeddings that loading left there */
    Weight *rest;   /* the parts that loading had to split off, if any; it is also `next` */
    Matrix *matrix; /* NULL if it is empty, on the host, or tied: see weight_matrix() */
    float *bias;    /* on the device; NULL if there is none */
    Narrowing narrowing;
    float *input_scales; /* on the device: NULL, or the narrowing's for each expert */
    Weight *next;
};

typedef enum {
    VECTOR_NORM,
    VECTOR_HEAD_NORM,
    VECTOR_FINAL_NORM,
    VECTOR_INNER_NORM,  /* any other norm within a block */
    VECTOR_CONVOLUTION, /* [taps][channels] */
    VECTOR_DECAY_RATE,  /* stored as log(-rate) */
    VECTOR_DECAY_BIAS,
    VECTOR_BIAS,
    VECTOR_SCALE,
    VECTOR_EXPERTS,  /* a line of them for each token */
    VECTOR_COMPUTED, /* from the config: no checkpoint holds it */
} VectorRole;

typedef struct Vector Vector;
struct Vector {
    VectorRole role;
    const char *name; /* of the tensor */
    int count;        /* as stored */
    Cut cut;          /* of its channels */
    Digest whole;     /* of all its values, on one of several ranks */
    int taps;         /* of a convolution */
    /* NULL, or names that end at a NULL: a convolution's channels may be stored in equal pieces. */
    const char **pieces;
    int lines;          /* unless it is 0, the tensor is [lines][count / lines], and is not cut */
    int planes;         /* unless it is 0, those lines are [planes][lines / planes] */
    float epsilon;      /* of a norm */
    bool zero_centered; /* a norm that is stored as its weight - 1 */
    float *computed;    /* on the host, for VECTOR_COMPUTED */
    float *values;      /* on the device */
    Vector *next;
};

/* How an attention layer stores keys and values. Loading sets the scales, if it is in FP8. */
typedef struct LayerCache LayerCache;
struct LayerCache {
    const char *scope; /* "model.layers.0.self_attn" */
    CacheScales scales;
    LayerCache *next;
};

/* Weights and vectors are in the order of their declaration. A zeroed one is empty and ready to
 * use. */
typedef struct {
    Arena arena; /* holds the declarations, their names, and the blocks that made them */
    Weight *weights;
    Weight *last_weight;
    Vector *vectors;
    Vector *last_vector;
    HostTable *tables;
    LayerCache *caches;
} Parameters;

/* "SCOPE.NAME", or the name alone if the scope is NULL, for as long as the parameters live. */
const char *parameters_name(Parameters *parameters, const char *scope, const char *name);

/* The spec's strings must live as long as the parameters. */
Weight *parameters_add_weight(Parameters *parameters, const WeightSpec *spec);

/* Moves the parts from this one on into the weight's `rest`. */
void parameters_split_weight(Parameters *parameters, Weight *weight, int part);

/* The tensor SCOPE.NAME. */
Vector *parameters_add_vector(Parameters *parameters, VectorRole role, const char *scope,
                              const char *name, int count);

/* The tensor SCOPE.conv1d.weight. */
Vector *parameters_add_convolution(Parameters *parameters, const char *scope, int channels,
                                   int taps);

HostTable *parameters_add_table(Parameters *parameters, const HostTable *table);

LayerCache *parameters_add_cache(Parameters *parameters, const char *scope);

/* The caller fills `computed`. */
Vector *parameters_add_computed(Parameters *parameters, int count);

/* `device` is NULL if loading never began. */
void parameters_free(Parameters *parameters, Device *device);

/* One part of one expert. A dense matrix has only expert 0. */
typedef struct {
    int expert;
    int part;
} PartIndex;

/* For walking over all parts of all experts. */
static inline int weight_part_count(const Weight *weight)
{
    return weight->shape.experts * weight->shape.part_count;
}

static inline PartIndex weight_part_at(const Weight *weight, int position)
{
    int parts = weight->shape.part_count;
    return (PartIndex){.expert = position / parts, .part = position % parts};
}

/* The module that a part is, such as "model.layers.0.mlp.experts.3.up_proj". */
typedef struct {
    char text[256];
} ModuleName;

ModuleName weight_module(const Weight *weight, PartIndex index);

/* Whether this rank has nothing of it. */
static inline bool weight_is_empty(const Weight *weight)
{
    return matrix_rows(&weight->shape) == 0 || weight->shape.columns == 0;
}

/* False if it is tied or on the host. */
static inline bool weight_needs_format(const Weight *weight)
{
    return !weight->tied_to && !weight->on_host;
}

static inline bool weight_needs_matrix(const Weight *weight)
{
    return weight_needs_format(weight) && !weight_is_empty(weight);
}

static inline bool weight_needs_bias(const Weight *weight)
{
    return weight->spec.biased && !weight_is_empty(weight) &&
           weight->spec.column_cut.runs[0].first == 0;
}

static inline int weight_bias_count(const Weight *weight)
{
    return weight->shape.experts * matrix_rows(&weight->shape);
}

static inline const Matrix *weight_matrix(const Weight *weight)
{
    return weight->tied_to ? weight->tied_to->matrix : weight->matrix;
}

/* The linear op of a weight, with its bias. */
static inline LinearOp weight_linear(const Weight *weight, Input input, Output output)
{
    return (LinearOp){
        .input = input,
        .matrix = weight_matrix(weight),
        .bias = weight->bias,
        .output = output,
        .narrowing = weight->narrowing,
    };
}

/* How many of its values this rank holds. */
static inline int vector_held(const Vector *vector)
{
    int lines = MAX(vector->taps, 1);
    return lines * cut_size(vector->cut, vector->count / lines);
}

/* Takes NULL. */
static inline const float *vector_values(const Vector *vector)
{
    return vector ? vector->values : NULL;
}

/* Takes NULL, for no norm. */
static inline Norm vector_norm(const Vector *vector)
{
    return vector ? (Norm){.weight = vector->values, .epsilon = vector->epsilon} : (Norm){0};
}
