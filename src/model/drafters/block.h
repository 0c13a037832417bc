/* Block drafters: DFlash, DFlash2 and DSpark. Their layers' keys and values for the context come
 * straight from some of the model's layers. One pass over the last token and a few masks then gives
 * the logits of all drafts. These are drawn in order, and each may be steered by the one before. */
#pragma once

#include "model/drafters/drafter.h"

enum {
    BLOCK_MAX_TAPS = 32,
};

/* DFlash2 has one around each half of a layer. */
typedef struct {
    const Vector *base; /* [before, after][tap][channel] */
    const Weight *offsets;
} BlockConvolution;

typedef struct {
    Drafter drafter;
    int taps[BLOCK_MAX_TAPS]; /* the model's layers */
    int tap_count;
    bool taps_mean; /* of the model's streams */
    const Weight *context_projection;
    const Vector *context_norm;

    int32_t mask_token;
    const Vector *mask_vector; /* NULL, or in place of that token's embedding */
    bool anchor_drafts;

    BlockConvolution *convolutions; /* NULL, or two for each layer */
    int convolution_taps;
    int convolution_group;

    const Weight *codes; /* NULL, or a table for the token before a draft */
    /* DSpark's. */
    const Weight *code_logits;
    const Weight *confidence; /* or NULL; it reads the state, and the code if it is wide enough */
    const Residual *rated_state; /* NULL if that state is what the output head reads */
    /* DFlash2's. */
    const Weight *gates;
    const Weight *successors;
    int candidates;
} BlockDrafter;

/* What all have. The names are those of the context's projection and norm. */
typedef struct {
    const Config *taps_config;
    const char *taps_key;
    const char *layer_scope;
    int layers;
    const char *context_scope; /* or NULL */
    const char *projection;
    const char *norm;
    float norm_epsilon;
} BlockSpec;

/* The caller then gives the layers their blocks, and sets the mask token and the drafts. */
BlockDrafter *block_new(const Blueprint *model, const BlockSpec *spec);

void block_declare_convolutions(BlockDrafter *block, int taps, int group);

void block_declare_selector(BlockDrafter *block, int rank, int candidates);

/* DSpark's heads, of which the second needs the first. */
void block_declare_markov(BlockDrafter *block, const char *scope, int rank);
void block_declare_confidence(BlockDrafter *block, const char *scope, bool reads_code, bool biased);
