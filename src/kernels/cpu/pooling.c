/* A pool's share of a slot is the ring of values, and then that of gates. */
#include "kernels/cpu/pooling.h"

#include "kernels/cpu/floats.h"
#include "kernels/cpu/heads.h"

Pooling pooling_plan(CpuDevice *cpu, const AttentionOp *op, const Pooler *pool)
{
    if (pool->shape.width > MOST_HEAD_WIDTH) {
        host_refuse(&cpu->host, "pooled rows have %d channels, and the CPU kernels take at most %d",
                    pool->shape.width, MOST_HEAD_WIDTH);
    }
    int width = pool_source_width(pool->shape);
    int length = pool_history(pool->shape);
    Pooling pooling = {
        .op = op,
        .pool = pool,
        .values = {cpu, pool->values, pool->ring, width, length},
        .gates = {cpu, pool->gates, pool->ring, width, length},
    };
    if (pool->ring.base) {
        pooling.gates.ring.base += ring_bytes(length, width, FORMAT_F32);
    }
    return pooling;
}

static void layer_norm(const Routines *routines, float *values, int width, LayerNorm norm)
{
    float sum = 0.0F;
    for (int i = 0; i < width; i++) {
        sum += values[i];
    }
    for (int i = 0; i < width; i++) {
        values[i] -= sum / (float)width;
    }
    routines->normalize(values, values, width, norm.norm);
    add_scaled(values, norm.bias, width, 1.0F);
}

/* Where the columns start that count, of the position so far back from a group's last. */
static int first_column(PoolShape shape, int back)
{
    return shape.overlaps && back < shape.ratio ? shape.width : 0;
}

static void read_values(const Pooling *pooling, int row, int back, float *values)
{
    const Pooler *pool = pooling->pool;
    int width = pool->shape.width;
    memcpy(values, history_row(&pooling->values, row, back) + first_column(pool->shape, back),
           width * sizeof *values);
    if (pool->value_norm.norm.weight) {
        layer_norm(pooling->values.cpu->routines, values, width, pool->value_norm);
    }
}

/* With their bias. */
static void read_gates(const Pooling *pooling, int row, int back, float *gates)
{
    PoolShape shape = pooling->pool->shape;
    int column = first_column(shape, back);
    int place = shape.ratio - 1 - back % shape.ratio;
    memcpy(gates, history_row(&pooling->gates, row, back) + column, shape.width * sizeof *gates);
    add_scaled(gates, pooling->pool->gate_bias + place * pool_source_width(shape) + column,
               shape.width, 1.0F);
}

static void add_by_gates(const Pooling *pooling, int row, int positions, float *pooled)
{
    int width = pooling->pool->shape.width;
    float values[MOST_HEAD_WIDTH];
    float gates[MOST_HEAD_WIDTH];
    float largest[MOST_HEAD_WIDTH];
    float totals[MOST_HEAD_WIDTH] = {0};
    read_gates(pooling, row, 0, largest);
    for (int back = 1; back < positions; back++) {
        read_gates(pooling, row, back, gates);
        for (int i = 0; i < width; i++) {
            largest[i] = MAX(largest[i], gates[i]);
        }
    }
    for (int back = positions - 1; back >= 0; back--) {
        read_values(pooling, row, back, values);
        read_gates(pooling, row, back, gates);
        add_scaled(gates, largest, width, -1.0F);
        pooling->values.cpu->routines->exponentiate(gates, gates, width, 0.0F);
        add_scaled(totals, gates, width, 1.0F);
        add_products(pooled, gates, values, width);
    }
    for (int i = 0; i < width; i++) {
        pooled[i] /= totals[i];
    }
}

static void add_evenly(const Pooling *pooling, int row, int positions, float *pooled)
{
    float values[MOST_HEAD_WIDTH];
    for (int back = positions - 1; back >= 0; back--) {
        read_values(pooling, row, back, values);
        add_scaled(pooled, values, pooling->pool->shape.width, 1.0F / (float)positions);
    }
}

bool pooling_make(const Pooling *pooling, int row, float *pooled)
{
    const CpuDevice *cpu = pooling->values.cpu;
    PoolShape shape = pooling->pool->shape;
    int length = step_rows(cpu->host.step)[row].position + 1;
    if (length % shape.ratio != 0 || !spread_holds(&pooling->op->spread, length - 1)) {
        return false;
    }
    int positions = MIN(length, pool_history(shape) + 1);
    memset(pooled, 0, shape.width * sizeof *pooled);
    (shape.gated ? add_by_gates : add_evenly)(pooling, row, positions, pooled);
    float turns[MOST_HEAD_WIDTH];
    RopePlace first = rope_group_place(cpu->host.step, row, shape.ratio);
    head_norm_and_rotate(cpu, pooled, shape.width, pooling->pool->norm,
                         rope_turns(&pooling->op->rope, first, turns));
    return true;
}

void pooling_save(const Pooling *pooling)
{
    history_save(&pooling->values);
    if (pooling->pool->shape.gated) {
        history_save(&pooling->gates);
    }
}

PoolPlace pooling_place(const Pooling *pooling, const int32_t *pages, int group)
{
    int ratio = pooling->pool->shape.ratio;
    int last = (group + 1) * ratio - 1;
    return (PoolPlace){paged_log_page(pooling->pool->rows, pages[last / PAGE_TOKENS]),
                       spread_place(&pooling->op->spread, last) / ratio};
}
