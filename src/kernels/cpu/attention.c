/* The attention op. head_page.h has the layout of the cache, and attend.c the arithmetic.
 *
 * The step's rows are stored first, and then cut into blocks of one sequence that lie in one page.
 * A task takes a block and the query heads of one KV head, which share every load. In sparse
 * attention each row reads its own choice of groups, so a block is one row. */
#include "kernels/cpu/attention.h"

#include "kernels/cpu/floats.h"
#include "kernels/cpu/heads.h"

enum {
    BLOCK_QUERIES = 96, /* rows times heads, unless one row has more */
};

static HeadCache head_cache(const Attention *attention, int row, int kv_head)
{
    const int32_t *pages = step_row_pages(attention->cpu->host.step, row);
    return (HeadCache){attention->cpu, attention->op, attention->format, pages, kv_head};
}

/* Each may be followed by a head of gates. The keys start where a head past the last would. */
static const float *query_head(const AttentionOp *op, int row, int head)
{
    return row_at(op->qkv, row) + head * op->shape.head_width * (op->gated ? 2 : 1);
}

static Turns row_turns(const Attention *attention, int row)
{
    const Rope *rope = &attention->op->rope;
    return (Turns){rope, attention->turns + (size_t)row * rope->width};
}

static void compute_turns(void *context, int index, int thread)
{
    (void)thread;
    const Attention *attention = context;
    const Rope *rope = &attention->op->rope;
    Block block = attention->blocks[index];
    for (int row = block.first_row; row < block.first_row + block.row_count; row++) {
        rope_turns(rope, rope_row_place(attention->cpu->host.step, row),
                   attention->turns + (size_t)row * rope->width);
    }
}

static void norm_and_rotate(const Attention *attention, float *to, const float *head, int row,
                            Norm norm)
{
    int width = attention->op->shape.head_width;
    memcpy(to, head, width * sizeof *to);
    head_norm_and_rotate(attention->cpu, to, width, norm, row_turns(attention, row));
}

/* A scale of 0 is that of a cache which is not in FP8. */
static void divide_head(float *head, int width, float scale)
{
    for (int i = 0; scale > 0 && i < width; i++) {
        head[i] /= scale;
    }
}

static void append_row(const Attention *attention, int row, int kv_head)
{
    const AttentionOp *op = attention->op;
    AttentionShape shape = op->shape;
    if (op->window == 0 && !spread_holds(&op->spread, row_position(attention, row))) {
        return;
    }
    const float *keys = attention_is_latent(shape) ? columns_at(op->latents, row)
                                                   : query_head(op, row, shape.heads);
    const float *values = keys + shape.kv_heads * shape.head_width + kv_head * shape.value_width;
    float key[MOST_HEAD_WIDTH];
    float value[MOST_HEAD_WIDTH];
    norm_and_rotate(attention, key, keys + kv_head * shape.head_width, row, op->key_norm);
    for (int i = 0; i < shape.value_width; i++) {
        value[i] = values[i] * factor_or_one(op->value_scale);
    }
    divide_head(key, shape.head_width, op->cache_scales.key);
    divide_head(value, shape.value_width, op->cache_scales.value);

    HeadCache cache = head_cache(attention, row, kv_head);
    if (op->window > 0) {
        char *stored = (char *)columns_at(attention->window.rows, row);
        head_row_store(&cache, stored + kv_head * head_row_bytes(&cache), key, value);
    } else {
        head_cache_append(&cache, row_position(attention, row), key, value);
    }
}

static void pool_row(void *context, int row, int thread)
{
    (void)thread;
    const Attention *attention = context;
    const AttentionOp *op = attention->op;
    float pooled[MOST_HEAD_WIDTH];
    if (pooling_make(&attention->pooling, row, pooled)) {
        HeadCache cache = head_cache(attention, row, 0);
        int group = row_position(attention, row) / op->pooled.shape.ratio;
        divide_head(pooled, op->shape.head_width, op->cache_scales.key);
        head_row_store(&cache, pooled_row(attention, cache.pages, group), pooled, pooled);
    }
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

static void start_query(const Attention *attention, Queries query, int row, int head)
{
    const AttentionOp *op = attention->op;
    memset(query.queries, 0, attention->stride * sizeof(float));
    memset(query.outputs, 0, attention->stride * sizeof(float));
    *query.running = op->sinks ? (Running){op->sinks[head], 1.0F} : (Running){-INFINITY, 0.0F};
    norm_and_rotate(attention, query.queries, query_head(op, row, head), row, op->query_norm);
    scale_floats(query.queries, attention->stride, op->softmax_scale * attention->reading.key);
}

static void finish_query(const Attention *attention, Queries query, int row, int head)
{
    const AttentionOp *op = attention->op;
    int width = attention_output_width(op->shape);
    if (attention_is_latent(op->shape)) {
        head_rotate_back(query.outputs, width, row_turns(attention, row));
    }
    if (attention->team) {
        Partial *partial = teamwork_partial(attention->team, row, head);
        *partial = (Partial){.largest = query.running->largest, .total = query.running->total};
        scale_floats(query.outputs, attention->stride, attention->reading.value);
        memcpy(partial->sums, query.outputs, width * sizeof(float));
        return;
    }
    scale_floats(query.outputs, attention->stride, attention->reading.value / query.running->total);
    if (op->gated) {
        const float *gates = query_head(op, row, head) + op->shape.head_width;
        attention->cpu->routines->sigmoid_gate(query.outputs, gates, width);
    }
    memcpy(row_at(op->output, row) + head * width, query.outputs, width * sizeof(float));
}

static void attend_block(void *context, int index, int thread)
{
    const Attention *attention = context;
    int heads = attention->heads_per_task;
    /* A sequence's later blocks take longer, so they go first. */
    Block block = attention->blocks[attention->block_count - 1 - index % attention->block_count];
    int first_head = index / attention->block_count * heads;
    Task task = {
        .attention = attention,
        .block = block,
        .queries = queries_from(attention, attention->all_queries,
                                (size_t)thread * attention->most_queries),
        .cache = head_cache(attention, block.first_row, first_head / attention->group),
        .room =
            attention->gathered + thread * head_page_bytes(attention->format, attention->op->shape),
    };
    for (int i = 0; i < block.row_count * heads; i++) {
        start_query(attention, queries_from(attention, task.queries, i),
                    block.first_row + i / heads, first_head + i % heads);
    }
    attend(&task);
    for (int i = 0; i < block.row_count * heads; i++) {
        finish_query(attention, queries_from(attention, task.queries, i),
                     block.first_row + i / heads, first_head + i % heads);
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

static History plan_window(CpuDevice *cpu, const AttentionOp *op, Format format)
{
    size_t bytes = format_value_bytes(format, attention_cached_width(op->shape));
    assert(bytes % sizeof(float) == 0);
    Rows stored = take_rows(&cpu->host, cpu->host.counts.rows, (int)(bytes / sizeof(float)));
    return (History){
        cpu, {stored.data, stored.width}, op->window_ring, stored.width, op->window - 1};
}

static Attention plan(CpuDevice *cpu, const AttentionOp *op, const Teamwork *team)
{
    HostDevice *host = &cpu->host;
    int widest = MAX(op->shape.head_width, op->shape.value_width);
    if (widest > MOST_HEAD_WIDTH) {
        host_refuse(host, "head_dim is %d, and the CPU kernels take at most %d", widest,
                    MOST_HEAD_WIDTH);
    }
    Attention attention = {
        .cpu = cpu,
        .op = op,
        .format = attention_cache_format(&host->device, op->cache_scales),
        .reading = {1.0F, 1.0F},
        .group = op->shape.heads / op->shape.kv_heads,
        .stride = ROUND_UP(widest, PANEL_ROWS),
        .sparse = op->indexer.heads > 0,
        .team = team,
    };
    if (attention.format == FORMAT_E4M3) {
        attention.reading.key = op->cache_scales.key * E4M3_SHORTFALL;
        attention.reading.value = attention_is_latent(op->shape)
                                      ? attention.reading.key
                                      : op->cache_scales.value * E4M3_SHORTFALL;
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
    if (op->window > 0) {
        attention.window = plan_window(cpu, op, attention.format);
    }
    if (op->pooled.shape.ratio > 0) {
        attention.pooling = pooling_plan(cpu, op, &op->pooled);
    }
    attention.gathered =
        host_take(host, cpu->threads, head_page_bytes(attention.format, op->shape));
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
    if (op->pooled.shape.ratio > 0) {
        thread_pool_run(cpu->pool, host->counts.rows, pool_row, &attention);
        pooling_save(&attention.pooling);
    }
    int tasks = attention.block_count * op->shape.heads / attention.heads_per_task;
    thread_pool_run(cpu->pool, op->stores_only ? 0 : tasks, attend_block, &attention);
    if (op->window > 0) {
        history_save(&attention.window);
    }
    if (team && !op->stores_only) {
        teamwork_merge(team);
    }
}
