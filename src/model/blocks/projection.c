#include "model/blocks/blocks.h"

Projected projection_run(const Weight *weight, const Pass *pass, Input input, int taken)
{
    Projected projected = {.first = pass_scratch(pass, taken, matrix_rows(&weight->shape))};
    Columns *next = projected.parts;
    for (; weight; weight = weight->rest) {
        Rows rows = pass_scratch(pass, taken, matrix_rows(&weight->shape));
        LinearOp project = weight_linear(weight, input, (Output){.rows = rows});
        if (!weight_is_empty(weight)) {
            pass->device->ops->linear(pass->device, &project);
        }

        char *start = rows.data;
        for (int part = 0; part < weight->shape.part_count; part++) {
            *next++ = (Columns){.data = start, .stride = rows.width};
            start += format_value_bytes(rows.format, (size_t)weight->shape.part_rows[part]);
        }
        taken += rows.width;
    }
    return projected;
}

void groups_run(const Weight *weight, const Pass *pass, int groups, Rows input, Rows output)
{
    LinearOp project = weight_linear(weight, (Input){.rows = input}, (Output){.rows = output});
    project.groups = groups;
    if (groups > 0) {
        pass->device->ops->linear(pass->device, &project);
    }
}
