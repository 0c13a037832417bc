/* Routing has two stages. A warp chooses one row's experts, with the logits in its registers. Then
 * a block with a thread for each expert sorts the pairs into groups by counting. The order of the
 * pairs within an expert is left to the atomics, since no sum depends on it.
 *
 * For a few rows, one block does both stages. For many, several blocks each count all the pairs,
 * and share the placing of them by expert. */
#include "kernels/cuda/routing.cuh"

namespace
{

constexpr int THREADS = MOE_MAX_EXPERTS;
constexpr int WARPS = THREADS / WARP;
constexpr int CHOOSE_WARPS = 4;
constexpr int GROUPING_BLOCKS = 32;
constexpr int MOST_UNSORTED_ROWS = 4;

/* A score that depends on no other expert's. */
template <ScoreKind KIND>
__device__ float own_score(float logit)
{
    if (KIND == SCORE_SIGMOID) {
        return sigmoid(logit);
    }
    float small = __expf(-fabsf(logit)); /* 1 + small would lose its bits */
    float series = small * (1.0F - small * (0.5F - small * (1.0F / 3)));
    float softplus = fmaxf(logit, FLT_MIN) + (small < 0.03F ? series : __logf(1.0F + small));
    return softplus * rsqrtf(softplus);
}

__device__ int listed_expert(const Routing &routing, int row)
{
    int position = step_rows(routing.step)[row].position;
    size_t token = *token_log_entry(routing.tokens, step_row_pages(routing.step, row), position);
    const float *experts = routing.experts_by_token + token * routing.top_k;
    return lane_index() < routing.top_k ? static_cast<int>(experts[lane_index()]) : NO_EXPERT;
}

/* Trained biases may share a large offset, which would leave a key few bits for the rest. */
template <int HELD, ScoreKind KIND>
__device__ int best_expert(const Routing &routing, const float *logits)
{
    const float *biases = routing.choice_bias;
    Ranking<HELD> ranking;
    ranking.rank(routing, [&](uint32_t expert) {
        return own_score<KIND>(logits[expert]) + (biases ? biases[expert] - biases[0] : 0.0F);
    });
    int expert = NO_EXPERT;
#pragma unroll 1
    for (int choice = 0; choice < routing.top_k; choice++) {
        int next = ranking.next();
        expert = choice == lane_index() ? next : expert;
    }
    return expert;
}

/* As choose_experts(), with no softmax. */
template <int HELD, ScoreKind KIND>
__device__ Choice choose_by_own_scores(const Routing &routing, int row)
{
    const float *logits = row_at<float>(routing.logits, row);
    int expert = routing.experts_by_token ? listed_expert(routing, row)
                                          : best_expert<HELD, KIND>(routing, logits);
    float score = expert == NO_EXPERT ? 0.0F : own_score<KIND>(logits[expert]);
    float total = routing.renormalize ? reduce_lanes(score, Add()) + MOE_LEAST_TOTAL : 1.0F;
    return {expert, score / total * routing.weight_scale};
}

template <int HELD>
__device__ Choice choose(const Routing &routing, int row)
{
    switch (routing.score) {
    case SCORE_SOFTMAX:
        return choose_experts<HELD>(routing, row);
    case SCORE_SIGMOID:
        return choose_by_own_scores<HELD, SCORE_SIGMOID>(routing, row);
    default:
        return choose_by_own_scores<HELD, SCORE_ROOT_SOFTPLUS>(routing, row);
    }
}

/* Lane i stores choice i, and returns its expert. */
template <int HELD>
__device__ int store_choices(const Routing &routing, int row)
{
    Choice choice = choose<HELD>(routing, row);
    if (choice.expert != NO_EXPERT) {
        routing.chosen[row * routing.top_k + lane_index()] = choice.expert;
        routing.weights[row * routing.top_k + lane_index()] = choice.weight;
    }
    return choice.expert;
}

/* Calls visit(pair, expert) on every pair. */
template <typename Visit>
__device__ void for_each_pair(const Routing &routing, int end_row, Visit visit)
{
    constexpr int BATCH = 8; /* loads that wait together */
    int end = end_row * routing.top_k;
    for (int first = routing.rows.first * routing.top_k + threadIdx.x; first < end;
         first += BATCH * THREADS) {
        int experts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            experts[i] =
                first + i * THREADS < end ? routing.chosen[first + i * THREADS] : NO_EXPERT;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (experts[i] != NO_EXPERT) {
                visit(first + i * THREADS, experts[i]);
            }
        }
    }
}

/* The grid is a power of two. */
__device__ bool is_mine(int expert)
{
    return (expert & (gridDim.x - 1)) == blockIdx.x;
}

/* `cursors` comes in as each expert's number of pairs. */
__device__ void group_pairs(const Routing &routing, int end_row, int *cursors,
                            int32_t *routed_experts)
{
    const Groups &groups = routing.groups;
    int expert = threadIdx.x;
    int pairs = cursors[expert];
    int distinct = __syncthreads_count(pairs > 0);
    if (!routing.rows.prompt && blockIdx.x == 0 && threadIdx.x == 0) {
        atomicAdd(routed_experts, distinct);
    }
    if (groups.size == 1) {
        return;
    }
    int count = DIVIDE_UP(pairs, groups.size);
    int total = 0;
    int first = sum_before(count, &total);
    cursors[expert] = first * groups.size;
    if (is_mine(expert)) {
        for (int group = first; group < first + count; group++) {
            groups.experts[group] = expert;
        }
        for (int member = pairs; member < count * groups.size; member++) {
            groups.pairs[first * groups.size + member] = NO_ROW;
        }
        for (int group = total + expert; group < groups.capacity; group += THREADS) {
            groups.experts[group] = NO_EXPERT;
        }
    }
    __syncthreads();
    for_each_pair(routing, end_row, [&](int pair, int chosen) {
        if (is_mine(chosen)) {
            groups.pairs[atomicAdd(&cursors[chosen], 1)] = pair;
        }
    });
}

/* For up to WARPS rows. */
template <int HELD>
__global__ void __launch_bounds__(THREADS)
    route_kernel(const __grid_constant__ Routing routing, int32_t *routed_experts)
{
    __shared__ int counts[MOE_MAX_EXPERTS];
    counts[threadIdx.x] = 0;
    int row = routing.rows.first + warp_index();
    int end_row = *routing.rows.end;
    if (routing.choice_bias && warp_index() == 0) {
        prefetch(routing.choice_bias, routing.experts / 4 * 16);
    }
    __syncthreads();
    wait_for_input();
    int expert = row < end_row ? store_choices<HELD>(routing, row) : NO_EXPERT;
    if (expert != NO_EXPERT) {
        atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
    group_pairs(routing, end_row, counts, routed_experts);
}

template <int HELD>
__global__ void __launch_bounds__(CHOOSE_WARPS *WARP)
    choose_kernel(const __grid_constant__ Routing routing)
{
    int row = routing.rows.first + blockIdx.x * CHOOSE_WARPS + warp_index();
    bool present = row < *routing.rows.end;
    wait_for_input();
    if (present) {
        store_choices<HELD>(routing, row);
    }
}

__global__ void __launch_bounds__(THREADS)
    group_kernel(const __grid_constant__ Routing routing, int32_t *routed_experts)
{
    __shared__ int counts[MOE_MAX_EXPERTS];
    counts[threadIdx.x] = 0;
    int end_row = *routing.rows.end;
    __syncthreads();
    wait_for_input();
    for_each_pair(routing, end_row, [&](int, int expert) { atomicAdd(&counts[expert], 1); });
    __syncthreads();
    group_pairs(routing, end_row, counts, routed_experts);
}

template <int HELD>
void launch_routing(CudaDevice *gpu, const Routing &routing)
{
    int rows = routing.rows.capacity;
    if (rows <= WARPS) {
        launch(gpu, route_kernel<HELD>, {1, THREADS, 0}, routing, gpu->pass.routed_experts);
        return;
    }
    dim3 blocks(DIVIDE_UP(rows, CHOOSE_WARPS));
    launch(gpu, choose_kernel<HELD>, {blocks, CHOOSE_WARPS * WARP, 0}, routing);
    launch(gpu, group_kernel, {GROUPING_BLOCKS, THREADS, 0}, routing, gpu->pass.routed_experts);
}

/* An expert that several of the rows choose is then read for each. */
bool stays_unsorted(const CudaDevice *gpu, const MoeOp *op, RowRange rows)
{
    bool are_few = rows.capacity <= MOST_UNSORTED_ROWS;
    return are_few && !rows.prompt && pairs_fit(gpu, op->gate_up) && pairs_fit(gpu, op->down);
}

} // namespace

Routing plan_routing(Scratch *scratch, const MoeOp *op, RowRange rows)
{
    Routing routing = {};
    routing.rows = rows;
    routing.experts = op->gate_up->shape.experts;
    routing.top_k = op->top_k;
    routing.renormalize = op->renormalize;
    routing.has_shared_gate = op->router->shape.part_count > 1;
    routing.score = op->score;
    routing.weight_scale = factor_or_one(op->weight_scale);
    routing.choice_bias = op->choice_bias;
    routing.experts_by_token = op->experts_by_token;
    routing.tokens = op->tokens;
    routing.step = scratch->gpu->pass.step;
    assert(op->score != SCORE_SOFTMAX || (!op->choice_bias && !op->experts_by_token));
    size_t pairs_to_end = static_cast<size_t>(rows.first + rows.capacity) * op->top_k;
    routing.chosen = scratch->take<int32_t>(pairs_to_end);
    routing.weights = scratch->take<float>(pairs_to_end);

    int pairs = rows.capacity * op->top_k;
    if (stays_unsorted(scratch->gpu, op, rows)) {
        routing.groups = {1, pairs, routing.chosen};
        return routing;
    }
    /* Room for twice an expert's fair share, so that most experts are read by one group. */
    int fair_share = DIVIDE_UP(pairs, routing.experts);
    Groups &groups = routing.groups;
    int prompt_size =
        scratch->gpu->has_wgmma && op->narrowing.bits != 4 ? HOPPER_GROUP : PROMPT_GROUP;
    groups.size =
        rows.prompt ? prompt_size : generated_group_size(MIN(rows.capacity, 2 * fair_share));
    int used = MIN(routing.experts, pairs);
    groups.capacity = used + (pairs - used) / groups.size;
    /* Sized for any size of group, so that fewer rows never take more. */
    groups.experts = scratch->take<int32_t>(used + pairs / MMA_ROWS);
    groups.pairs = scratch->take<int32_t>(used * prompt_size + pairs);
    return routing;
}

void route(CudaDevice *gpu, const Routing &routing)
{
    with_logits_held(routing,
                     [&](auto held) { launch_routing<decltype(held)::value>(gpu, routing); });
}
