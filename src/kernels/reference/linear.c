/* The ops that read matrices: the embedding and the linear. */
#include "kernels/narrow.h"
#include "kernels/reference/reference.h"

void reference_embed(Device *device, const EmbedOp *op)
{
    HostDevice *host = host_device(device);
    if (!host_begin(host)) {
        return;
    }
    for (int row = 0; row < host->counts.rows; row++) {
        int index = host_log_token(host, op->tokens, row) - op->first_token;
        if (!op->table) {
            continue;
        }
        bool is_here = index >= 0 && index < matrix_rows(&op->table->shape);
        for (int i = 0; i < op->output.width; i++) {
            reference_row(op->output, row)[i] =
                is_here ? reference_weights(op->table, 0, index)[i] : 0;
        }
    }
}

void reference_norm(float *output, const float *input, int width, Norm norm)
{
    double scale = 1.0 / sqrt(reference_dot(input, input, width) / width + norm.epsilon);
    for (int i = 0; i < width; i++) {
        output[i] = norm.weight ? (float)(input[i] * scale * norm.weight[i]) : input[i];
    }
}

/* A code times a block's scale has six bits, so rounding to BF16 finds it again. */
static double dot_with_rounded_weights(Product product, int row)
{
    const float *weights = reference_weights(product.matrix, product.expert, row);
    float global = reference_scales(product.matrix, product.expert)[row].global;
    double sum = 0.0;
    for (int i = 0; global != 0 && i < product.matrix->shape.columns; i++) {
        float unscaled = bf16_to_float(bf16_from_float(weights[i] / global));
        sum += (double)narrow_weight(unscaled, product.weight_factor) * product.input[i];
    }
    return sum * global;
}

static double product_row(Product product, int row)
{
    const float *weights = reference_weights(product.matrix, product.expert, row);
    double sum = product.weight_factor != 0
                     ? dot_with_rounded_weights(product, row)
                     : reference_dot(weights, product.input, product.matrix->shape.columns);
    return product.bias ? sum + product.bias[row] : sum;
}

static double activate(Activation activation, double gate, double up)
{
    if (activation.limit > 0) {
        gate = fmin(gate, activation.limit);
        up = fmax(fmin(up, activation.limit), -activation.limit);
    }
    double slope = factor_or_one(activation.slope);
    return gate * reference_sigmoid(slope * gate) * (up + activation.up_offset);
}

void reference_multiply(float *output, Product product)
{
    const MatrixShape *shape = &product.matrix->shape;
    int width = matrix_output_width(shape);
    for (int i = 0; i < width; i++) {
        double value = product_row(product, i);
        if (shape->gated) {
            value = activate(shape->activation, value, product_row(product, width + i));
        }
        output[i] = (float)value;
    }
}

Product reference_narrowed(Product product, Narrowing narrowing, float *rounded)
{
    if (narrowing.bits == 0) {
        return product;
    }
    const MatrixShape *shape = &product.matrix->shape;
    assert(narrowing.bits == 4 ? shape->format == FORMAT_NVFP4 : format_is_fp4(shape->format));
    product.input = memcpy(rounded, product.input, shape->columns * sizeof *rounded);
    narrow_row(rounded, shape->columns, narrowing.bits, narrowing.input_scale);
    if (narrowing.bits == 8) {
        float largest = 0;
        for (int row = 0; row < matrix_rows(shape); row++) {
            largest = MAX(largest, reference_scales(product.matrix, product.expert)[row].largest);
        }
        product.weight_factor = narrow_weight_factor(largest);
    }
    return product;
}

Narrowing reference_narrowing(const HostDevice *host, Narrowing narrowing, int row)
{
    return row < host->counts.generated_rows ? (Narrowing){0} : narrowing;
}

void reference_write_row(Output output, int row, const float *values)
{
    float *to = reference_row(output.rows, row);
    for (int i = 0; i < output.rows.width; i++) {
        to[i] = output.add ? to[i] + values[i] : values[i];
    }
}

static void multiply_groups(float *output, Product product, int groups)
{
    const MatrixShape *shape = &product.matrix->shape;
    const float *input = product.input;
    for (int i = 0; i < matrix_rows(shape); i++) {
        product.input = input + i / (matrix_rows(shape) / groups) * shape->columns;
        output[i] = (float)product_row(product, i);
    }
}

void reference_linear(Device *device, const LinearOp *op)
{
    HostDevice *host = host_device(device);
    int columns = op->matrix->shape.columns * MAX(op->groups, 1);
    assert(op->groups > 0 ? op->input.rows.width >= columns : op->input.rows.width == columns);
    assert(op->output.rows.width == matrix_output_width(&op->matrix->shape));
    float *input = host_take(host, columns, sizeof *input);
    float *rounded = host_take(host, columns, sizeof *rounded);
    float *output = host_take(host, op->output.rows.width, sizeof *output);
    if (!host_begin(host)) {
        return;
    }
    int count = op->samples_only ? host->counts.samples : host->counts.rows;
    for (int i = 0; i < count; i++) {
        int row = op->samples_only ? step_samples(host->step)[i].row : i;
        reference_norm(input, reference_row(op->input.rows, row), columns, op->input.norm);
        Product product = {.matrix = op->matrix, .bias = op->bias, .input = input};
        if (op->groups > 0) {
            multiply_groups(output, product, op->groups);
        } else {
            reference_multiply(
                output, reference_narrowed(product, reference_narrowing(host, op->narrowing, row),
                                           rounded));
        }
        reference_write_row(op->output, i, output);
    }
}
