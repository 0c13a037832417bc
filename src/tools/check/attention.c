/* The cases of the attention op, with and without an indexer. */
#include <math.h>

#include "tools/check/contexts.h"
#include "tools/check/indexer.h"

enum {
    QUERY_NORM = 0,
    KEY_NORM = 1,
    FREQUENCIES = 2,
    INDEX_QUERY_NORM = 3,
    INDEX_KEY_NORM = 4,
    SINK_SCORES = 5,
    FOREIGN_COLUMNS = 16, /* after the values of a gated case */
    EDGE_OCTAVES = 5,     /* edges at multiples of 64, 128 and so on */
};

#define VALUE_SCALE 0.707F
#define PARTIAL_ROPE_SCALE 1.15F
/* Scores this far apart let a few positions decide a row, so that losing one of them shows. */
#define SCORE_DEVIATION 1.5F
/* In deviations, give or take one: the score of the key that a query leans towards. */
#define LEAN 4.0F

typedef enum {
    NORMED = 1 << 0,
    GATED = 1 << 1,
    APART = 1 << 2, /* the indexer's columns are in rows of their own */
    /* Its keys are neither normed nor turned, or two right results could round apart. */
    FP8 = 1 << 3,
    SINKS = 1 << 4,
    SCALED = 1 << 5, /* values */
    WHOLE_RUN = 1 << 6,
    SHARED_WINDOW = 1 << 7,
    /* A second op, which only stores, then replaces the step's keys and values with others. */
    STORED_AGAIN = 1 << 8,
    AXES = 1 << 9,
} Feature;

static const char *const feature_names[] = {"norms",        "gates",  "apart",     "fp8",
                                            "sinks",        "scaled", "whole run", "shared window",
                                            "stored again", "axes"};

typedef struct {
    CheckSize size;
    AttentionShape shape;
    unsigned features;
    int rope_width;
    int window;
    const Contexts *contexts;
    int index_heads;
    int budget;
} AttentionCase;

static const AttentionCase dense_cases[] = {
    {CHECK_SMALL, {2, 2, 64, 64}, 0, 64, .contexts = &contexts_brief},
    {CHECK_SMALL, {3, 1, 128, 128}, NORMED, 64, .contexts = &contexts_brief},
    {CHECK_MEDIUM, {2, 2, 128, 128}, NORMED, 128, .contexts = &contexts_edges},
    {CHECK_MEDIUM, {4, 2, 128, 128}, NORMED, 128, .contexts = &contexts_edges},
    {CHECK_MEDIUM, {9, 3, 64, 64}, 0, 64, .contexts = &contexts_edges},
    {CHECK_MEDIUM, {8, 1, 128, 128}, 0, 32, .contexts = &contexts_edges},
    {CHECK_MEDIUM, {16, 1, 64, 64}, NORMED, 32, .contexts = &contexts_edges},
    {CHECK_MEDIUM, {8, 2, 64, 64}, NORMED, 64, .contexts = &contexts_crowd},
    {CHECK_MEDIUM, {3, 1, 64, 64}, 0, 64, .contexts = &contexts_hundreds},
    {CHECK_MEDIUM, {1, 1, 64, 64}, NORMED, 64, .contexts = &contexts_thousands},
    {CHECK_LARGE, {16, 2, 128, 128}, NORMED, 128, .contexts = &contexts_hundreds},
    {CHECK_LARGE, {2, 1, 128, 128}, NORMED, 128, .contexts = &contexts_thousands},
    {CHECK_LARGE, {1, 1, 64, 64}, 0, 64, .contexts = &contexts_one_longest},
    {CHECK_HUGE, {32, 4, 128, 128}, NORMED, 128, .contexts = &contexts_crowd},
    {CHECK_HUGE, {16, 1, 128, 128}, 0, 128, .contexts = &contexts_thousands},
    {CHECK_HUGE, {6, 2, 64, 64}, 0, 64, .contexts = &contexts_longer},
    {CHECK_HUGE, {8, 1, 128, 128}, NORMED, 128, .contexts = &contexts_longest},
    {CHECK_SMALL, {2, 1, 64, 64}, GATED, 32, .contexts = &contexts_brief_turns},
    {CHECK_MEDIUM, {4, 2, 128, 128}, NORMED, 128, .contexts = &contexts_turns},
    {CHECK_MEDIUM, {8, 1, 256, 256}, NORMED | GATED, 64, .contexts = &contexts_brief_turns},
    {CHECK_LARGE, {12, 1, 256, 256}, NORMED | GATED, 64, .contexts = &contexts_turns},
    {CHECK_HUGE, {16, 2, 256, 256}, NORMED | GATED, 64, .contexts = &contexts_edges},
    {CHECK_HUGE, {24, 2, 256, 256}, NORMED | GATED, 64, .contexts = &contexts_long_turns},
    {CHECK_HUGE, {4, 1, 256, 256}, GATED, 64, .contexts = &contexts_thousands_in_turns},
    {CHECK_HUGE, {3, 3, 256, 256}, 0, 256, .contexts = &contexts_crowd},
    {CHECK_SMALL, {2, 1, 64, 64}, FP8, 64, .contexts = &contexts_brief_turns},
    {CHECK_MEDIUM, {4, 2, 128, 128}, FP8 | GATED, 128, .contexts = &contexts_edges},
    {CHECK_HUGE, {3, 1, 128, 128}, FP8, 128, .contexts = &contexts_longer},
    {CHECK_HUGE, {12, 1, 256, 256}, FP8 | GATED, 64, .contexts = &contexts_long_turns},
    {CHECK_SMALL, {2, 1, 64, 64}, SINKS, 64, .contexts = &contexts_brief_turns, .window = 7},
    {CHECK_MEDIUM, {8, 2, 64, 64}, SINKS, 64, .contexts = &contexts_edges},
    {CHECK_MEDIUM, {2, 2, 64, 64}, NORMED, 32, .contexts = &contexts_turns, .window = 1},
    {CHECK_MEDIUM, {8, 1, 64, 64}, SINKS, 64, .contexts = &contexts_long_turns, .window = 128},
    {CHECK_MEDIUM, {4, 2, 192, 128}, SCALED, 64, .contexts = &contexts_edges},
    {CHECK_MEDIUM, {4, 2, 192, 128}, SINKS | FP8, 64, .contexts = &contexts_turns, .window = 20},
    {CHECK_LARGE,
     {16, 2, 192, 128},
     SINKS | SCALED,
     64,
     .contexts = &contexts_hundreds,
     .window = 128},
    {CHECK_LARGE, {64, 8, 64, 64}, SINKS, 64, .contexts = &contexts_long_turns, .window = 128},
    {CHECK_LARGE, {64, 4, 192, 128}, SCALED, 64, .contexts = &contexts_long_turns},
    {CHECK_LARGE, {3, 1, 192, 128}, SCALED | FP8, 64, .contexts = &contexts_hundreds},
    {CHECK_LARGE, {2, 1, 192, 128}, NORMED | GATED, 64, .contexts = &contexts_thousands},
    {CHECK_LARGE, {4, 2, 64, 64}, SINKS | FP8, 64, .contexts = &contexts_crowd, .window = 128},
    {CHECK_LARGE, {3, 1, 128, 128}, SINKS, 128, .contexts = &contexts_hundreds, .window = 300},
    {CHECK_LARGE, {2, 1, 256, 256}, GATED, 64, .contexts = &contexts_long_turns, .window = 200},
    {CHECK_SMALL, {2, 1, 64, 64}, WHOLE_RUN, 64, .contexts = &contexts_blocks},
    {CHECK_MEDIUM,
     {4, 2, 128, 128},
     NORMED | WHOLE_RUN,
     128,
     .contexts = &contexts_blocks,
     .window = 5},
    {CHECK_MEDIUM,
     {4, 2, 128, 128},
     FP8 | SINKS | WHOLE_RUN | SHARED_WINDOW,
     64,
     .contexts = &contexts_blocks,
     .window = 128},
    {CHECK_MEDIUM, {2, 1, 64, 64}, SHARED_WINDOW, 64, .contexts = &contexts_blocks, .window = 3},
    {CHECK_SMALL, {2, 1, 64, 64}, STORED_AGAIN, 64, .contexts = &contexts_brief},
    {CHECK_MEDIUM,
     {4, 2, 128, 128},
     NORMED | SCALED | STORED_AGAIN,
     128,
     .contexts = &contexts_turns,
     .window = 20},
    {CHECK_SMALL, {2, 1, 64, 64}, AXES, 32, .contexts = &contexts_brief_turns},
    {CHECK_LARGE, {8, 1, 256, 256}, NORMED | GATED | AXES, 64, .contexts = &contexts_turns},
};

static const AttentionCase sparse_cases[] = {
    {CHECK_SMALL, {2, 1, 64, 64}, GATED, 32, .contexts = &contexts_brief_turns, 4, .budget = 2},
    {CHECK_MEDIUM, {4, 2, 64, 64}, NORMED | APART, 64, .contexts = &contexts_turns, 1, .budget = 2},
    {CHECK_MEDIUM, {3, 1, 128, 128}, GATED, 64, .contexts = &contexts_turns, 4, .budget = 16},
    {CHECK_MEDIUM, {4, 1, 64, 64}, APART, 32, .contexts = &contexts_long_turns, 1, .budget = 16},
    {CHECK_LARGE,
     {12, 1, 256, 256},
     NORMED | GATED,
     64,
     .contexts = &contexts_brief_turns,
     4,
     .budget = 2},
    {CHECK_LARGE,
     {2, 1, 64, 64},
     0,
     64,
     .contexts = &contexts_thousands_in_turns,
     4,
     .budget = 512},
    {CHECK_HUGE,
     {24, 2, 256, 256},
     NORMED | GATED,
     64,
     .contexts = &contexts_long_turns,
     4,
     .budget = 16},
    {CHECK_HUGE,
     {8, 1, 256, 256},
     NORMED | GATED,
     64,
     .contexts = &contexts_thousands_in_turns,
     4,
     .budget = 512},
    {CHECK_HUGE, {4, 2, 128, 128}, NORMED, 64, .contexts = &contexts_thousands, 1, .budget = 512},
    {CHECK_HUGE,
     {16, 1, 128, 128},
     GATED | APART,
     64,
     .contexts = &contexts_crowd,
     2,
     .budget = 16},
    {CHECK_HUGE, {4, 1, 64, 64}, GATED, 64, .contexts = &contexts_one_longest, 4, .budget = 512},
    {CHECK_HUGE, {4, 1, 64, 64}, 0, 32, .contexts = &contexts_one_longest, 3, .budget = 16},
    {CHECK_MEDIUM, {4, 2, 64, 64}, FP8, 64, .contexts = &contexts_turns, 2, .budget = 16},
    {CHECK_HUGE, {3, 1, 128, 128}, FP8, 128, .contexts = &contexts_turns, 4, .budget = 16},
    {CHECK_HUGE,
     {4, 2, 256, 256},
     FP8 | GATED,
     64,
     .contexts = &contexts_long_turns,
     4,
     .budget = 80},
    {CHECK_MEDIUM,
     {2, 1, 64, 64},
     SINKS | STORED_AGAIN,
     64,
     .contexts = &contexts_edges,
     2,
     .budget = 2},
    {CHECK_MEDIUM, {3, 1, 64, 64}, GATED | AXES, 64, .contexts = &contexts_turns, 4, .budget = 2},
};

static bool describe(Trial *trial, const AttentionCase *recipe)
{
    AttentionShape shape = recipe->shape;
    trial->recipe = recipe;
    trial->size = recipe->size;
    if (recipe->index_heads > 0) {
        buffer_printf(&trial->name, "sparse top %d by %d, %d/%d heads of %d", recipe->budget,
                      recipe->index_heads, shape.heads, shape.kv_heads, shape.head_width);
    } else {
        buffer_printf(&trial->name, "attention %d/%d heads of %d, rope %d", shape.heads,
                      shape.kv_heads, shape.head_width, recipe->rope_width);
    }
    if (shape.value_width != shape.head_width) {
        buffer_printf(&trial->name, ", values %d", shape.value_width);
    }
    if (recipe->window > 0) {
        buffer_printf(&trial->name, ", window %d", recipe->window);
    }
    trial_name_features(trial, recipe->features, feature_names);
    buffer_printf(&trial->name, ", %s", recipe->contexts->name);
    return true;
}

static bool describe_dense(Trial *trial, int index)
{
    return index < (int)COUNT_OF(dense_cases) && describe(trial, &dense_cases[index]);
}

static bool describe_sparse(Trial *trial, int index)
{
    return index < (int)COUNT_OF(sparse_cases) && describe(trial, &sparse_cases[index]);
}

/* The op */

/* The keys start where a query head past the last would. */
static int query_column(const AttentionCase *recipe, int head)
{
    return head * recipe->shape.head_width * (recipe->features & GATED ? 2 : 1);
}

static int qkv_width(const AttentionCase *recipe)
{
    AttentionShape shape = recipe->shape;
    return query_column(recipe, shape.heads) + attention_cached_width(shape) +
           (recipe->features & GATED ? FOREIGN_COLUMNS : 0);
}

static Rope make_rope(const AttentionCase *recipe, const float *frequencies)
{
    bool scaled = recipe->rope_width < recipe->shape.head_width && !(recipe->features & FP8);
    return (Rope){
        .frequencies = frequencies,
        .width = recipe->rope_width,
        .scale = scaled ? PARTIAL_ROPE_SCALE : 1.0F,
        .has_axes = recipe->features & AXES,
        .down_pairs = recipe->rope_width / 8,
        .across_pairs = recipe->rope_width / 16,
    };
}

/* The largest keys saturate, and the smallest values are subnormal. */
static CacheScales cache_scales(const AttentionCase *recipe)
{
    return recipe->features & FP8 ? (CacheScales){.key = 0.0035F, .value = 3.0F} : (CacheScales){0};
}

static Indexer make_indexer(const AttentionCase *recipe, const float *query_norm,
                            const float *key_norm)
{
    return (Indexer){
        .heads = recipe->index_heads,
        .budget = recipe->budget,
        .query_norm = {query_norm, TRIAL_EPSILON},
        .keys = {{INDEX_GROUP, .width = INDEXER_WIDTH}, .norm = {key_norm, TRIAL_EPSILON}},
    };
}

static AttentionOp make_op(const Operands *operands)
{
    const AttentionCase *recipe = operands->trial->recipe;
    AttentionOp op = {
        .shape = recipe->shape,
        .qkv = operands->inputs[0],
        .gated = recipe->features & GATED,
        .query_norm = trial_norm_of(operands, QUERY_NORM),
        .key_norm = trial_norm_of(operands, KEY_NORM),
        .rope = make_rope(recipe, operands->vectors[FREQUENCIES]),
        .softmax_scale = SCORE_DEVIATION / sqrtf((float)recipe->shape.head_width),
        .value_scale = recipe->features & SCALED ? VALUE_SCALE : 0.0F,
        .sinks = operands->vectors[SINK_SCORES],
        .cache = operands->logs[0],
        .window = recipe->window,
        .window_ring = operands->states[0],
        .cache_scales = cache_scales(recipe),
        .output = operands->outputs[0],
        .sees_whole_run = recipe->features & WHOLE_RUN,
        .shares_window = recipe->features & SHARED_WINDOW,
    };
    if (recipe->index_heads > 0) {
        bool apart = recipe->features & APART;
        op.indexer = make_indexer(recipe, operands->vectors[INDEX_QUERY_NORM],
                                  operands->vectors[INDEX_KEY_NORM]);
        indexer_place(&op.indexer, operands->inputs[apart ? 1 : 0], apart ? 0 : qkv_width(recipe));
        op.indexer.keys.rows = operands->logs[1];
        op.indexer.keys.ring = operands->states[0];
    }
    return op;
}

static void run(Device *device, const void *operands)
{
    const AttentionCase *recipe = ((const Operands *)operands)->trial->recipe;
    AttentionOp op = make_op(operands);
    device->ops->attention(device, &op);
    if (recipe->features & STORED_AGAIN) {
        op.qkv = ((const Operands *)operands)->inputs[1];
        op.stores_only = true;
        device->ops->attention(device, &op);
    }
}

/* With no query heads, the reference only fills the cache, in time linear in the context. */
static void run_skipped(Device *device, const void *operands)
{
    const AttentionCase *recipe = ((const Operands *)operands)->trial->recipe;
    AttentionOp op = make_op(operands);
    op.qkv.data = (float *)op.qkv.data + query_column(recipe, op.shape.heads);
    op.shape.heads = 0;
    device->ops->attention(device, &op);
}

static StateSizes state_sizes(const Trial *trial, const Device *device)
{
    const AttentionCase *recipe = trial->recipe;
    Format format = attention_cache_format(device, cache_scales(recipe));
    if (recipe->window > 0) {
        return (StateSizes){.slot = {window_bytes(recipe->shape, recipe->window, format)}};
    }
    StateSizes sizes = {.page = {attention_page_bytes(recipe->shape, format)}};
    if (recipe->index_heads > 0) {
        PoolShape keys = make_indexer(recipe, NULL, NULL).keys.shape;
        sizes.page[1] = pool_page_bytes(keys, device->cache_format);
        sizes.slot[0] = pool_ring_bytes(keys, device->activation_format);
    }
    return sizes;
}

/* Its inputs */

/* Where a kernel is likeliest to lose a position: the row's own, or one beside the edge of a page
 * or of a split. */
static int choose_edge(Random *random, int position)
{
    int unit = PAGE_TOKENS << random_below(random, EDGE_OCTAVES);
    if (position < unit || random_below(random, 4) == 0) {
        return position;
    }
    int edge = unit * (1 + (int)random_below(random, position / unit));
    return edge - (int)random_below(random, 2);
}

/* Adds some of the key that lies `distance` rows back, turned so that RoPE aligns the two. */
static void lean_query(Trial *trial, float *query, const float *key, int distance)
{
    int width = ((const AttentionCase *)trial->recipe)->shape.head_width;
    TrialVector frequencies = trial->vectors[FREQUENCIES];
    int half = frequencies.count;
    float lean = (LEAN + random_signed(&trial->random)) / sqrtf((float)width);
    for (int i = 0; i < width; i++) {
        float turned = key[i];
        if (i < 2 * half) {
            float angle = (float)distance * frequencies.values[i % half];
            turned =
                key[i] * cosf(angle) + (i < half ? key[i + half] : -key[i - half]) * sinf(angle);
        }
        query[i] = trial_round(query[i] + lean * turned);
    }
}

/* With an indexer, a group is likeliest to be misplaced if it is next to the cut. */
static int choose_target(Random *random, int position, Cut cut, int head)
{
    int group = (position + head) % 2 == 0 ? cut.last_in : cut.first_out;
    if (group == CUT_NONE || random_below(random, 4) == 0) {
        return choose_edge(random, position);
    }
    return group * INDEX_GROUP + (int)random_below(random, INDEX_GROUP);
}

/* One position hardly counts in a long context, and could be lost unseen. So most queries lean
 * towards one. `cuts` is NULL without an indexer. */
static void lean_queries(Trial *trial, const TrialSequence *sequence, const Cut *cuts)
{
    const AttentionCase *recipe = trial->recipe;
    AttentionShape shape = recipe->shape;
    for (int position = 0; position < sequence->length; position++) {
        int row = sequence->first_row + position;
        Cut cut = cuts ? cuts[row] : (Cut){CUT_NONE, CUT_NONE};
        for (int head = 0; !trial->rows[row].skipped && head < shape.heads; head++) {
            int target = choose_target(&trial->random, position, cut, head);
            if (recipe->window > 0 && position >= recipe->window && target != position) {
                target = position - recipe->window + (position + head) % 2; /* just out, or in */
            }
            float *query = trial_row(&trial->inputs[0], row) + query_column(recipe, head);
            const float *keys = trial_row(&trial->inputs[0], sequence->first_row + target) +
                                query_column(recipe, shape.heads);
            int key_head = head / (shape.heads / shape.kv_heads);
            if (random_below(&trial->random, 4) != 0) {
                lean_query(trial, query, keys + key_head * shape.head_width, position - target);
            }
        }
    }
}

static void fill_qkv(Trial *trial, const AttentionCase *recipe)
{
    AttentionShape shape = recipe->shape;
    /* With norms, heads are so small that epsilon counts. */
    trial_fill_rows(trial, &trial->inputs[0], recipe->features & NORMED ? 0.01F : 1.0F);
    for (int row = 0; (recipe->features & GATED) && row < trial->row_count; row++) {
        float *qkv = trial_row(&trial->inputs[0], row);
        for (int head = 0; head < shape.heads; head++) {
            float *gates = qkv + query_column(recipe, head) + shape.head_width;
            trial_fill(trial, gates, shape.head_width, 1.0F);
        }
        memset(qkv + qkv_width(recipe) - FOREIGN_COLUMNS, TRIAL_POISON,
               FOREIGN_COLUMNS * sizeof *qkv);
    }
}

static const Cut *fill_indexer(Trial *trial, const AttentionCase *recipe)
{
    bool apart = recipe->features & APART;
    if (apart) {
        trial_poison_rows(trial, &trial->inputs[1]);
    }
    trial->vectors[INDEX_QUERY_NORM] = trial_norm(trial, INDEXER_WIDTH);
    trial->vectors[INDEX_KEY_NORM] = trial_norm(trial, INDEXER_WIDTH);
    IndexerInputs inputs = {
        .indexer = make_indexer(recipe, trial->vectors[INDEX_QUERY_NORM].values,
                                trial->vectors[INDEX_KEY_NORM].values),
        .rows = &trial->inputs[apart ? 1 : 0],
        .first_column = apart ? 0 : qkv_width(recipe),
        .rope = make_rope(recipe, trial->vectors[FREQUENCIES].values),
    };
    return indexer_fill(trial, &inputs);
}

static void build(Trial *trial)
{
    const AttentionCase *recipe = trial->recipe;
    AttentionShape shape = recipe->shape;
    trial_set_contexts(trial, recipe->contexts);
    trial_skip_prompt_rows(trial, recipe->contexts);
    if (recipe->features & AXES) {
        trial_give_drifts(trial);
    }

    trial->inputs[0].width = qkv_width(recipe);
    if (recipe->index_heads > 0) {
        trial->inputs[recipe->features & APART ? 1 : 0].width +=
            (recipe->index_heads + 1) * INDEXER_WIDTH;
    }
    trial->outputs[0].width = shape.heads * shape.value_width;
    fill_qkv(trial, recipe);
    if (recipe->features & STORED_AGAIN) {
        trial->inputs[1].width = qkv_width(recipe);
        trial_fill_rows(trial, &trial->inputs[1], recipe->features & NORMED ? 0.01F : 1.0F);
    }
    if (recipe->features & (WHOLE_RUN | SHARED_WINDOW | STORED_AGAIN)) {
        trial->fixed_run = CONTEXTS_BLOCK_ROWS;
    }
    if (recipe->features & NORMED) {
        trial->vectors[QUERY_NORM] = trial_norm(trial, shape.head_width);
        trial->vectors[KEY_NORM] = trial_norm(trial, shape.head_width);
    }
    TrialVector frequencies = trial_frequencies(trial, recipe->rope_width);
    if (recipe->features & FP8) {
        memset(frequencies.values, 0, frequencies.count * sizeof *frequencies.values);
    }
    trial->vectors[FREQUENCIES] = frequencies;
    if (recipe->features & SINKS) {
        trial->vectors[SINK_SCORES] = trial_sinks(trial, shape.heads);
    }
    const Cut *cuts = recipe->index_heads > 0 ? fill_indexer(trial, recipe) : NULL;
    for (int i = 0; i < trial->sequence_count; i++) {
        lean_queries(trial, &trial->sequences[i], cuts);
    }

    trial->state_sizes = state_sizes;
    trial->run = run;
    trial->run_skipped = run_skipped;
    trial->overwrites_input = true;
    trial->tolerance = (Tolerance){.float32 = 2e-5, .rounded = 4e-2};
}

const Suite attention_suite = {describe_dense, build};
const Suite sparse_suite = {describe_sparse, build};
