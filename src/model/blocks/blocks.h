/* The blocks that families are built from.
 *
 * A block's *_read() takes its settings from the config, once for all layers. Its *_declare() makes
 * one instance, and declares the tensors under `layer`'s scope by the names that transformers gives
 * them. Instances live as long as the blueprint. A "defaults" argument holds what the family's
 * config class in transformers assumes for a key that is absent. */
#pragma once

#include "model/family.h"

enum {
    CONVOLUTION_MAX_TAPS = 8,
};

/* ---- Pieces of blocks ---- */

/* The RMSNorm SCOPE.NAME, in the blueprint's manner. */
Vector *norm_declare(Blueprint *blueprint, VectorRole role, const char *scope, const char *name,
                     int count);

typedef struct {
    Rows first; /* the first matrix's output, which begins with all parts that are not separable */
    Columns parts[MATRIX_MAX_PARTS];
} Projected;

/* Applies every part of a weight to one input: as one matrix, or as several if their formats
 * differ. It writes scratch rows after the `taken` ones, as wide as the declared weight. */
Projected projection_run(const Weight *weight, const Pass *pass, Input input, int taken);

/* ---- The trunk: embedding, pre-norm layers on a plain residual, final norm and head ---- */

typedef struct {
    int vocabulary;
    int hidden;
    int layers;
    int max_positions;
    bool zero_centered_norms; /* they multiply by 1 + the stored weight */
} TrunkDefaults;

/* Fills the blueprint, but for each layer's mixer and feed-forward. */
void trunk_declare(const Config *config, const TrunkDefaults *defaults, Blueprint *blueprint);

/* Likewise, but leaves the residuals out too. */
void trunk_declare_bare(const Config *config, const TrunkDefaults *defaults, Blueprint *blueprint);

/* The RMSNorm SCOPE.NAME on the way in, and an add on the way out. */
Residual *plain_residual_declare(Blueprint *blueprint, VectorRole role, const char *scope,
                                 const char *name);

/* ---- A gated residual of several streams, and the n-gram layers that add to it ---- */

int streams_read_count(const Config *config);

/* Gives the layers that the config lists their injectors. The blueprint has its `streams`. */
void ngram_declare_layers(const Config *config, Blueprint *blueprint);

/* All the residuals of a bare trunk, once it has its injectors. */
void streams_declare(const Config *config, Blueprint *blueprint);

/* What a layer's first op on the streams must fold in. */
Fold streams_first_fold(const Blueprint *blueprint, const Layer *layer);

Streams streams_describe(const Pass *pass, Fold fold);

/* ---- Grouped-query attention, over the whole context or over what an indexer chooses ---- */

typedef struct {
    const Vector *frequencies;
    int width;
    float scale;
} RopeSettings;

typedef struct {
    int head_width;
    /* The default for partial_rotary_factor in a family that has it, and axes for images too.
     * 0 in the others. */
    float rotary_share;
} RopeDefaults;

/* Raises the blueprint's max_positions if the scaling stretches the context. */
RopeSettings rope_read(const Config *config, RopeDefaults defaults, Blueprint *blueprint);

typedef struct {
    int heads; /* 0 if attention reads every position */
    int width;
    int budget; /* in groups */
} IndexerSettings;

IndexerSettings indexer_read(const Config *config, const RopeSettings *rope);

/* The indexer within one attention block, which calls the four functions below. */
typedef struct {
    IndexerSettings settings;
    const Vector *query_norm;
    const Vector *key_norm;
    size_t keys_offset;
    size_t ring_offset;
} IndexerBlock;

WeightPart indexer_part(const IndexerSettings *settings);
IndexerBlock indexer_declare(Blueprint *blueprint, const char *scope,
                             const IndexerSettings *settings);
void indexer_lay_out(IndexerBlock *block, const Spread *spread, StateLayout layout);
Indexer indexer_describe(const IndexerBlock *block, const Pass *pass, Columns projected);

typedef struct {
    AttentionShape shape;
    RopeSettings rope;
    bool biased;
    bool gated;
    bool head_norms; /* the family sets these two */
    IndexerSettings indexer;
} AttentionSettings;

/* In the defaults, 0 KV heads means as many as query heads, and a head width of 0 means the hidden
 * size divided among the heads. */
AttentionSettings attention_read(const Config *config, AttentionShape defaults,
                                 Blueprint *blueprint);

/* The attention of Qwen's hybrids: head norms, an output gate, and RoPE on a share of a head. */
AttentionSettings gated_attention_read(const Config *config, AttentionShape defaults,
                                       float rotary_share, Blueprint *blueprint);

/* For a family whose config has switched sliding windows on. They are refused unless the window is
 * null, or spans the whole context. */
void attention_refuse_window(const Config *config, int default_window, const Blueprint *blueprint);

Mixer *attention_declare(Blueprint *blueprint, const Layer *layer,
                         const AttentionSettings *settings);

/* ---- The gated delta rule, and its mixture with attention ---- */

typedef struct {
    DeltaShape shape;
    GateKind gate_kind;
} DeltaSettings;

DeltaSettings delta_read(const Config *config);

Mixer *delta_declare(Blueprint *blueprint, const Layer *layer, const DeltaSettings *settings);

/* Gives each layer the delta rule or this attention, as the config says. */
void hybrid_declare_mixers(const Config *config, const AttentionSettings *attention,
                           Blueprint *blueprint);

/* ---- Feed-forwards: down(silu(gate(x)) * up(x)), as one MLP or as routed experts ---- */

typedef struct {
    int width;
    bool biased; /* the family sets this */
} MlpSettings;

/* Refuses any activation but SiLU. */
void mlp_check_activation(const Config *config);

MlpSettings mlp_read(const Config *config, int default_width);

Ffn *mlp_declare(Blueprint *blueprint, const Layer *layer, const MlpSettings *settings);

/* The two matrices of an MLP, or of `experts` of them. Ranks divide the width between the two. */
typedef struct {
    const Weight *gate_up;
    const Weight *down;
} MlpWeights;

MlpWeights mlp_declare_weights(Blueprint *blueprint, const char *scope, MlpSettings settings,
                               int experts, Seat seat);

typedef struct {
    int experts; /* 0 if the model has none after all */
    int top_k;
    int width;
    int shared_width; /* 0 in a family without a shared expert */
    bool renormalize;
} MoeSettings;

MoeSettings moe_read(const Config *config, const MoeSettings *defaults);

Ffn *moe_declare(Blueprint *blueprint, const Layer *layer, const MoeSettings *settings);
