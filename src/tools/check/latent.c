/* The cases of attention over a latent: in pages, or in a window beside pooled rows. */
#include <math.h>

#include "tools/check/contexts.h"
#include "tools/check/indexer.h"

/* The inputs: [queries], [latent | pooled values | pooled gates, or a second latent], and the
 * indexer's. */
enum {
    QUERIES,
    SHARED,
    INDEXED,
};

enum {
    QUERY_NORM,
    LATENT_NORM,
    FREQUENCIES,
    SINKS,
    POOLED_BIAS,
    POOLED_NORM,
    INDEX_BIAS,
    INDEX_NORM,
    INDEX_NORM_BIAS,
};

/* The shares of a page, and of a slot. */
enum {
    ROWS_LOG,
    INDEX_LOG,
};
enum {
    INDEX_RING,
    WINDOW_RING,
    POOLED_RING,
};

enum {
    ROPE_WIDTH = 64,
    REAL_WIDTH = 512, /* the only one that a GPU takes; narrower ones keep a CPU's cases quick */
};

#define SCORE_DEVIATION 1.5F
#define FP8_SCALE 0.006F /* the largest latents saturate */

/* With a window, a case is in DeepSeek's manner, and otherwise in GLM's. */
typedef struct {
    CheckSize size;
    int heads;
    int width;
    bool
        fp8; /* its latents are neither normed nor turned, or two right results could round apart */
    bool in_blocks; /* a run's rows see one another, and share their window */
    /* A second op, which only stores, then replaces the step's latents with others. */
    bool stored_again;
    const Contexts *contexts;
    int window;
    int ratio;
    int index_heads;
    int budget;
} LatentCase;

static const LatentCase cases[] = {
    {CHECK_SMALL, 2, 64, .contexts = &contexts_brief_turns, .index_heads = 3, .budget = 2},
    {CHECK_MEDIUM, 3, 128, .contexts = &contexts_turns, .index_heads = 8, .budget = 16,
     .fp8 = true},
    {CHECK_MEDIUM, 2, 64, .contexts = &contexts_edges, .window = 0},
    {CHECK_LARGE, 8, 512, .contexts = &contexts_long_turns, .index_heads = 32, .budget = 16},
    {CHECK_SMALL, 2, 64, .contexts = &contexts_brief_turns, .window = 5},
    {CHECK_SMALL, 2, 128, .contexts = &contexts_brief_turns, .window = 9, .ratio = 4,
     .index_heads = 3, .budget = 2},
    {CHECK_MEDIUM, 3, 64, .contexts = &contexts_turns, .window = 16, .ratio = 8},
    {CHECK_MEDIUM, 2, 128, .contexts = &contexts_long_turns, .window = 128, .ratio = 128},
    {CHECK_MEDIUM, 1, 64, .contexts = &contexts_hundreds, .window = 70, .ratio = 8},
    {CHECK_LARGE, 8, 512, .contexts = &contexts_long_turns, .window = 128, .ratio = 4,
     .index_heads = 64, .budget = 16},
    {CHECK_LARGE, 2, 512, .contexts = &contexts_thousands_in_turns, .window = 128, .ratio = 128},
    {CHECK_SMALL, 1, 512, .contexts = &contexts_brief_turns, .window = 9, .ratio = 4,
     .index_heads = 3, .budget = 2},
    {CHECK_MEDIUM, 3, 512, .contexts = &contexts_brief_turns, .index_heads = 6, .budget = 2},
    {CHECK_MEDIUM, 2, 512, .contexts = &contexts_turns, .window = 5},
    {CHECK_MEDIUM, 2, 512, .contexts = &contexts_blocks, .window = 21, .in_blocks = true},
    {CHECK_MEDIUM, 2, 512, .contexts = &contexts_brief_turns, .window = 20, .stored_again = true},
    {CHECK_MEDIUM, 1, 512, .contexts = &contexts_brief, .index_heads = 3, .budget = 2,
     .stored_again = true},
    {CHECK_LARGE, 2, 512, .contexts = &contexts_turns, .window = 16, .ratio = 2},
    {CHECK_LARGE, 3, 512, .contexts = &contexts_turns, .index_heads = 8, .budget = 16, .fp8 = true},
    {CHECK_LARGE, 2, 512, .contexts = &contexts_turns, .window = 40, .ratio = 4, .index_heads = 40,
     .budget = 8, .fp8 = true},
    {CHECK_LARGE, 20, 512, .contexts = &contexts_crowd, .window = 200},
    {CHECK_LARGE, 2, 512, .contexts = &contexts_hundreds, .index_heads = 2, .budget = 512},
    {CHECK_HUGE, 2, 512, .contexts = &contexts_thousands},
    {CHECK_HUGE, 2, 512, .contexts = &contexts_thousands, .index_heads = 32, .budget = 4},
    {CHECK_HUGE, 64, 512, .contexts = &contexts_long_turns, .index_heads = 32, .budget = 16},
    {CHECK_HUGE, 64, 512, .contexts = &contexts_crowd, .window = 128, .ratio = 4, .index_heads = 64,
     .budget = 16},
    {CHECK_HUGE, 80, 512, .contexts = &contexts_long_turns, .window = 128, .ratio = 128,
     .fp8 = true},
};

static bool describe(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(cases)) {
        return false;
    }
    const LatentCase *recipe = &cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    trial->lacks_gpu_kernels = recipe->width != REAL_WIDTH;
    buffer_printf(&trial->name, "latent of %d, %d heads", recipe->width, recipe->heads);
    if (recipe->window > 0) {
        buffer_printf(&trial->name, ", window %d", recipe->window);
    }
    if (recipe->ratio > 0) {
        buffer_printf(&trial->name, ", pools of %d", recipe->ratio);
    }
    if (recipe->index_heads > 0) {
        buffer_printf(&trial->name, ", top %d by %d", recipe->budget, recipe->index_heads);
    }
    buffer_printf(&trial->name, "%s%s, %s", recipe->fp8 ? ", fp8" : "",
                  recipe->stored_again ? ", stored again" : "", recipe->contexts->name);
    return true;
}

static AttentionShape shape_of(const LatentCase *recipe)
{
    return (AttentionShape){recipe->heads, 1, .head_width = recipe->width};
}

static CacheScales scales_of(const LatentCase *recipe)
{
    return recipe->fp8 ? (CacheScales){FP8_SCALE, 1.0F} : (CacheScales){0};
}

static PoolShape pooled_shape(const LatentCase *recipe)
{
    return (PoolShape){recipe->ratio, recipe->width, true, recipe->ratio == INDEX_GROUP};
}

/* All but what lies in rows, pages and slots. `vectors` may be on the host or on a device. */
static AttentionOp describe_op(const LatentCase *recipe, float *const *vectors)
{
    bool has_window = recipe->window > 0;
    Norm index_norm = {vectors[INDEX_NORM], TRIAL_EPSILON};
    Pooler keys = {
        .shape = {INDEX_GROUP, INDEXER_WIDTH, .gated = true, .overlaps = has_window},
        .gate_bias = vectors[INDEX_BIAS],
        .value_norm = {has_window ? (Norm){0} : index_norm, vectors[INDEX_NORM_BIAS]},
        .norm = has_window ? index_norm : (Norm){0},
    };
    return (AttentionOp){
        .shape = shape_of(recipe),
        .indexer = {.heads = recipe->index_heads, .budget = recipe->budget, .keys = keys},
        .query_norm = {vectors[QUERY_NORM], TRIAL_EPSILON},
        .key_norm = {vectors[LATENT_NORM], TRIAL_EPSILON},
        .rope = {vectors[FREQUENCIES], has_window ? ROPE_WIDTH : 0, 1.0F, .trailing = true},
        .softmax_scale = SCORE_DEVIATION / sqrtf((float)recipe->width),
        .sinks = vectors[SINKS],
        .window = recipe->window,
        .pooled = {pooled_shape(recipe), .gate_bias = vectors[POOLED_BIAS],
                   .norm = {vectors[POOLED_NORM], TRIAL_EPSILON}},
        .cache_scales = scales_of(recipe),
        .sees_whole_run = recipe->in_blocks,
        .shares_window = recipe->in_blocks,
    };
}

static AttentionOp make_op(const Operands *operands)
{
    const LatentCase *recipe = operands->trial->recipe;
    AttentionOp op = describe_op(recipe, operands->vectors);
    Rows shared = operands->inputs[SHARED];
    op.qkv = operands->inputs[QUERIES];
    op.latents = trial_columns(shared, 0);
    op.cache = operands->logs[ROWS_LOG];
    op.window_ring = operands->states[WINDOW_RING];
    op.output = operands->outputs[0];
    if (recipe->ratio > 0) {
        op.pooled.values = trial_columns(shared, recipe->width);
        op.pooled.gates = trial_columns(shared, recipe->width + pool_source_width(op.pooled.shape));
        op.pooled.rows = operands->logs[ROWS_LOG];
        op.pooled.ring = operands->states[POOLED_RING];
    }
    if (recipe->index_heads > 0) {
        indexer_place(&op.indexer, operands->inputs[INDEXED], 0);
        op.indexer.keys.rows = operands->logs[INDEX_LOG];
        op.indexer.keys.ring = operands->states[INDEX_RING];
    }
    return op;
}

static void run(Device *device, const void *operands)
{
    const LatentCase *recipe = ((const Operands *)operands)->trial->recipe;
    AttentionOp op = make_op(operands);
    device->ops->attention(device, &op);
    if (recipe->stored_again) {
        op.latents = trial_columns(((const Operands *)operands)->inputs[SHARED], recipe->width);
        op.stores_only = true;
        device->ops->attention(device, &op);
    }
}

/* With no query heads, the reference only keeps the state. */
static void run_skipped(Device *device, const void *operands)
{
    AttentionOp op = make_op(operands);
    op.shape.heads = 0;
    device->ops->attention(device, &op);
}

static StateSizes state_sizes(const Trial *trial, const Device *device)
{
    const LatentCase *recipe = trial->recipe;
    float *const no_vectors[TRIAL_MAX_VECTORS] = {0};
    AttentionOp op = describe_op(recipe, no_vectors);
    Format format = attention_cache_format(device, op.cache_scales);
    StateSizes sizes = {0};
    if (recipe->window > 0) {
        sizes.slot[WINDOW_RING] = window_bytes(op.shape, op.window, format);
    } else {
        sizes.page[ROWS_LOG] = attention_page_bytes(op.shape, format);
    }
    if (recipe->ratio > 0) {
        sizes.page[ROWS_LOG] = pool_page_bytes(op.pooled.shape, format);
        sizes.slot[POOLED_RING] = pool_ring_bytes(op.pooled.shape, device->activation_format);
    }
    if (recipe->index_heads > 0) {
        sizes.page[INDEX_LOG] = pool_page_bytes(op.indexer.keys.shape, device->cache_format);
        sizes.slot[INDEX_RING] = pool_ring_bytes(op.indexer.keys.shape, device->activation_format);
    }
    return sizes;
}

static void make_vectors(Trial *trial, const LatentCase *recipe)
{
    TrialVector *vectors = trial->vectors;
    if (!recipe->fp8) {
        vectors[LATENT_NORM] = trial_norm(trial, recipe->width);
    }
    if (recipe->window > 0) {
        vectors[QUERY_NORM] = trial_norm(trial, recipe->width);
        vectors[FREQUENCIES] = trial_frequencies(trial, ROPE_WIDTH);
        vectors[SINKS] = trial_sinks(trial, recipe->heads);
    }
    if (recipe->window > 0 && recipe->fp8) {
        memset(vectors[FREQUENCIES].values, 0, vectors[FREQUENCIES].count * sizeof(float));
    }
    if (recipe->ratio > 0) {
        int count = recipe->ratio * pool_source_width(pooled_shape(recipe));
        vectors[POOLED_BIAS] = trial_vector(trial, count, 0.0F, 2.0F);
        vectors[POOLED_NORM] = trial_norm(trial, recipe->width);
    }
    if (recipe->index_heads > 0) {
        vectors[INDEX_BIAS] = trial_vector(trial, 2 * INDEX_GROUP * INDEXER_WIDTH, 0.0F, 2.0F);
        vectors[INDEX_NORM] = trial_norm(trial, INDEXER_WIDTH);
        vectors[INDEX_NORM_BIAS] = trial_vector(trial, INDEXER_WIDTH, 0.0F, 0.5F);
    }
}

static void build(Trial *trial)
{
    const LatentCase *recipe = trial->recipe;
    trial_set_contexts(trial, recipe->contexts);
    trial_skip_prompt_rows(trial, recipe->contexts);
    make_vectors(trial, recipe);
    float *vectors[TRIAL_MAX_VECTORS];
    for (int i = 0; i < TRIAL_MAX_VECTORS; i++) {
        vectors[i] = trial->vectors[i].values;
    }
    AttentionOp op = describe_op(recipe, vectors);

    int pooled_columns = recipe->ratio > 0 ? 2 * pool_source_width(op.pooled.shape) : 0;
    trial->inputs[QUERIES].width = recipe->heads * recipe->width;
    trial->inputs[SHARED].width = recipe->width * (recipe->stored_again ? 2 : 1) + pooled_columns;
    trial->outputs[0].width = trial->inputs[QUERIES].width;
    trial_fill_rows(trial, &trial->inputs[QUERIES], 1.0F);
    trial_fill_rows(trial, &trial->inputs[SHARED], 1.0F);
    if (recipe->index_heads > 0) {
        trial->inputs[INDEXED].width = indexer_columns(&op.indexer);
        trial_poison_rows(trial, &trial->inputs[INDEXED]);
        indexer_fill(trial, &(IndexerInputs){op.indexer, op.rope, .rows = &trial->inputs[INDEXED]});
    }

    trial->state_sizes = state_sizes;
    trial->run = run;
    trial->run_skipped = run_skipped;
    trial->fixed_run = recipe->in_blocks || recipe->stored_again ? CONTEXTS_BLOCK_ROWS : 0;
    trial->overwrites_input = true;
    trial->tolerance = (Tolerance){.float32 = 2e-5, .rounded = 4e-2};
}

const Suite latent_suite = {describe, build};
