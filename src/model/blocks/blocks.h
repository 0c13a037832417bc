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
    MAX_HEADS = 512,
    MAX_HEAD_WIDTH = 1024,
    MAX_WINDOW = 1 << 16,
};

/* ---- Pieces of blocks ---- */

/* The RMSNorm SCOPE.NAME, in the blueprint's manner. */
Vector *norm_declare(Blueprint *blueprint, VectorRole role, const char *scope, const char *name,
                     int count);

/* The small matrix SCOPE.NAME, which every rank has whole. */
Weight *inner_declare(Blueprint *blueprint, const char *scope, const char *name, int rows,
                      int columns);

typedef struct {
    Rows first; /* the first matrix's output, which begins with all parts that are not separable */
    Columns parts[MATRIX_MAX_PARTS];
} Projected;

/* Applies every part of a weight to one input: as one matrix, or as several if their formats
 * differ. It writes scratch rows after the `taken` ones, as wide as the declared weight. */
Projected projection_run(const Weight *weight, const Pass *pass, Input input, int taken);

/* A linear op in groups, on rows that need no norm. It does nothing if there are no groups. */
void groups_run(const Weight *weight, const Pass *pass, int groups, Rows input, Rows output);

/* ---- The trunk: embedding, pre-norm layers on a plain residual, final norm and head ---- */

typedef struct {
    int vocabulary;
    int hidden;
    int layers;
    int max_positions;
    float norm_epsilon;       /* 0 for 1e-6 */
    bool zero_centered_norms; /* they multiply by 1 + the stored weight */
} TrunkDefaults;

/* Fills the blueprint, but for each layer's mixer and feed-forward. */
void trunk_declare(const Config *config, const TrunkDefaults *defaults, Blueprint *blueprint);

/* Likewise, but leaves the residuals out too. */
void trunk_declare_bare(const Config *config, const TrunkDefaults *defaults, Blueprint *blueprint);

/* Pieces of those, for drafters. The layers are SCOPE.FIRST and so on. */
void trunk_read_positions(const Config *config, int fallback, Blueprint *blueprint);
void trunk_name_layers(Blueprint *blueprint, const char *scope, Extent numbers);
void trunk_declare_norms(Blueprint *blueprint, const char *last_scope, const char *last_name);

/* The RMSNorm SCOPE.NAME on the way in, and an add on the way out. */
Residual *plain_residual_declare(Blueprint *blueprint, VectorRole role, const char *scope,
                                 const char *name);

/* ---- A gated residual of several streams, and the n-gram layers that add to it ---- */

int streams_read_count(const Config *config);

/* Gives the layers that the config lists their injectors. The blueprint has its `streams`. */
void ngram_declare_layers(const Config *config, Blueprint *blueprint);

/* All the residuals of a bare trunk, once it has its injectors. The last is under `scope`. */
void streams_declare(const Config *config, const char *scope, Blueprint *blueprint);

/* What a layer's first op on the streams must fold in. */
Fold streams_first_fold(const Blueprint *blueprint, const Layer *layer);

Streams streams_describe(const Pass *pass, Fold fold);

typedef enum {
    HYPER_EXIT_MEAN,
    HYPER_EXIT_LEARNED,
} HyperExit;

/* All the residuals of a bare trunk, as hyper-connections. The last is under `scope`. */
void hyper_declare(const Config *config, HyperExit exit, const char *scope, Blueprint *blueprint);

/* For after that last one: it gives the same again, without the norm. */
const Residual *hyper_declare_unnormed_exit(Blueprint *blueprint);

/* ---- Pieces of attention ---- */

typedef struct {
    const Vector *frequencies;
    int width;
    float scale;
    bool trailing;
    bool has_axes; /* these three as in Rope */
    int down_pairs;
    int across_pairs;
} RopeSettings;

/* What a kind of layer takes of a scaling that the config gives for all kinds. */
typedef enum {
    ROPE_SCALES,
    ROPE_SCALES_FREQUENCIES, /* and not the softmax, unless attention_factor says so */
    ROPE_IGNORES_SCALING,
} SharedScaling;

typedef struct {
    int head_width;
    /* The default for partial_rotary_factor in a family that has it, and axes for images too.
     * 0 in the others. */
    float rotary_share;
    float theta;         /* 0 for 10,000 */
    const char *scaling; /* NULL, or the JSON that stands for rope_parameters if there are none */
    /* Where kinds of layer differ: this kind's section of rope_parameters. If there is no such
     * section, the kind has its theta under a key of its own, and may share the scaling. */
    const char *kind;
    const char *theta_key;
    SharedScaling shared_scaling;
} RopeDefaults;

/* Raises the blueprint's max_positions if the scaling stretches the context. */
RopeSettings rope_read(const Config *config, RopeDefaults defaults, Blueprint *blueprint);

/* Gives it the axes of images. */
void rope_read_axes(const Config *config, RopeSettings *rope);

Rope rope_describe(const RopeSettings *settings);

/* Whoever has one declares its vectors. */
typedef struct {
    PoolShape shape;
    const Vector *gate_bias;
    const Vector *value_norm;
    const Vector *value_bias;
    const Vector *norm;
    size_t rows_offset;
    size_t ring_offset;
} PoolBlock;

const Vector *pool_declare_gate_bias(Blueprint *blueprint, const char *scope, const char *name,
                                     PoolShape shape);

/* Returns the bytes of its rows for each position. */
size_t pool_lay_out(PoolBlock *block, const Spread *spread, Format format, StateLayout layout);

Pooler pool_describe(const PoolBlock *block, const Pass *pass, Columns values, Columns gates);

typedef struct {
    int heads; /* 0 if attention reads every position */
    int width;
    int budget; /* in groups */
} IndexerSettings;

/* The indexer within one attention block. */
typedef struct {
    IndexerSettings settings;
    const Vector *query_norm;
    PoolBlock keys;
} IndexerBlock;

/* Qwen's, whose queries and key are one part of the attention's own matrix. */
IndexerSettings indexer_read(const Config *config, const RopeSettings *rope);
WeightPart indexer_part(const IndexerSettings *settings);
IndexerBlock indexer_declare(Blueprint *blueprint, const char *scope,
                             const IndexerSettings *settings);

/* That of GLM and DeepSeek, but for its budget. */
IndexerSettings weighted_indexer_read(const Config *config, int default_heads);

typedef struct {
    Columns queries;
    Columns weights;
    Columns keys;
    Columns gates;
} IndexerInputs;

void indexer_lay_out(IndexerBlock *block, const Spread *spread, StateLayout layout);
Indexer indexer_describe(const IndexerBlock *block, const Pass *pass, const IndexerInputs *inputs);

/* Returns the ring's offset. */
size_t window_lay_out(AttentionShape shape, int window, Format format, StateLayout layout);

const Vector *sinks_declare(Blueprint *blueprint, const char *scope, int heads, Extent own_heads);

typedef struct {
    int rank;
    const char *norm;
    Cut whole; /* of the middle */
    WeightPart queries;
    WeightPart index_queries; /* or zeroed */
} LowRankSpec;

typedef struct {
    const Weight *down;
    const Vector *norm;
    const Weight *up;
    int scratch_width;
} LowRank;

enum {
    LOW_RANK_INDEX_QUERIES = 1, /* the part of what low_rank_run() gives */
};

LowRank low_rank_declare(Blueprint *blueprint, const char *scope, const LowRankSpec *spec);
Projected low_rank_run(const LowRank *block, const Pass *pass, Input input, int taken);

/* ---- Grouped-query attention, over the whole context, a window, or what an indexer chooses ----
 */

typedef struct {
    AttentionShape shape;
    RopeSettings rope;
    bool biased;
    bool output_biased;
    bool gated;
    /* The family sets the rest. */
    bool head_norms;
    bool has_sinks;
    int window;        /* 0 for none */
    float value_scale; /* 0 for none */
    int fused_chunks;  /* not 0 if a checkpoint may have one qkv_proj: see WeightSpec */
    IndexerSettings indexer;
    bool sees_whole_run; /* as in AttentionOp */
    /* It holds k_proj and v_proj once more, for a context. Not with `fused_chunks` or an indexer.
     */
    bool copies_kv;
} AttentionSettings;

/* From num_attention_heads and so on, each after the prefix. The defaults are as below; v_head_dim
 * is read only if they have a value width. */
AttentionShape attention_read_shape(const Config *config, const char *prefix,
                                    AttentionShape defaults, const Blueprint *blueprint);

/* What layer_types says of a layer, or else `usually`. */
bool attention_slides(const Config *config, int layer, bool usually);

int attention_read_window(const Config *config, const char *key, int fallback);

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

/* ---- Attention over a latent: GLM's, and DeepSeek's with a pooled past ---- */

typedef struct {
    int heads;
    int width; /* of the latent */
    int key_width;
    int value_width;
    int query_rank;
    IndexerSettings indexer;
} LatentSettings;

LatentSettings latent_read(const Config *config);

Mixer *latent_declare(Blueprint *blueprint, const Layer *layer, const LatentSettings *settings);

typedef struct {
    int heads;
    int head_width;
    int query_rank;
    int groups; /* of heads, on the way out */
    int group_rank;
    int window;
    RopeSettings window_rope; /* of a layer that pools nothing */
    RopeSettings pooled_rope;
    IndexerSettings indexer;
    const Vector *query_norm;
    bool is_for_blocks; /* of drafts: their rows all see one another, and the window before them */
} CompressedSettings;

CompressedSettings compressed_read(const Config *config, Blueprint *blueprint);

/* How many positions a layer pools into a row, or 0. */
int compressed_read_ratio(const Config *config, int layer);

Mixer *compressed_declare(Blueprint *blueprint, const Layer *layer,
                          const CompressedSettings *settings, int ratio);

/* ---- The gated delta rule, and its mixture with attention ---- */

typedef struct {
    DeltaShape shape;
    GateKind gate_kind;
    float decay_floor;
} DeltaSettings;

/* Qwen's, with a decay for each head, and GLM's, with one for each channel. */
DeltaSettings delta_read(const Config *config);
DeltaSettings channel_delta_read(const Config *config);

Mixer *delta_declare(Blueprint *blueprint, const Layer *layer, const DeltaSettings *settings);

/* Gives each layer the delta rule or this attention, as the config says. */
void hybrid_declare_mixers(const Config *config, const AttentionSettings *attention,
                           Blueprint *blueprint);

/* The drafter of those hybrids, on a plain residual. The family gives its layer the blocks. */
Drafter *hybrid_new_drafter(const Blueprint *model);

/* ---- Feed-forwards: down(silu(gate(x)) * up(x)), as one MLP or as routed experts ---- */

typedef struct {
    int width;
    bool biased; /* the family sets these two */
    Activation activation;
} MlpSettings;

/* Refuses any activation but SiLU. */
void mlp_check_activation(const Config *config);

/* Of an Activation. */
float mlp_read_limit(const Config *config, float fallback);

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
    const char *width_key; /* NULL for moe_intermediate_size */
    const char *router;    /* its module; NULL for "gate" */
    bool biased;           /* the router and the experts, which are then stacked as gpt-oss's */
    /* With any score but a softmax, the choice has a bias and a shared expert has no gate. */
    ScoreKind score;
    float weight_scale;
    bool listed_by_token; /* the family sets these two */
    Activation activation;
} MoeSettings;

/* With a softmax, and with the other scores. */
MoeSettings moe_read(const Config *config, const MoeSettings *defaults);
MoeSettings scored_moe_read(const Config *config, const MoeSettings *defaults);

/* What mlp_layer_types says of a layer, or else `usually`. */
bool moe_is_in_layer(const Config *config, int layer, bool usually);

Ffn *moe_declare(Blueprint *blueprint, const Layer *layer, const MoeSettings *settings);
