/* Queries that come through a narrow, normed middle, with an indexer's beside them. */
#include "model/blocks/blocks.h"

LowRank low_rank_declare(Blueprint *blueprint, const char *scope, const LowRankSpec *spec)
{
    WeightSpec down = {
        .role = WEIGHT_MIXER_IN,
        .scope = scope,
        .parts = {{.name = "q_a_proj", .rows = spec->rank, .cut = spec->whole}},
        .columns = blueprint->hidden,
    };
    WeightSpec up = {
        .role = WEIGHT_MIXER_IN,
        .scope = scope,
        .parts = {spec->queries, spec->index_queries},
        .columns = spec->rank,
    };
    LowRank block;
    block.down = parameters_add_weight(&blueprint->parameters, &down);
    block.norm = norm_declare(blueprint, VECTOR_INNER_NORM, scope, spec->norm, spec->rank);
    block.up = parameters_add_weight(&blueprint->parameters, &up);
    block.scratch_width = 2 * spec->rank + matrix_rows(&block.up->shape);
    return block;
}

Projected low_rank_run(const LowRank *block, const Pass *pass, Input input, int taken)
{
    Rows middle = pass_scratch_floats(pass, taken, block->up->shape.columns);
    LinearOp down = weight_linear(block->down, input, (Output){.rows = middle});
    pass->device->ops->linear(pass->device, &down);
    return projection_run(block->up, pass, (Input){middle, vector_norm(block->norm)},
                          taken + 2 * middle.width);
}
