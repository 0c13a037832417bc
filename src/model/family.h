/* A family turns a config into a blueprint: which blocks each layer has, and what their tensors are
 * called. It touches no device and no weights. */
#pragma once

#include "model/config.h"
#include "model/layer.h"
#include "model/parameters.h"
#include "weights/checkpoint.h"

enum {
    MODEL_MAX_LAYERS = 1024,
    MODEL_MAX_VOCABULARY = 1 << 22,
    MODEL_MAX_POSITIONS = 1 << 24, /* RoPE needs each position to be exact in FP32 */
    MODEL_NO_END_TOKEN = -1,
};

typedef struct Blueprint Blueprint;
typedef struct Drafter Drafter;
typedef struct Tower Tower;

/* A kind of drafter that a family's checkpoints may hold. */
typedef struct {
    DrafterMethod method;
    Drafter *(*describe)(const Config *config, const Blueprint *model);
    const char *telltale; /* a tensor that only this kind has; NULL for the last kind */
} ShippedDrafter;

struct Blueprint {
    Parameters parameters;
    Split split; /* set before the family is asked */
    int vocabulary;
    int hidden;               /* the width of the residual, or of one of its streams */
    int streams;              /* 0 with a plain residual */
    bool mixes_streams;       /* by hyper-connections */
    bool starts_with_streams; /* that differ, as a drafter's do */
    int max_positions;
    int unstretched_positions; /* as the config gives them, before any RoPE scaling */
    float norm_epsilon;
    bool zero_centered_norms;

    Weight *embedding;
    Layer *layers;
    int layer_count;
    Residual *before_head; /* only its input is used */
    Weight *head;

    const Spelling *spellings;      /* NULL, or how its maker's checkpoints name the tensors */
    const ShippedDrafter *drafters; /* NULL, or a list that ends at a zeroed one */
    int drafter_layers;             /* that a checkpoint may number after the model's own */

    int routed_layers; /* these three as in ModelInfo */
    int experts;
    int top_k;
};

typedef struct {
    const char *model_type;
    /* NULL, or the type of a model saved without the vision tower that `model_type` may have. */
    const char *text_type;
    void (*describe)(const Config *config, Blueprint *blueprint);
    void (*describe_tower)(const Config *whole, Tower *tower); /* or NULL */
    int end_token;                                             /* where no config names one */
} Family;

extern const Family LLAMA_FAMILY;
extern const Family QWEN3_FAMILY;
extern const Family QWEN3_MOE_FAMILY;
extern const Family QWEN3_5_FAMILY;
extern const Family QWEN3_5_MOE_FAMILY;
extern const Family QWEN4_EXP_FAMILY;
extern const Family GPT_OSS_FAMILY;
extern const Family MIMO_V2_FAMILY;
extern const Family MIMO_V2_FLASH_FAMILY;
extern const Family GLM5_NEXT_FAMILY;
extern const Family DEEPSEEK_V4_FAMILY;
