/* A page has 16 groups, so its pooled keys are one panel (routines.h): [width][16 groups]. A rank
 * of a spread cache has a narrower one, and counts only the groups that it holds.
 *
 * A task takes one row. It scores the finished groups a page at a time, finds the lowest score that
 * the budget reaches, and lists the groups in the order of their positions. */
#include "kernels/cpu/indexer.h"

#include <limits.h>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/heads.h"

static_assert((int)GROUPS_IN_PAGE == (int)PANEL_ROWS, "a page of pooled keys is one panel");

/* Where a budget ends: it holds every score above this one, and the first `ties` that equal it. */
typedef struct {
    uint32_t bits;
    int ties;
} Threshold;

Indexing indexer_plan(CpuDevice *cpu, const AttentionOp *op, const Teamwork *team)
{
    HostDevice *host = &cpu->host;
    const Indexer *indexer = &op->indexer;
    assert(indexer->heads <= INDEX_MAX_HEADS && host->limits.positions > 0);
    Indexing indexing = {
        .cpu = cpu,
        .op = op,
        .team = team,
        .pooling = pooling_plan(cpu, op, &indexer->keys),
        .chosen = host_take(host, host->counts.rows, (indexer->budget + 1) * sizeof(int32_t)),
    };
    indexing.counts = host_take(host, host->counts.rows, sizeof *indexing.counts);
    int pages = DIVIDE_UP(host->limits.positions, PAGE_TOKENS);
    indexing.scores = take_rows(host, cpu->threads, pages * GROUPS_IN_PAGE);
    return indexing;
}

static void pool_finished_group(void *context, int row, int thread)
{
    (void)thread;
    const Indexing *indexing = context;
    const CpuDevice *cpu = indexing->cpu;
    float key[MOST_HEAD_WIDTH];
    if (!pooling_make(&indexing->pooling, row, key)) {
        return;
    }
    int group = step_rows(cpu->host.step)[row].position / INDEX_GROUP;
    PoolPlace place = pooling_place(&indexing->pooling, step_row_pages(cpu->host.step, row), group);
    CacheLane lane = {
        .format = cpu->host.device.cache_format,
        .base = place.page,
        .first = place.index,
        .stride = spread_page_groups(&indexing->op->spread),
    };
    cache_store(cpu, lane, key, indexing->op->indexer.keys.shape.width);
}

/* Leaves the queries in place of their projections. */
static const float *prepare_queries(const Indexing *indexing, int row)
{
    const Indexer *indexer = &indexing->op->indexer;
    int width = indexer->keys.shape.width;
    float *queries = (float *)columns_at(indexer->queries, row);
    float values[MOST_HEAD_WIDTH];
    RopePlace place = rope_row_place(indexing->cpu->host.step, row);
    Turns turns = rope_turns(&indexing->op->rope, place, values);
    for (int head = 0; head < indexer->heads; head++) {
        head_norm_and_rotate(indexing->cpu, queries + head * width, width, indexer->query_norm,
                             turns);
    }
    return queries;
}

/* Scores whole pages. Those past the last finished group mean nothing. */
static void score_groups(const Indexing *indexing, int row, float *scores, int groups)
{
    const CpuDevice *cpu = indexing->cpu;
    const Indexer *indexer = &indexing->op->indexer;
    int width = indexer->keys.shape.width;
    const float *queries = prepare_queries(indexing, row);
    const float *weights = indexer->weights.data ? columns_at(indexer->weights, row) : NULL;
    const int32_t *pages = step_row_pages(cpu->host.step, row);
    int page_groups = spread_page_groups(&indexing->op->spread);
    int page_count = DIVIDE_UP(groups, page_groups);
    /* Reading a narrow panel runs a little past its end, so that is done in a copy. */
    float room[(MOST_HEAD_WIDTH + 2) * GROUPS_IN_PAGE / 2];
    size_t bytes = format_value_bytes(cpu->host.device.cache_format, (size_t)page_groups * width);
    if (indexing->team) {
        memset((char *)room + bytes, 0, GROUPS_IN_PAGE * sizeof(float));
    }
    for (int page = 0; page < page_count; page++) {
        const char *keys = paged_log_page(indexer->keys.rows, pages[page]);
        float dots[INDEX_MAX_HEADS][GROUPS_IN_PAGE];
        memset(dots, 0, indexer->heads * sizeof *dots);
        cpu->routines->multiply_float(&(FloatPanels){
            .format = cpu->host.device.cache_format,
            .values = indexing->team ? memcpy(room, keys, bytes) : keys,
            .panel_count = 1,
            .column_stride = page_groups,
            .lookahead =
                paged_log_page(indexer->keys.rows, pages[MIN(page + 1, page_count - 1)]) - keys,
            .columns = width,
            .inputs = queries,
            .input_stride = width,
            .input_count = indexer->heads,
            .sums = (float *)dots,
            .sum_stride = GROUPS_IN_PAGE,
        });
        float sums[GROUPS_IN_PAGE] = {0};
        for (int head = 0; head < indexer->heads; head++) {
            float weight = weights ? weights[head] : 1.0F;
            for (int i = 0; i < GROUPS_IN_PAGE; i++) {
                sums[i] += weight * (dots[head][i] > 0.0F ? dots[head][i] : 0.0F);
            }
        }
        memcpy(scores + page * page_groups, sums, sizeof sums);
    }
}

/* Bits that sort as scores do. */
static uint32_t score_bits(float score)
{
    return (uint32_t)(sampling_key(score, 0) >> 32);
}

/* This settles a byte at a time. */
static Threshold find_threshold(const float *scores, int count, int budget)
{
    Threshold threshold = {.ties = budget};
    uint32_t settled = 0;
    for (int shift = 3 * CHAR_BIT; shift >= 0; shift -= CHAR_BIT) {
        int tally[UINT8_MAX + 1] = {0};
        for (int i = 0; i < count; i++) {
            uint32_t bits = score_bits(scores[i]);
            if ((bits & settled) == threshold.bits) {
                tally[(bits >> shift) & UINT8_MAX]++;
            }
        }
        uint32_t byte = UINT8_MAX;
        for (; tally[byte] < threshold.ties; byte--) {
            threshold.ties -= tally[byte];
        }
        threshold.bits |= byte << shift;
        settled |= (uint32_t)UINT8_MAX << shift;
    }
    return threshold;
}

static int32_t *row_groups(const Indexing *indexing, int row)
{
    return indexing->chosen + (size_t)row * (indexing->op->indexer.budget + 1);
}

/* Of those that the rank holds. */
static int positions_through(const Indexing *indexing, int row)
{
    int position = step_rows(indexing->cpu->host.step)[row].position;
    return spread_count_held(&indexing->op->spread, position + 1);
}

/* Lists the best of the rank's finished groups by their index in `scores`, and returns how many. */
static int choose_best(const Indexing *indexing, int row, float *scores, int32_t *chosen)
{
    int budget = indexing->op->indexer.budget;
    int finished = positions_through(indexing, row) / INDEX_GROUP;
    int of_all_ranks = (step_rows(indexing->cpu->host.step)[row].position + 1) / INDEX_GROUP;
    assert(finished <= indexing->scores.width);
    if (of_all_ranks > budget) {
        score_groups(indexing, row, scores, finished);
    } else {
        memset(scores, 0, finished * sizeof *scores);
    }
    Threshold threshold = {.ties = finished};
    if (finished > budget) {
        threshold = find_threshold(scores, finished, budget);
    }
    int count = 0;
    for (int group = 0; group < finished; group++) {
        uint32_t bits = score_bits(scores[group]);
        if (bits > threshold.bits || (bits == threshold.bits && threshold.ties-- > 0)) {
            chosen[count++] = group;
        }
    }
    return count;
}

/* The unfinished group comes after the chosen ones. */
static void close_list(const Indexing *indexing, int row, int count)
{
    indexing->counts[row] = count;
    row_groups(indexing, row)[count] =
        step_rows(indexing->cpu->host.step)[row].position / INDEX_GROUP;
}

static void choose_groups(void *context, int row, int thread)
{
    const Indexing *indexing = context;
    float *scores = row_at(indexing->scores, thread);
    int32_t *chosen = row_groups(indexing, row);
    int count = choose_best(indexing, row, scores, chosen);
    close_list(indexing, row, count);
    uint64_t *keys = indexing->team ? teamwork_nominees(indexing->team, row) : NULL;
    for (int i = 0; keys && i < count; i++) {
        keys[i] =
            sampling_key(scores[chosen[i]], spread_group_at(&indexing->op->spread, chosen[i]));
    }
}

static void keep_elected(void *context, int row, int thread)
{
    (void)thread;
    const Indexing *indexing = context;
    close_list(indexing, row, teamwork_chosen(indexing->team, row, row_groups(indexing, row)));
}

bool indexer_run(Indexing *indexing)
{
    const CpuDevice *cpu = indexing->cpu;
    thread_pool_run(cpu->pool, cpu->host.counts.rows, pool_finished_group, indexing);
    pooling_save(&indexing->pooling);
    if (indexing->op->stores_only) {
        return true;
    }
    thread_pool_run(cpu->pool, cpu->host.counts.rows, choose_groups, indexing);
    if (!indexing->team) {
        return true;
    }
    if (!teamwork_elect(indexing->team)) {
        return false;
    }
    thread_pool_run(cpu->pool, cpu->host.counts.rows, keep_elected, indexing);
    return true;
}

Chosen indexer_chosen(const Indexing *indexing, int row)
{
    int unfinished = positions_through(indexing, row) % INDEX_GROUP;
    return (Chosen){row_groups(indexing, row), indexing->counts[row], unfinished};
}
