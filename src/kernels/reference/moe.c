/* The routed mixture of experts. */
#include "kernels/reference/reference.h"

/* One row's experts, best first. */
typedef struct {
    int experts[MOE_MAX_TOP_K];
    double weights[MOE_MAX_TOP_K];
    double shared_weight;
} Route;

static void score_experts(const MoeOp *op, const float *logits, double *scores)
{
    int count = op->gate_up->shape.experts;
    double highest = -INFINITY;
    double total = 0.0;
    for (int expert = 0; expert < count; expert++) {
        highest = fmax(highest, logits[expert]);
    }
    for (int expert = 0; expert < count; expert++) {
        total += exp(logits[expert] - highest);
    }
    for (int expert = 0; expert < count; expert++) {
        if (op->score == SCORE_SOFTMAX) {
            scores[expert] = exp(logits[expert] - highest) / total;
        } else if (op->score == SCORE_SIGMOID) {
            scores[expert] = reference_sigmoid(logits[expert]);
        } else {
            scores[expert] = sqrt(reference_softplus(logits[expert]));
        }
    }
}

static void choose_experts(const MoeOp *op, const float *logits, const double *scores, int *experts)
{
    double ranks[MOE_MAX_EXPERTS] = {0};
    for (int expert = 0; expert < op->gate_up->shape.experts; expert++) {
        ranks[expert] = op->choice_bias ? scores[expert] + op->choice_bias[expert] : logits[expert];
    }
    bool chosen[MOE_MAX_EXPERTS] = {0};
    for (int k = 0; k < op->top_k; k++) {
        int best = -1;
        for (int expert = 0; expert < op->gate_up->shape.experts; expert++) {
            if (!chosen[expert] && (best < 0 || ranks[expert] > ranks[best])) {
                best = expert;
            }
        }
        assert(best >= 0);
        chosen[best] = true;
        experts[k] = best;
    }
}

static Route route_row(const MoeOp *op, const Step *step, int row, const float *input)
{
    float logits[MOE_MAX_EXPERTS + MATRIX_ROW_UNIT] = {0};
    double scores[MOE_MAX_EXPERTS] = {0};
    reference_multiply(logits,
                       (Product){.matrix = op->router, .bias = op->router_bias, .input = input});
    score_experts(op, logits, scores);

    Route route = {.shared_weight = 1.0};
    if (op->experts_by_token) {
        for (int k = 0; k < op->top_k; k++) {
            route.experts[k] = moe_listed_expert(op, step, row, k);
        }
    } else {
        choose_experts(op, logits, scores, route.experts);
    }
    double total = op->score == SCORE_SOFTMAX ? 0.0 : MOE_LEAST_TOTAL;
    for (int k = 0; k < op->top_k; k++) {
        total += scores[route.experts[k]];
    }
    for (int k = 0; k < op->top_k; k++) {
        route.weights[k] = scores[route.experts[k]] / (op->renormalize ? total : 1.0) *
                           factor_or_one(op->weight_scale);
    }
    if (op->router->shape.part_count > 1) {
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
    const float *gate_up_bias;
    const float *down_bias;
} Expert;

static const float *bias_of_expert(const float *biases, const Matrix *matrix, int expert)
{
    return biases ? biases + (size_t)expert * matrix_rows(&matrix->shape) : NULL;
}

static Expert routed_expert(const MoeOp *op, int index, Narrowing narrowing)
{
    Expert expert = {
        .gate_up = op->gate_up,
        .down = op->down,
        .index = index,
        .input = narrowing,
        .hidden = narrowing,
        .gate_up_bias = bias_of_expert(op->gate_up_bias, op->gate_up, index),
        .down_bias = bias_of_expert(op->down_bias, op->down, index),
    };
    if (narrowing.bits == 4) {
        expert.hidden.input_scale = op->down_input_scales[index];
    }
    return expert;
}

static void add_expert(Mixture mixture, Expert expert, double weight)
{
    Product gate_up = {expert.gate_up, expert.index, expert.gate_up_bias, .input = mixture.input};
    reference_multiply(mixture.hidden, reference_narrowed(gate_up, expert.input, mixture.rounded));
    Product down = {expert.down, expert.index, expert.down_bias, .input = mixture.hidden};
    reference_multiply(mixture.output, reference_narrowed(down, expert.hidden, mixture.rounded));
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
        Route route = route_row(op, host->step, row, mixture.input);
        memset(mixture.sum, 0, (size_t)width * sizeof(float));
        Narrowing narrowing = reference_narrowing(host, op->narrowing, row);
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
        reference_write_row(op->output, row, mixture.sum);
    }
}
