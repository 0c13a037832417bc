/* A vision tower: a transformer over an image's patches, and then a merger that makes one feature
 * of each token's patches. Its parameters are its own, and no part of the model's identity. Each
 * rank has all of it.
 *
 * A layer is two stages (see StepPiece), since attention needs the keys of every patch:
 *
 *     2 * layer        queries, keys and values; the first stage embeds the patches before that
 *     2 * layer + 1    attention, and the MLP
 *     the last         the merger */
#pragma once

#include "kernels/tower_ops.h"
#include "model/load.h"

#define TOWER_SCOPE "model.visual"

enum {
    TOWER_VERSION = 1, /* raise it when a feature's bits may differ: the keys of images go by it */
};

/* RMSNorm if it has no bias. */
typedef struct {
    const Vector *weight;
    const Vector *bias;
} TowerNorm;

typedef struct {
    TowerNorm before_attention;
    const Weight *qkv;
    const Vector *query_norm; /* or NULL */
    const Vector *key_norm;
    const Weight *attention_out;
    TowerNorm before_mlp;
    const Weight *up; /* GELU follows, unless it is gated */
    const Weight *down;
} TowerLayer;

/* For each patch of an image, or each token of a piece. Pointers are to device memory. */
typedef struct {
    Rows residual; /* these two hold a whole image */
    Rows qkv;
    Rows features;
    Rows spots; /* the rest hold a piece */
    Rows narrow;
    Rows wide;
} TowerMemory;

struct Tower {
    Blueprint blueprint; /* only its parameters, and its number of layers */
    TowerInfo info;
    int width;
    int heads;
    int patch_size;
    int merge_size;
    int frames;
    int feature_width;
    bool uses_tanh; /* in the layers' GELU */

    const Weight *patch_embedding;
    const Vector *positions; /* or NULL */
    int position_side;
    const Vector *frequencies;
    TowerLayer *layers;

    /* The merger. Qwen's is this norm and an MLP. GLM has the rest between the two. */
    TowerNorm final_norm;
    const Weight *downsample; /* stored with its channels before its patches */
    const Weight *projection;
    TowerNorm projection_norm;
    const Weight *merger_up;
    const Weight *merger_down;

    TowerMemory memory;
};

static inline int tower_token_patches(const Tower *tower)
{
    return tower->merge_size * tower->merge_size;
}

/* ---- qwen.c and glm.c. `whole` is all of config.json, and the tower has its feature_width ---- */

void qwen_tower_describe(const Config *whole, Tower *tower);
void glm_tower_describe(const Config *whole, Tower *tower);

/* ---- declare.c: for those ---- */

typedef struct {
    int layers;
    int width;
    int heads;
    int patch_size;
    int feature_width;
} TowerDefaults;

/* Reads what all towers have, and declares the patch embedding and RoPE. */
void tower_declare_trunk(const Config *vision, TowerDefaults defaults, Tower *tower);

/* The scope of a layer's tensors. */
const char *tower_layer_scope(Tower *tower, int layer);

/* Zeros pad its rows and its columns to MATRIX_COLUMN_UNIT. */
const Weight *tower_declare_weight(Tower *tower, WeightSpec spec);

const Vector *tower_declare_rms(Tower *tower, const char *scope, const char *name, int width,
                                float epsilon);
TowerNorm tower_declare_layer_norm(Tower *tower, const char *scope, const char *name, int width,
                                   float epsilon);
void tower_declare_attention(Tower *tower, const char *scope, bool biased, TowerLayer *layer);

/* ---- read.c ---- */

/* As load_checkpoint(), for a Load that has a tower. */
bool tower_read_checkpoint(const Load *load, Error *error);

/* ---- run.c ---- */

/* Releases its memory, and lets the device plan without any. */
void tower_size_rows(Tower *tower, Device *device, StepCounts limits);

/* What tower_reserve() then takes. */
size_t tower_memory_bytes(const Tower *tower, const Device *device, StepCounts limits);
bool tower_reserve(Tower *tower, Device *device, StepCounts limits, Error *error);

/* Takes NULL. */
void tower_free(Tower *tower, Device *device);

/* The step's piece of an image, if it has one. */
void tower_run(const Tower *tower, Device *device);

/* Puts the features in place of their rows' embeddings. */
void tower_splice(const Tower *tower, const Pass *pass);
