/* Pooled rows, as the keys of an indexer or as what attention reads of the distant past. */
#include "model/blocks/blocks.h"

const Vector *pool_declare_gate_bias(Blueprint *blueprint, const char *scope, const char *name,
                                     PoolShape shape)
{
    Vector *bias = parameters_add_vector(&blueprint->parameters, VECTOR_BIAS, scope, name,
                                         shape.ratio * pool_source_width(shape));
    bias->lines = shape.ratio;
    return bias;
}

size_t pool_lay_out(PoolBlock *block, const Spread *spread, Format format, StateLayout layout)
{
    size_t bytes = spread_page_bytes(spread, pool_page_bytes(block->shape, format));
    block->rows_offset = layout_take_page(layout, bytes);
    block->ring_offset =
        layout_take_slot(layout, pool_ring_bytes(block->shape, layout.device->activation_format));
    return bytes / MAX(block->shape.ratio, PAGE_TOKENS);
}

Pooler pool_describe(const PoolBlock *block, const Pass *pass, Columns values, Columns gates)
{
    return (Pooler){
        .shape = block->shape,
        .values = values,
        .gates = gates,
        .gate_bias = vector_values(block->gate_bias),
        .value_norm = {vector_norm(block->value_norm), vector_values(block->value_bias)},
        .norm = vector_norm(block->norm),
        .rows = pass_log(pass, block->rows_offset),
        .ring = pass_slot(pass, block->ring_offset),
    };
}
