/* The ops that read matrices: the embedding, the linear, and the mixture of experts. */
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

void reference_multiply(float *output, Product product)
{
    const MatrixShape *shape = &product.matrix->shape;
    int width = matrix_output_width(shape);
    for (int i = 0; i < width; i++) {
        double value = product_row(product, i);
        output[i] =
            (float)(shape->gated ? reference_silu(value) * product_row(product, width + i) : value);
    }
}

/* `rounded` has room for the input. */
static Product narrowed(Product product, Narrowing narrowing, float *rounded)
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

static Narrowing narrowing_of_row(const HostDevice *host, Narrowing narrowing, int row)
{
    return row < host->counts.generated_rows ? (Narrowing){0} : narrowing;
}

static void write_row(Output output, int row, const float *values)
{
    float *to = reference_row(output.rows, row);
    for (int i = 0; i < output.rows.width; i++) {
        to[i] = output.add ? to[i] + values[i] : values[i];
    }
}

void reference_linear(Device *device, const LinearOp *op)
{
    HostDevice *host = host_device(device);
    int columns = op->matrix->shape.columns;
    assert(op->input.rows.width == columns);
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
        reference_multiply(output,
                           narrowed(product, narrowing_of_row(host, op->narrowing, row), rounded));
        write_row(op->output, i, output);
    }
}

/* One row's experts, best first. */
typedef struct {
    int experts[MOE_MAX_TOP_K];
    double weights[MOE_MAX_TOP_K];
    double shared_weight;
} Route;

static Route route_row(const MoeOp *op, const float *input)
{
    int expert_count = op->gate_up->shape.experts;
    float logits[MOE_MAX_EXPERTS + MATRIX_ROW_UNIT] = {0};
    reference_multiply(logits, (Product){.matrix = op->router, .input = input});

    Route route = {0};
    bool chosen[MOE_MAX_EXPERTS] = {0};
    for (int k = 0; k < op->top_k; k++) {
        int best = -1;
        for (int expert = 0; expert < expert_count; expert++) {
            if (!chosen[expert] && (best < 0 || logits[expert] > logits[best])) {
                best = expert;
            }
        }
        assert(best >= 0);
        chosen[best] = true;
        route.experts[k] = best;
    }

    double highest = logits[route.experts[0]];
    double total = 0.0;
    for (int expert = 0; expert < expert_count; expert++) {
        if (chosen[expert] || !op->renormalize) {
            total += exp(logits[expert] - highest);
        }
    }
    for (int k = 0; k < op->top_k; k++) {
        route.weights[k] = exp(logits[route.experts[k]] - highest) / total;
    }
    if (op->shared_down) {
        route.shared_weight = reference_sigmoid(logits[op->router->shape.part_rows[0]]);
    }
    return route;
}

/* One row on its way through the experts. */
typedef struct {
    float *input;
    float *hidden;
    float *rounded;
    float *output;
    float *sum;
} Mixture;

typedef struct {
    const Matrix *gate_up;
    const Matrix *down;
    int index;
    Narrowing input;
    Narrowing hidden;
} Expert;

static Expert routed_expert(const MoeOp *op, int index, Narrowing narrowing)
{
    Expert expert = {op->gate_up, op->down, index, narrowing, narrowing};
    if (narrowing.bits == 4) {
        expert.hidden.input_scale = op->down_input_scales[index];
    }
    return expert;
}

static void add_expert(Mixture mixture, Expert expert, double weight)
{
    Product gate_up = {.matrix = expert.gate_up, .expert = expert.index, .input = mixture.input};
    reference_multiply(mixture.hidden, narrowed(gate_up, expert.input, mixture.rounded));
    Product down = {.matrix = expert.down, .expert = expert.index, .input = mixture.hidden};
    reference_multiply(mixture.output, narrowed(down, expert.hidden, mixture.rounded));
    for (int i = 0; i < matrix_rows(&expert.down->shape); i++) {
        mixture.sum[i] += (float)(weight * mixture.output[i]);
    }
}

void reference_moe(Device *device, const MoeOp *op)
{
    HostDevice *host = host_device(device);
    int width = op->output.rows.width;
    assert(op->gate_up->shape.experts <= MOE_MAX_EXPERTS && op->top_k <= MOE_MAX_TOP_K);
    int shared_width = op->shared_down ? op->shared_down->shape.columns : 0;
    Mixture mixture;
    mixture.input = host_take(host, op->input.rows.width, sizeof(float));
    mixture.hidden = host_take(host, MAX(op->down->shape.columns, shared_width), sizeof(float));
    mixture.rounded =
        host_take(host, MAX(op->down->shape.columns, op->input.rows.width), sizeof(float));
    mixture.output = host_take(host, width, sizeof(float));
    mixture.sum = host_take(host, width, sizeof(float));
    if (!host_begin(host)) {
        return;
    }
    bool counted[MOE_MAX_EXPERTS] = {0};
    for (int row = 0; row < host->counts.rows; row++) {
        reference_norm(mixture.input, reference_row(op->input.rows, row), op->input.rows.width,
                       op->input.norm);
        Route route = route_row(op, mixture.input);
        memset(mixture.sum, 0, (size_t)width * sizeof(float));
        Narrowing narrowing = narrowing_of_row(host, op->narrowing, row);
        for (int k = 0; k < op->top_k; k++) {
            int expert = route.experts[k];
            add_expert(mixture, routed_expert(op, expert, narrowing), route.weights[k]);
            if (row < host->counts.generated_rows && !counted[expert]) {
                counted[expert] = true;
                host->routed_experts++;
            }
        }
        if (op->shared_down) {
            Expert shared = {.gate_up = op->shared_gate_up, .down = op->shared_down};
            add_expert(mixture, shared, route.shared_weight);
        }
        write_row(op->output, row, mixture.sum);
    }
}
