/* A row's queries are drawn again until its cut is clear. Deep in a crowd of scores it never would
 * be, so under a large budget only a few groups more than that contend: they lean the way that
 * queries do, and the others lean away and tie at 0. */
#include "tools/check/indexer.h"

#include <stdlib.h>

#include "kernels/reference/reference.h"

enum {
    LARGEST_OPEN_BUDGET = 16, /* up to this, all groups contend */
    SPARE_CONTENDERS = 16,
    CONTENDERS_BY_PERCENT = 92, /* of a sequence's length, they have all come */
    SILENT_ROW_ODDS = 16,       /* its queries are zeros, so every group ties */
    MAX_DRAWS = 10000,
};

/* Four deviations of what rounding both sides to BF16 does to one head's product. */
#define PRODUCT_ERROR 0.2

/* A group's score, and how far rounding may move it. */
typedef struct {
    int group;
    double score;
    double error;
} Standing;

typedef struct {
    Trial *trial;
    const IndexerInputs *inputs;
    const TrialSequence *sequence;
    float (*keys)[INDEXER_WIDTH]; /* of its groups, as stored */
    Standing *standings;
} Author;

static int first_key_column(const Indexer *indexer)
{
    return indexer->heads * INDEXER_WIDTH;
}

static int first_weight_column(const Indexer *indexer)
{
    return first_key_column(indexer) + pool_ring_width(indexer->keys.shape);
}

int indexer_columns(const Indexer *indexer)
{
    return first_weight_column(indexer) +
           (indexer->keys.shape.gated ? ROUND_UP(indexer->heads, MATRIX_ROW_UNIT) : 0);
}

void indexer_place(Indexer *indexer, Rows rows, int first_column)
{
    int keys = first_column + first_key_column(indexer);
    indexer->queries = trial_columns(rows, first_column);
    indexer->keys.values = trial_columns(rows, keys);
    if (indexer->keys.shape.gated) {
        indexer->keys.gates = trial_columns(rows, keys + pool_source_width(indexer->keys.shape));
        indexer->weights = trial_columns(rows, first_column + first_weight_column(indexer));
    }
}

static float *columns_at(const Author *author, int position, int column)
{
    const IndexerInputs *inputs = author->inputs;
    return trial_row(inputs->rows, author->sequence->first_row + position) + inputs->first_column +
           column;
}

/* NULL if it has none. */
static float *weights_at(const Author *author, int position)
{
    const Indexer *indexer = &author->inputs->indexer;
    return indexer->keys.shape.gated ? columns_at(author, position, first_weight_column(indexer))
                                     : NULL;
}

/* Leaning is along the channels that RoPE leaves alone. Heads differ in size, which norms undo. */
static void fill_head(const Author *author, float *head, float deviation, float lean, float size)
{
    for (int i = 0; i < INDEXER_WIDTH; i++) {
        float along = i >= author->inputs->rope.width ? lean : 0.0F;
        head[i] = trial_round(size * (deviation * trial_normal(author->trial) + along));
    }
}

static float choose_size(const Author *author)
{
    return exp2f(2.0F * random_signed(&author->trial->random));
}

static float choose_key_lean(const Author *author, int group, int *contenders_left)
{
    if (author->inputs->indexer.budget <= LARGEST_OPEN_BUDGET) {
        return 0.0F;
    }
    int last = author->sequence->length / INDEX_GROUP * CONTENDERS_BY_PERCENT / 100;
    bool contends =
        (int)random_below(&author->trial->random, MAX(last - group, 1)) < *contenders_left;
    *contenders_left -= contends;
    /* Some of the latest contend too, since their keys are the likeliest to be wrong. */
    return contends || (group >= last && group % SPARE_CONTENDERS < 2) ? 1.0F : -1.0F;
}

static void fill_keys(const Author *author)
{
    const Indexer *indexer = &author->inputs->indexer;
    int length = author->sequence->length;
    int width = pool_source_width(indexer->keys.shape);
    Ring kept = {.rows = length, .width = pool_ring_width(indexer->keys.shape)};
    kept.values = arena_new(&author->trial->arena, (size_t)length * kept.width, sizeof(float));
    int contenders_left = indexer->budget + SPARE_CONTENDERS;
    float lean = 0.0F;
    float size = 0.0F;
    for (int position = 0; position < length; position++) {
        if (position % INDEX_GROUP == 0) {
            lean = choose_key_lean(author, position / INDEX_GROUP, &contenders_left);
            size = choose_size(author);
        }
        float *raw = columns_at(author, position, first_key_column(indexer));
        for (int at = 0; at < width; at += INDEXER_WIDTH) {
            fill_head(author, raw + at, sqrtf(INDEX_GROUP), lean, size);
        }
        trial_fill(author->trial, raw + width, kept.width - width, 1.0F);
        reference_pool_keep(&indexer->keys, raw, raw + width, ring_row(kept, position));
        if ((position + 1) % INDEX_GROUP == 0) {
            RopePlace first =
                trial_place(author->trial, author->sequence, position + 1 - INDEX_GROUP);
            reference_pool_group(&indexer->keys, author->inputs->rope, kept, first,
                                 author->keys[position / INDEX_GROUP]);
        }
    }
}

static void fill_queries(const Author *author, int position, bool silent)
{
    const Indexer *indexer = &author->inputs->indexer;
    float lean = indexer->budget <= LARGEST_OPEN_BUDGET ? 0.0F : 1.0F;
    for (int head = 0; head < indexer->heads; head++) {
        float size = silent ? 0.0F : indexer->query_norm.weight ? choose_size(author) : 1.0F;
        fill_head(author, columns_at(author, position, head * INDEXER_WIDTH), 1.0F, lean, size);
    }
    if (weights_at(author, position)) {
        trial_fill(author->trial, weights_at(author, position), indexer->heads, 1.0F);
    }
}

static int best_first(const void *left, const void *right)
{
    const Standing *first = left;
    const Standing *second = right;
    if (first->score == second->score) {
        return first->group - second->group;
    }
    return first->score > second->score ? -1 : 1;
}

static void rank_groups(const Author *author, int position, int count)
{
    const IndexerInputs *inputs = author->inputs;
    const float *weights = weights_at(author, position);
    float queries[INDEX_MAX_HEADS][INDEXER_WIDTH];
    for (int head = 0; head < inputs->indexer.heads; head++) {
        memcpy(queries[head], columns_at(author, position, head * INDEXER_WIDTH),
               sizeof queries[head]);
        reference_prepare_head(queries[head], INDEXER_WIDTH, inputs->indexer.query_norm,
                               inputs->rope,
                               trial_place(author->trial, author->sequence, position));
    }
    for (int group = 0; group < count; group++) {
        double score = 0.0;
        double variance = 0.0; /* in that of one product */
        for (int head = 0; head < inputs->indexer.heads; head++) {
            double product = reference_dot(queries[head], author->keys[group], INDEXER_WIDTH);
            double weight = weights ? weights[head] : 1.0;
            score += weight * fmax(product, 0.0);
            variance += product > -PRODUCT_ERROR ? weight * weight : 0.0;
        }
        author->standings[group] = (Standing){group, score, PRODUCT_ERROR * sqrt(variance)};
    }
    qsort(author->standings, count, sizeof *author->standings, best_first);
}

/* Whether the worst chosen group at its lowest still beats the best other at its highest. */
static bool cut_is_clear(const Standing *standings, int count, const Indexer *indexer)
{
    double lowest = indexer->keys.shape.gated ? -INFINITY : 0.0;
    Standing worst_in = {.score = INFINITY};
    Standing best_out = {.score = -INFINITY};
    for (int place = 0; place < count; place++) {
        Standing moved = standings[place];
        if (place < indexer->budget) {
            moved.score = fmax(moved.score - moved.error, lowest);
            worst_in = best_first(&moved, &worst_in) > 0 ? moved : worst_in;
        } else {
            moved.score += moved.error;
            best_out = best_first(&moved, &best_out) < 0 ? moved : best_out;
        }
    }
    return best_first(&worst_in, &best_out) < 0;
}

static Cut draw_row(const Author *author, int position)
{
    int budget = author->inputs->indexer.budget;
    int groups = (position + 1) / INDEX_GROUP;
    bool silent = random_below(&author->trial->random, SILENT_ROW_ODDS) == 0;
    fill_queries(author, position, silent);
    if (groups <= budget || author->trial->rows[author->sequence->first_row + position].skipped) {
        return (Cut){CUT_NONE, CUT_NONE};
    }
    if (silent) {
        return (Cut){budget - 1, budget};
    }
    rank_groups(author, position, groups);
    for (int draws = 1; !cut_is_clear(author->standings, groups, &author->inputs->indexer);
         draws++) {
        assert(draws < MAX_DRAWS);
        fill_queries(author, position, false);
        rank_groups(author, position, groups);
    }
    return (Cut){author->standings[budget - 1].group, author->standings[budget].group};
}

const Cut *indexer_fill(Trial *trial, const IndexerInputs *inputs)
{
    Cut *cuts = arena_new(&trial->arena, trial->row_count, sizeof *cuts);
    for (int i = 0; i < trial->sequence_count; i++) {
        Author author = {.trial = trial, .inputs = inputs, .sequence = &trial->sequences[i]};
        int groups = DIVIDE_UP(author.sequence->length, INDEX_GROUP);
        author.keys = arena_new(&trial->arena, groups, sizeof *author.keys);
        author.standings = arena_new(&trial->arena, groups, sizeof *author.standings);
        fill_keys(&author);
        for (int position = 0; position < author.sequence->length; position++) {
            cuts[author.sequence->first_row + position] = draw_row(&author, position);
        }
    }
    return cuts;
}
