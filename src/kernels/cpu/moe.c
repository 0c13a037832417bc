/* The routed mixture of experts.
 *
 * Each row makes top_k choices. A counting sort gives every choice a place, with those of one
 * expert side by side, so that an expert's weights are read once for all its rows. The two products
 * work on places. Each row then gathers its own, best first. A shared expert is two dense products.
 *
 * A long prompt is taken SLAB_ROWS at a time, which bounds the scratch memory. */
#include <math.h>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/product.h"
#include "kernels/sampling.h"

enum {
    SLAB_ROWS = 512,
};

typedef struct {
    int32_t expert;
    int32_t place;
    float weight;
} Choice;

typedef struct {
    CpuDevice *cpu;
    const MoeOp *op;
    int experts;
    int first_row;          /* of the slab */
    Choice *choices;        /* [slab row][top_k], best first */
    int32_t *sources;       /* the slab row of each place */
    int32_t *expert_starts; /* [experts + 1] */
    Product router;
    Product gate_up;
    Product down;
    Product shared_gate_up;
    Product shared_down;
} Moe;

static Output take_output(HostDevice *host, int rows, const Matrix *matrix)
{
    return (Output){.rows = take_rows(host, rows, matrix_output_width(&matrix->shape))};
}

static void plan_shared_expert(Moe *moe, int rows)
{
    HostDevice *host = &moe->cpu->host;
    const MoeOp *op = moe->op;
    moe->shared_gate_up = (Product){
        .matrix = op->shared_gate_up,
        .input = op->input,
        .output = take_output(host, rows, op->shared_gate_up),
    };
    moe->shared_down = (Product){
        .matrix = op->shared_down,
        .input = {.rows = moe->shared_gate_up.output.rows},
        .output = take_output(host, rows, op->shared_down),
    };
    product_plan(&moe->shared_gate_up, moe->cpu, rows);
    product_plan(&moe->shared_down, moe->cpu, rows);
}

static void plan(Moe *moe)
{
    HostDevice *host = &moe->cpu->host;
    const MoeOp *op = moe->op;
    int rows = MIN(host->counts.rows, SLAB_ROWS);
    int places = rows * op->top_k;
    moe->choices = host_take(host, places, sizeof *moe->choices);
    moe->sources = host_take(host, places, sizeof *moe->sources);
    moe->expert_starts = host_take(host, moe->experts + 1, sizeof *moe->expert_starts);
    moe->router = (Product){
        .matrix = op->router,
        .input = op->input,
        .bias = op->router_bias,
        .output = take_output(host, rows, op->router),
    };
    moe->gate_up = (Product){
        .matrix = op->gate_up,
        .input = op->input,
        .bias = op->gate_up_bias,
        .output = take_output(host, places, op->gate_up),
        .sources = moe->sources,
        .expert_starts = moe->expert_starts,
        .narrowing = op->narrowing,
        .origins = moe->sources,
    };
    moe->down = (Product){
        .matrix = op->down,
        .input = {.rows = moe->gate_up.output.rows},
        .bias = op->down_bias,
        .output = take_output(host, places, op->down),
        .expert_starts = moe->expert_starts,
        .narrowing = op->narrowing,
        .input_scales = op->down_input_scales,
        .origins = moe->sources,
    };
    product_plan(&moe->router, moe->cpu, rows);
    product_plan(&moe->gate_up, moe->cpu, places);
    product_plan(&moe->down, moe->cpu, places);
    if (op->shared_down) {
        plan_shared_expert(moe, rows);
    }
}

static float score_of(const MoeOp *op, float logit)
{
    return op->score == SCORE_SIGMOID ? sigmoid(logit) : sqrtf(softplus(logit));
}

static void choose_experts(const Moe *moe, int row, const float *logits, Choice *choices)
{
    const MoeOp *op = moe->op;
    if (op->experts_by_token) {
        for (int k = 0; k < op->top_k; k++) {
            choices[k].expert = moe_listed_expert(op, moe->cpu->host.step, moe->first_row + row, k);
        }
        return;
    }
    float biased[MOE_MAX_EXPERTS];
    for (int expert = 0; op->choice_bias && expert < moe->experts; expert++) {
        biased[expert] = score_of(op, logits[expert]) + op->choice_bias[expert];
    }
    uint64_t best[MOE_MAX_TOP_K];
    rank_best(op->choice_bias ? biased : logits, moe->experts, best, op->top_k);
    for (int k = 0; k < op->top_k; k++) {
        choices[k].expert = sampling_key_token(best[k]);
    }
}

static void route_row(void *context, int row, int thread)
{
    (void)thread;
    const Moe *moe = context;
    const MoeOp *op = moe->op;
    const Routines *routines = moe->cpu->routines;
    float *logits = row_at(moe->router.output.rows, row);
    Choice *choices = moe->choices + row * op->top_k;
    choose_experts(moe, row, logits, choices);

    bool is_softmax = op->score == SCORE_SOFTMAX;
    float of_all = 1.0F;
    if (is_softmax) {
        of_all = routines->exponentiate(logits, logits, moe->experts,
                                        routines->maximum(logits, moe->experts));
    }
    float of_chosen = is_softmax ? 0.0F : MOE_LEAST_TOTAL;
    for (int k = 0; k < op->top_k; k++) {
        float logit = logits[choices[k].expert];
        choices[k].weight = is_softmax ? logit : score_of(op, logit);
        of_chosen += choices[k].weight;
    }
    for (int k = 0; k < op->top_k; k++) {
        choices[k].weight /= op->renormalize ? of_chosen : of_all;
        choices[k].weight *= factor_or_one(op->weight_scale);
    }
}

static void sort_by_expert(const Moe *moe, int rows)
{
    int top_k = moe->op->top_k;
    int32_t *starts = moe->expert_starts;
    memset(starts, 0, (moe->experts + 1) * sizeof *starts);
    for (int i = 0; i < rows * top_k; i++) {
        starts[moe->choices[i].expert]++;
    }
    for (int expert = 1; expert <= moe->experts; expert++) {
        starts[expert] += starts[expert - 1];
    }
    /* Each entry is now its expert's end, and counts down to its start. */
    for (int i = rows * top_k - 1; i >= 0; i--) {
        Choice *choice = &moe->choices[i];
        choice->place = --starts[choice->expert];
        moe->sources[choice->place] = i / top_k;
    }
}

static void combine_row(void *context, int row, int thread)
{
    (void)thread;
    const Moe *moe = context;
    const MoeOp *op = moe->op;
    size_t width = op->output.rows.width;
    const float *results = moe->down.output.rows.data;
    const Choice *choices = moe->choices + row * op->top_k;
    float *output = (float *)op->output.rows.data + (moe->first_row + row) * width;

    for (size_t first = 0; first < width; first += PANEL_ROWS) {
        float sums[PANEL_ROWS] = {0};
        for (int k = 0; k < op->top_k; k++) {
            for (int i = 0; i < PANEL_ROWS; i++) {
                sums[i] += choices[k].weight * results[choices[k].place * width + first + i];
            }
        }
        if (op->output.add) {
            for (int i = 0; i < PANEL_ROWS; i++) {
                sums[i] += output[first + i];
            }
        }
        memcpy(output + first, sums, sizeof sums);
    }
    if (op->shared_down) {
        const MatrixShape *router = &op->router->shape;
        const float *logits = row_at(moe->router.output.rows, row);
        float gate = router->part_count > 1 ? sigmoid(logits[router->part_rows[0]]) : 1.0F;
        add_scaled(output, row_at(moe->shared_down.output.rows, row), (int)width, gate);
    }
}

static void run_slab(Moe *moe, int rows)
{
    const Rows *input = &moe->op->input.rows;
    float *slab = (float *)input->data + (size_t)moe->first_row * input->width;
    moe->router.input.rows.data = slab;
    moe->gate_up.input.rows.data = slab;
    moe->gate_up.generated_rows = moe->cpu->host.counts.generated_rows - moe->first_row;
    moe->down.generated_rows = moe->gate_up.generated_rows;

    product_run(&moe->router, rows);
    thread_pool_run(moe->cpu->pool, rows, route_row, moe);
    sort_by_expert(moe, rows);
    product_run(&moe->gate_up, rows * moe->op->top_k);
    product_run(&moe->down, rows * moe->op->top_k);
    if (moe->op->shared_down) {
        moe->shared_gate_up.input.rows.data = slab;
        product_run(&moe->shared_gate_up, rows);
        product_run(&moe->shared_down, rows);
    }
    thread_pool_run(moe->cpu->pool, rows, combine_row, moe);
}

static void count_routed_experts(const Moe *moe, int rows, bool *counted)
{
    HostDevice *host = &moe->cpu->host;
    int generated = MIN(rows, host->counts.generated_rows - moe->first_row);
    for (int i = 0; i < generated * moe->op->top_k; i++) {
        host->routed_experts += !counted[moe->choices[i].expert];
        counted[moe->choices[i].expert] = true;
    }
}

void cpu_moe(Device *device, const MoeOp *op)
{
    Moe moe = {.cpu = cpu_device(device), .op = op, .experts = op->gate_up->shape.experts};
    assert(moe.experts <= MOE_MAX_EXPERTS && op->top_k <= MIN(moe.experts, MOE_MAX_TOP_K));
    assert(op->output.rows.width % PANEL_ROWS == 0);
    HostDevice *host = &moe.cpu->host;
    plan(&moe);
    if (!host_begin(host)) {
        return;
    }
    bool counted[MOE_MAX_EXPERTS] = {false};
    for (; moe.first_row < host->counts.rows; moe.first_row += SLAB_ROWS) {
        int rows = MIN(SLAB_ROWS, host->counts.rows - moe.first_row);
        run_slab(&moe, rows);
        count_routed_experts(&moe, rows, counted);
    }
}
