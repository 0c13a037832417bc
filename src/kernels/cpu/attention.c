/* Paged causal attention, as two float products around a running softmax. head_page.h has the
 * layout of the cache.
 *
 * The step's rows are cut into blocks of one sequence that lie in one page. A task takes a block
 * and the query heads of one KV head, which share every load, and walks the pages from the first to
 * the block's own. A query sees the same pages in the same order however the prompt was cut up, and
 * whether it is a prompt row or a generated one: it gets the same bits.
 *
 * In sparse attention each row reads its own choice of groups, so a block is one row, and its
 * pages are gathered from those groups. */
#include <math.h>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/head_page.h"
#include "kernels/cpu/heads.h"
#include "kernels/cpu/indexer.h"

enum {
    BLOCK_QUERIES = 96, /* rows times heads, unless one row has more */
};

typedef struct {
    int first_row;
    int row_count;
} Block;

/* The softmax of one query over the pages so far. */
typedef struct {
    float largest;
    float total;
} Running;

/* One thread's. Queries are ordered [row][head]. */
typedef struct {
    float *queries; /* [query][stride] */
    float *outputs; /* [query][stride], not yet divided by the total */
    float *scores;  /* [query][PAGE_TOKENS] */
    Running *running;
} Queries;

typedef struct {
    CpuDevice *cpu;
    const AttentionOp *op;
    Format format;       /* of the cache */
    CacheScales reading; /* multiply what multiply_float() reads of it */
    int group;           /* query heads for each KV head */
    int stride;          /* head_width, in whole panels */
    int most_queries;
    Block *blocks;
    int block_count;
    int heads_per_task;  /* divides the group */
    float *turns;        /* [row][rope.width]: the cosines, then the sines */
    Queries all_queries; /* of all threads, one after another */
    bool sparse;
    Indexing indexing;
    char *gathered;       /* one KV head's page for each thread */
    const Teamwork *team; /* NULL unless the cache is spread */
} Attention;

static HeadCache head_cache(const Attention *attention, int row, int kv_head)
{
    const int32_t *pages = step_row_pages(attention->cpu->host.step, row);
    return (HeadCache){attention->cpu, attention->op, attention->format, pages, kv_head};
}

/* Each query head may be followed by a head of gates. */
static int heads_before_query(const AttentionOp *op, int head)
{
    return op->gated ? 2 * head : head;
}

/* `head` counts through the queries and their gates, the keys and the values. */
static const float *qkv_head(const AttentionOp *op, int row, int head)
{
    return (const float *)op->qkv.data + (size_t)row * op->qkv.width + head * op->shape.head_width;
}

static int row_position(const Attention *attention, int row)
{
    return step_rows(attention->cpu->host.step)[row].position;
}

static void compute_turns(void *context, int index, int thread)
{
    (void)thread;
    const Attention *attention = context;
    const Rope *rope = &attention->op->rope;
    Block block = attention->blocks[index];
    for (int row = block.first_row; row < block.first_row + block.row_count; row++) {
        rope_turns(rope, row_position(attention, row),
                   attention->turns + (size_t)row * rope->width);
    }
}

static void norm_and_rotate(const Attention *attention, float *to, int row, int head, Norm norm)
{
    const AttentionOp *op = attention->op;
    Turns turns = {attention->turns + (size_t)row * op->rope.width, op->rope.width};
    memcpy(to, qkv_head(op, row, head), op->shape.head_width * sizeof *to);
    head_norm_and_rotate(attention->cpu, to, op->shape.head_width, norm, turns);
}

static void divide_head(float *quotients, const float *head, int width, float scale)
{
    for (int i = 0; i < width; i++) {
        quotients[i] = head[i] / scale;
    }
}

static void append_row(const Attention *attention, int row, int kv_head)
{
    const AttentionOp *op = attention->op;
    if (!spread_holds(&op->spread, row_position(attention, row))) {
        return;
    }
    int key_head = heads_before_query(op, op->shape.heads) + kv_head;
    float key[MOST_HEAD_WIDTH];
    norm_and_rotate(attention, key, row, key_head, op->key_norm);
    const float *value = qkv_head(op, row, key_head + op->shape.kv_heads);
    float scaled_value[MOST_HEAD_WIDTH];
    if (attention->format == FORMAT_E4M3) {
        divide_head(key, key, op->shape.head_width, op->cache_scales.key);
        divide_head(scaled_value, value, op->shape.head_width, op->cache_scales.value);
        value = scaled_value;
    }
    HeadCache cache = head_cache(attention, row, kv_head);
    head_cache_append(&cache, row_position(attention, row), key, value);
}

/* Blocks may share a panel of keys, so a task takes a whole sequence. */
static void append_sequence(void *context, int index, int thread)
{
    (void)thread;
    const Attention *attention = context;
    int kv_heads = attention->op->shape.kv_heads;
    const StepSequence *sequence = &step_sequences(attention->cpu->host.step)[index / kv_heads];
    for (int i = 0; i < sequence->row_count; i++) {
        append_row(attention, sequence->first_row + i, index % kv_heads);
    }
}

static Queries queries_from(const Attention *attention, Queries queries, size_t first)
{
    return (Queries){
        .queries = queries.queries + first * attention->stride,
        .outputs = queries.outputs + first * attention->stride,
        .scores = queries.scores + first * PAGE_TOKENS,
        .running = queries.running + first,
    };
}

/* Turns one query's scores into weights. If they raise its largest score, what it has summed so far
 * shrinks to match. */
static void weigh(const Attention *attention, Queries query, int tokens)
{
    const Routines *routines = attention->cpu->routines;
    Running *running = query.running;
    float largest = routines->maximum(query.scores, tokens);
    if (largest > running->largest) {
        float shrink = expf(running->largest - largest);
        scale_floats(query.outputs, attention->stride, shrink);
        running->total *= shrink;
        running->largest = largest;
    }
    running->total += routines->exponentiate(query.scores, query.scores, tokens, running->largest);
}

/* `count` queries attend to the first `tokens` of a page. */
static void attend_page(const Attention *attention, Queries queries, int count, HeadPage page,
                        int tokens)
{
    const Routines *routines = attention->cpu->routines;
    int width = attention->op->shape.head_width;
    memset(queries.scores, 0, (size_t)count * PAGE_TOKENS * sizeof(float));
    routines->multiply_float(&(FloatPanels){
        .format = attention->format,
        .values = page.keys,
        .panel_count = DIVIDE_UP(tokens, PANEL_ROWS),
        .panel_stride = width * PANEL_ROWS,
        .column_stride = PANEL_ROWS,
        .lookahead = page.values - page.keys,
        .columns = width,
        .inputs = queries.queries,
        .input_stride = attention->stride,
        .input_count = count,
        .sums = queries.scores,
        .sum_stride = PAGE_TOKENS,
    });
    for (int query = 0; query < count; query++) {
        weigh(attention, queries_from(attention, queries, query), tokens);
    }
    FloatPanels values = {
        .format = attention->format,
        .values = page.values,
        .panel_count = width / PANEL_ROWS,
        .panel_stride = PAGE_TOKENS * PANEL_ROWS,
        .column_stride = PANEL_ROWS,
        .lookahead = page.next_keys - page.values,
        .columns = tokens,
        .inputs = queries.scores,
        .input_stride = PAGE_TOKENS,
        .input_count = count,
        .sums = queries.outputs,
        .sum_stride = attention->stride,
    };
    routines->multiply_float(&values);
    int narrow = width % PANEL_ROWS;
    if (narrow > 0) {
        values.values = page.narrow_values;
        values.panel_count = 1;
        values.column_stride = narrow;
        values.sums += width - narrow;
        routines->multiply_float(&values);
    }
}

static void attend_all(const Attention *attention, Queries queries, Block block, int kv_head)
{
    int heads = attention->heads_per_task;
    HeadCache cache = head_cache(attention, block.first_row, kv_head);
    int position = row_position(attention, block.first_row);
    for (int page = 0; page < position / PAGE_TOKENS; page++) {
        HeadPage full_page = head_cache_page(&cache, page);
        full_page.next_keys = head_cache_page(&cache, page + 1).keys;
        attend_page(attention, queries, block.row_count * heads, full_page, PAGE_TOKENS);
    }
    HeadPage own_page = head_cache_page(&cache, position / PAGE_TOKENS);
    for (int row = 0; row < block.row_count; row++) {
        attend_page(attention, queries_from(attention, queries, (size_t)row * heads), heads,
                    own_page, position % PAGE_TOKENS + row + 1);
    }
}

static char *gathering_room(const Attention *attention, int thread)
{
    return attention->gathered + thread * head_page_bytes(attention->format, attention->op->shape);
}

/* What a rank holds of a spread cache is gathered into pages from the sequence's start. */
static void attend_held(const Attention *attention, Queries queries, Block block, int kv_head,
                        int thread)
{
    const Spread *spread = &attention->op->spread;
    int heads = attention->heads_per_task;
    HeadCache cache = head_cache(attention, block.first_row, kv_head);
    int position = row_position(attention, block.first_row);
    int held = spread_count_held(spread, position + block.row_count);
    for (int first = 0; first < held; first += PAGE_TOKENS) {
        int32_t groups[GROUPS_IN_PAGE];
        int count = DIVIDE_UP(MIN(PAGE_TOKENS, held - first), INDEX_GROUP);
        for (int i = 0; i < count; i++) {
            groups[i] = spread_group_at(spread, first / INDEX_GROUP + i);
        }
        HeadPage page = head_cache_gather(&cache, groups, count, gathering_room(attention, thread));
        if (first + PAGE_TOKENS <= spread_count_held(spread, position + 1)) {
            attend_page(attention, queries, block.row_count * heads, page, PAGE_TOKENS);
            continue;
        }
        for (int row = 0; row < block.row_count; row++) {
            int tokens = MIN(PAGE_TOKENS, spread_count_held(spread, position + row + 1) - first);
            if (tokens > 0) {
                attend_page(attention, queries_from(attention, queries, (size_t)row * heads), heads,
                            page, tokens);
            }
        }
    }
}

static void attend_chosen(const Attention *attention, Queries queries, int row, int kv_head,
                          int thread)
{
    HeadCache cache = head_cache(attention, row, kv_head);
    char *room = gathering_room(attention, thread);
    Chosen chosen = indexer_chosen(&attention->indexing, row);
    for (int first = 0; first < chosen.tokens; first += PAGE_TOKENS) {
        int tokens = MIN(PAGE_TOKENS, chosen.tokens - first);
        HeadPage page = head_cache_gather(&cache, chosen.groups + first / INDEX_GROUP,
                                          DIVIDE_UP(tokens, INDEX_GROUP), room);
        attend_page(attention, queries, attention->heads_per_task, page, tokens);
    }
}

static void write_head(const Attention *attention, Queries query, int row, int head)
{
    const AttentionOp *op = attention->op;
    int width = op->shape.head_width;
    if (attention->team) {
        Partial *partial = teamwork_partial(attention->team, row, head);
        *partial = (Partial){.largest = query.running->largest, .total = query.running->total};
        scale_floats(query.outputs, attention->stride, attention->reading.value);
        memcpy(partial->sums, query.outputs, width * sizeof(float));
        return;
    }
    scale_floats(query.outputs, attention->stride, attention->reading.value / query.running->total);
    if (op->gated) {
        const float *gates = qkv_head(op, row, heads_before_query(op, head) + 1);
        attention->cpu->routines->sigmoid_gate(query.outputs, gates, width);
    }
    memcpy(row_at(op->output, row) + head * width, query.outputs, width * sizeof(float));
}

static void attend_block(void *context, int index, int thread)
{
    const Attention *attention = context;
    const AttentionOp *op = attention->op;
    int heads = attention->heads_per_task;
    /* A sequence's later blocks take longer, so they go first. */
    Block block = attention->blocks[attention->block_count - 1 - index % attention->block_count];
    int first_head = index / attention->block_count * heads;
    int kv_head = first_head / attention->group;
    int count = block.row_count * heads;
    Queries queries =
        queries_from(attention, attention->all_queries, (size_t)thread * attention->most_queries);

    for (int i = 0; i < count; i++) {
        Queries query = queries_from(attention, queries, i);
        memset(query.queries, 0, attention->stride * sizeof(float));
        memset(query.outputs, 0, attention->stride * sizeof(float));
        *query.running = (Running){.largest = -INFINITY};
        norm_and_rotate(attention, query.queries, block.first_row + i / heads,
                        heads_before_query(op, first_head + i % heads), op->query_norm);
        scale_floats(query.queries, attention->stride, op->softmax_scale * attention->reading.key);
    }

    if (attention->sparse) {
        attend_chosen(attention, queries, block.first_row, kv_head, thread);
    } else if (attention->team) {
        attend_held(attention, queries, block, kv_head, thread);
    } else {
        attend_all(attention, queries, block, kv_head);
    }

    for (int i = 0; i < count; i++) {
        write_head(attention, queries_from(attention, queries, i), block.first_row + i / heads,
                   first_head + i % heads);
    }
}

static void cut_into_blocks(Attention *attention)
{
    const Step *step = attention->cpu->host.step;
    int most_rows = attention->sparse ? 1 : attention->most_queries / attention->group;
    for (int i = 0; i < step->counts.sequences; i++) {
        const StepSequence *sequence = &step_sequences(step)[i];
        int end = sequence->first_row + sequence->row_count;
        for (int row = sequence->first_row; row < end;) {
            int in_page = MIN(end - row, PAGE_TOKENS - row_position(attention, row) % PAGE_TOKENS);
            int count = DIVIDE_UP(in_page, DIVIDE_UP(in_page, most_rows));
            attention->blocks[attention->block_count++] = (Block){row, count};
            row += count;
        }
    }
}

/* A whole group, unless that would leave threads idle. */
static int choose_heads_per_task(const Attention *attention)
{
    int all_heads = attention->block_count * attention->op->shape.heads;
    int heads = attention->group;
    while (heads > 1 &&
           (attention->group % heads != 0 || all_heads / heads < attention->cpu->threads)) {
        heads--;
    }
    return heads;
}

static Attention plan(CpuDevice *cpu, const AttentionOp *op, const Teamwork *team)
{
    HostDevice *host = &cpu->host;
    if (op->shape.head_width > MOST_HEAD_WIDTH) {
        host_refuse(host, "head_dim is %d, and the CPU kernels take at most %d",
                    op->shape.head_width, MOST_HEAD_WIDTH);
    }
    Attention attention = {
        .cpu = cpu,
        .op = op,
        .format = attention_cache_format(&host->device, op->cache_scales),
        .reading = {1.0F, 1.0F},
        .group = op->shape.heads / op->shape.kv_heads,
        .stride = ROUND_UP(op->shape.head_width, PANEL_ROWS),
        .sparse = op->indexer.heads > 0,
        .team = team,
    };
    if (attention.format == FORMAT_E4M3) {
        attention.reading.key = op->cache_scales.key * E4M3_SHORTFALL;
        attention.reading.value = op->cache_scales.value * E4M3_SHORTFALL;
    }
    attention.most_queries = MAX(BLOCK_QUERIES, attention.group);
    attention.blocks = host_take(host, host->counts.rows, sizeof(Block));
    attention.turns = host_take(host, (size_t)host->counts.rows * op->rope.width, sizeof(float));
    size_t queries = (size_t)cpu->threads * attention.most_queries;
    attention.all_queries.queries = host_take(host, queries * attention.stride, sizeof(float));
    attention.all_queries.outputs = host_take(host, queries * attention.stride, sizeof(float));
    attention.all_queries.scores = host_take(host, queries * PAGE_TOKENS, sizeof(float));
    attention.all_queries.running = host_take(host, queries, sizeof(Running));
    if (attention.sparse) {
        attention.indexing = indexer_plan(cpu, op, team);
    }
    if (attention.sparse || team) {
        attention.gathered =
            host_take(host, cpu->threads, head_page_bytes(attention.format, op->shape));
    }
    return attention;
}

void cpu_attention(Device *device, const AttentionOp *op)
{
    CpuDevice *cpu = cpu_device(device);
    HostDevice *host = &cpu->host;
    Teamwork work;
    const Teamwork *team = NULL;
    if (is_spread(&op->spread)) {
        work = teamwork_plan(host, op);
        team = &work;
        op = &work.op;
    }
    Attention attention = plan(cpu, op, team);
    if (!host_begin(host) || (team && !teamwork_gather(team)) ||
        (attention.sparse && !indexer_run(&attention.indexing))) {
        return;
    }
    cut_into_blocks(&attention);
    attention.heads_per_task = choose_heads_per_task(&attention);
    thread_pool_run(cpu->pool, attention.block_count, compute_turns, &attention);
    thread_pool_run(cpu->pool, host->counts.sequences * op->shape.kv_heads, append_sequence,
                    &attention);
    thread_pool_run(cpu->pool, attention.block_count * op->shape.heads / attention.heads_per_task,
                    attend_block, &attention);
    if (team) {
        teamwork_merge(team);
    }
}
