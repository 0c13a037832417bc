/* Pooled rows. A page of them is [group][channel], and a row of the ring is [values | gates]. */
#include "kernels/reference/reference.h"

enum {
    MOST_WIDTH = 1024,
};

char *reference_pooled_row(const AttentionOp *op, const Pooler *pool, Format format,
                           const int32_t *pages, int group)
{
    int last = (group + 1) * pool->shape.ratio - 1;
    int place = spread_place(&op->spread, last) / pool->shape.ratio;
    return paged_log_page(pool->rows, pages[last / PAGE_TOKENS]) +
           format_value_bytes(format, (size_t)place * pool->shape.width);
}

static void layer_norm(float *values, int width, LayerNorm norm)
{
    double sum = 0.0;
    for (int i = 0; i < width; i++) {
        sum += values[i];
    }
    for (int i = 0; i < width; i++) {
        values[i] = (float)(values[i] - sum / width);
    }
    reference_norm(values, values, width, norm.norm);
    for (int i = 0; i < width; i++) {
        values[i] += norm.bias[i];
    }
}

void reference_pool_keep(const Pooler *pool, const float *values, const float *gates, float *kept)
{
    int width = pool_source_width(pool->shape);
    memcpy(kept, values, width * sizeof *kept);
    if (pool->value_norm.norm.weight) {
        layer_norm(kept, width, pool->value_norm);
    }
    if (pool->shape.gated) {
        memcpy(kept + width, gates, width * sizeof *kept);
    }
}

static double pool_channel(const Pooler *pool, Ring ring, int last, int channel)
{
    PoolShape shape = pool->shape;
    int width = pool_source_width(shape);
    double highest = -INFINITY;
    double total = 0.0;
    double sum = 0.0;
    for (int position = MAX(last - pool_history(shape), 0); position <= last; position++) {
        bool is_own = last - position < shape.ratio;
        int column = shape.overlaps && is_own ? shape.width + channel : channel;
        const float *kept = ring_row(ring, position);
        double gate = 0.0;
        if (shape.gated) {
            gate = (double)kept[width + column] +
                   pool->gate_bias[position % shape.ratio * width + column];
        }
        double shrink = exp(highest - fmax(highest, gate));
        highest = fmax(highest, gate);
        total = total * shrink + exp(gate - highest);
        sum = sum * shrink + exp(gate - highest) * kept[column];
    }
    return sum / total;
}

void reference_pool_group(const Pooler *pool, Rope rope, Ring ring, RopePlace first, float *pooled)
{
    PoolShape shape = pool->shape;
    int last = first.position + shape.ratio - 1;
    for (int channel = 0; channel < shape.width; channel++) {
        pooled[channel] = (float)pool_channel(pool, ring, last, channel);
    }
    reference_prepare_head(pooled, shape.width, pool->norm, rope, first);
}

void reference_pool_row(const AttentionOp *op, const Pooler *pool, float scale, const Step *step,
                        int row)
{
    PoolShape shape = pool->shape;
    int last = step_rows(step)[row].position;
    Ring ring = reference_ring(pool->ring, step, row, pool_history(shape), pool_ring_width(shape));
    reference_pool_keep(pool, reference_columns(pool->values, row),
                        shape.gated ? reference_columns(pool->gates, row) : NULL,
                        ring_row(ring, last));
    if ((last + 1) % shape.ratio != 0 || !spread_holds(&op->spread, last)) {
        return;
    }
    assert(shape.width <= MOST_WIDTH);
    float pooled[MOST_WIDTH] = {0};
    reference_pool_group(pool, op->rope, ring, rope_group_place(step, row, shape.ratio), pooled);
    Format format = scale > 0 ? FORMAT_E4M3 : FORMAT_F32;
    reference_store(
        reference_pooled_row(op, pool, format, step_row_pages(step, row), last / shape.ratio),
        pooled, shape.width, scale);
}
