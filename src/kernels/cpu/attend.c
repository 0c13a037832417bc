/* Two float products around a running softmax, a page at a time. What is not stored as a page is
 * first gathered into one.
 *
 * A query sees the same pages in the same order however the prompt was cut up, and whether it is a
 * prompt row or a generated one: it gets the same bits. */
#include "kernels/cpu/attention.h"
#include "kernels/cpu/floats.h"

/* Turns one query's scores into weights. If they raise its largest score, what it has summed so far
 * shrinks to match. */
static void weigh(const Attention *attention, Queries query, Extent tokens)
{
    const Routines *routines = attention->cpu->routines;
    Running *running = query.running;
    float *scores = query.scores + tokens.first;
    float largest = routines->maximum(scores, tokens.count);
    if (largest > running->largest) {
        float shrink = expf(running->largest - largest);
        scale_floats(query.outputs, attention->stride, shrink);
        running->total *= shrink;
        running->largest = largest;
    }
    running->total += routines->exponentiate(scores, scores, tokens.count, running->largest);
}

static void add_values(const Attention *attention, Queries queries, int count, HeadPage page,
                       Extent tokens)
{
    const Routines *routines = attention->cpu->routines;
    int width = attention_output_width(attention->op->shape);
    size_t passed = format_value_bytes(attention->format, tokens.first); /* of one channel */
    FloatPanels values = {
        .format = attention->format,
        .values = page.values + passed * PANEL_ROWS,
        .panel_count = width / PANEL_ROWS,
        .panel_stride = PAGE_TOKENS * PANEL_ROWS,
        .column_stride = PANEL_ROWS,
        .lookahead = page.next_keys - page.values,
        .columns = tokens.count,
        .inputs = queries.scores + tokens.first,
        .input_stride = PAGE_TOKENS,
        .input_count = count,
        .sums = queries.outputs,
        .sum_stride = attention->stride,
    };
    routines->multiply_float(&values);
    int narrow = width % PANEL_ROWS;
    if (narrow > 0) {
        values.values = page.narrow_values + passed * narrow;
        values.panel_count = 1;
        values.column_stride = narrow;
        values.sums += width - narrow;
        routines->multiply_float(&values);
    }
}

/* Some of the block's rows attend to some tokens of a page, which may be none. */
static void attend_page(const Task *task, Extent rows, HeadPage page, Extent tokens)
{
    if (tokens.count <= 0) {
        return;
    }
    const Attention *attention = task->attention;
    int width = attention->op->shape.head_width;
    Extent own = extent_times(rows, attention->heads_per_task);
    Queries queries = queries_from(attention, task->queries, own.first);
    memset(queries.scores, 0, (size_t)own.count * PAGE_TOKENS * sizeof(float));
    attention->cpu->routines->multiply_float(&(FloatPanels){
        .format = attention->format,
        .values = page.keys,
        .panel_count = DIVIDE_UP(extent_end(tokens), PANEL_ROWS),
        .panel_stride = width * PANEL_ROWS,
        .column_stride = PANEL_ROWS,
        .lookahead = page.values - page.keys,
        .columns = width,
        .inputs = queries.queries,
        .input_stride = attention->stride,
        .input_count = own.count,
        .sums = queries.scores,
        .sum_stride = PAGE_TOKENS,
    });
    for (int query = 0; query < own.count; query++) {
        weigh(attention, queries_from(attention, queries, query), tokens);
    }
    add_values(attention, queries, own.count, page, tokens);
}

static Extent all_rows(const Task *task)
{
    return (Extent){0, task->block.row_count};
}

static Extent reach_of(const Task *task, int row)
{
    const Attention *attention = task->attention;
    return attention_reach(attention->op, attention->cpu->host.step, task->block.first_row + row);
}

/* How many positions a row of the block has, with its own and any later ones that it sees. */
static int length_of(const Task *task, int row)
{
    return extent_end(reach_of(task, row));
}

/* Of a page that starts with thing `first`: its share of those from `start` up to `end`. */
static Extent within_page(int first, int start, int end)
{
    int from = MAX(start - first, 0);
    return (Extent){from, MIN(end - first, PAGE_TOKENS) - from};
}

static void attend_all(const Task *task)
{
    int last = (length_of(task, 0) - 1) / PAGE_TOKENS;
    for (int index = 0; index < last; index++) {
        HeadPage page = head_cache_page(&task->cache, index);
        page.next_keys = head_cache_page(&task->cache, index + 1).keys;
        attend_page(task, all_rows(task), page, (Extent){0, PAGE_TOKENS});
    }
    HeadPage own_page = head_cache_page(&task->cache, last);
    for (int row = 0; row < task->block.row_count; row++) {
        attend_page(task, (Extent){row, 1}, own_page,
                    within_page(last * PAGE_TOKENS, 0, length_of(task, row)));
    }
}

/* What a rank holds of a cache in groups is gathered into pages from the sequence's start. */
static void attend_held(const Task *task)
{
    const Spread *spread = &task->attention->op->spread;
    int held = spread_count_held(spread, length_of(task, task->block.row_count - 1));
    for (int first = 0; first < held; first += PAGE_TOKENS) {
        int32_t groups[GROUPS_IN_PAGE];
        int count = DIVIDE_UP(MIN(PAGE_TOKENS, held - first), INDEX_GROUP);
        for (int i = 0; i < count; i++) {
            groups[i] = spread_group_at(spread, first / INDEX_GROUP + i);
        }
        HeadPage page = head_cache_gather(&task->cache, groups, count, task->room);
        if (first + PAGE_TOKENS <= spread_count_held(spread, length_of(task, 0))) {
            attend_page(task, all_rows(task), page, (Extent){0, PAGE_TOKENS});
            continue;
        }
        for (int row = 0; row < task->block.row_count; row++) {
            int end = spread_count_held(spread, length_of(task, row));
            attend_page(task, (Extent){row, 1}, page, within_page(first, 0, end));
        }
    }
}

static void attend_chosen(const Task *task)
{
    Chosen chosen = indexer_chosen(&task->attention->indexing, task->block.first_row);
    int end = chosen.finished * INDEX_GROUP + chosen.unfinished_tokens;
    for (int first = 0; first < end; first += PAGE_TOKENS) {
        Extent tokens = within_page(first, 0, end);
        HeadPage page = head_cache_gather(&task->cache, chosen.groups + first / INDEX_GROUP,
                                          DIVIDE_UP(tokens.count, INDEX_GROUP), task->room);
        attend_page(task, all_rows(task), page, tokens);
    }
}

/* A window is cut where pages would be, so that its sums do not depend on the block. */
static void attend_window(const Task *task)
{
    const Attention *attention = task->attention;
    int run_row = step_row_sequence(attention->cpu->host.step, task->block.first_row)->first_row;
    int run_position = row_position(attention, run_row);
    int start = reach_of(task, 0).first;
    int end = length_of(task, task->block.row_count - 1);
    size_t earlier_heads = task->cache.kv_head * head_row_bytes(&task->cache);
    for (int first = start - start % PAGE_TOKENS; first < end; first += PAGE_TOKENS) {
        const char *rows[PAGE_TOKENS];
        Extent tokens = within_page(first, start, end);
        for (int token = tokens.first; token < extent_end(tokens); token++) {
            int ahead = first + token - run_position;
            const float *stored =
                history_row(&attention->window, run_row + MAX(ahead, 0), MAX(-ahead, 0));
            rows[token] = (const char *)stored + earlier_heads;
        }
        HeadPage page = head_page_of_rows(&task->cache, rows, tokens, task->room);
        for (int row = 0; row < task->block.row_count; row++) {
            Extent reach = reach_of(task, row);
            attend_page(task, (Extent){row, 1}, page,
                        within_page(first, reach.first, extent_end(reach)));
        }
    }
}

char *pooled_row(const Attention *attention, const int32_t *pages, int group)
{
    PoolPlace place = pooling_place(&attention->pooling, pages, group);
    size_t before = (size_t)place.index * attention->op->shape.head_width;
    return place.page + format_value_bytes(attention->format, before);
}

static int count_pooled(const Task *task, int row)
{
    const Attention *attention = task->attention;
    return attention->sparse
               ? indexer_chosen(&attention->indexing, task->block.first_row + row).finished
               : length_of(task, row) / attention->op->pooled.shape.ratio;
}

static void attend_pooled(const Task *task)
{
    const Attention *attention = task->attention;
    const int32_t *chosen = attention->sparse
                                ? indexer_chosen(&attention->indexing, task->block.first_row).groups
                                : NULL;
    int end = count_pooled(task, task->block.row_count - 1);
    for (int first = 0; first < end; first += PAGE_TOKENS) {
        const char *rows[PAGE_TOKENS];
        Extent tokens = within_page(first, 0, end);
        for (int i = 0; i < tokens.count; i++) {
            rows[i] =
                pooled_row(attention, task->cache.pages, chosen ? chosen[first + i] : first + i);
        }
        HeadPage page = head_page_of_rows(&task->cache, rows, tokens, task->room);
        for (int row = 0; row < task->block.row_count; row++) {
            attend_page(task, (Extent){row, 1}, page,
                        within_page(first, 0, count_pooled(task, row)));
        }
    }
}

void attend(const Task *task)
{
    const AttentionOp *op = task->attention->op;
    if (op->window > 0) {
        if (spread_holds_window(&op->spread)) {
            attend_window(task);
        }
        if (op->pooled.shape.ratio > 0) {
            attend_pooled(task);
        }
    } else if (task->attention->sparse) {
        attend_chosen(task);
    } else if (head_cache_is_in_groups(op)) {
        attend_held(task);
    } else {
        attend_all(task);
    }
}
