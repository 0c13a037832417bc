/* From router logits to the groups that the experts' products take. */
#pragma once

#include "kernels/cuda/product.cuh"

struct Routing {
    RowRange rows;
    Rows logits;
    int experts;
    int top_k;
    bool renormalize;
    bool has_shared_gate;
    ScoreKind score;
    float weight_scale;
    const float *choice_bias;
    /* As in the op. */
    const float *experts_by_token;
    PagedLog tokens;
    const Step *step;

    int32_t *chosen; /* [pair]: the expert */
    float *weights;  /* [pair] */
    Groups groups;
};

/* Takes the memory for routing these rows, but for the logits. */
Routing plan_routing(Scratch *scratch, const MoeOp *op, RowRange rows);

void route(CudaDevice *gpu, const Routing &routing);

/* Calls `run` with the number of logits that a lane holds, as a compile-time constant. */
template <typename Run>
void with_logits_held(const Routing &routing, Run run)
{
    if (routing.experts <= 4 * WARP) {
        run(std::integral_constant<int, 4>());
    } else if (routing.experts <= 8 * WARP) {
        run(std::integral_constant<int, 8>());
    } else if (routing.experts <= 16 * WARP) {
        run(std::integral_constant<int, 16>());
    } else {
        run(std::integral_constant<int, MOE_MAX_EXPERTS / WARP>());
    }
}

struct Choice {
    int expert;
    float weight;
};

/* Of the shared expert. Logits are read past L1, like groups. */
__device__ inline float shared_weight(const Routing &routing, int row)
{
    const float *logit = row_at<float>(routing.logits, row) + ROUND_UP(routing.experts, BAND_ROWS);
    return routing.has_shared_gate ? sigmoid(__ldcg(logit)) : 1.0F;
}

/* A warp goes through one row's experts, from the best down.
 *
 * A key is the ordered bits of a logit or a biased score, with the lowest 7 to 10 replaced by the
 * expert's index, so the lowest index wins a tie and one reduction finds each choice. What is left
 * is still at least 64 times finer than BF16. */
template <int HELD>
struct Ranking {
    static constexpr uint32_t INDEX_BITS = HELD * WARP - 1;
    uint32_t keys[HELD];
    uint32_t last = 0; /* the latest choice */

    /* By standing(expert). */
    template <typename Standing>
    __device__ void rank(const Routing &routing, Standing standing)
    {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            uint32_t expert = i * WARP + lane_index();
            uint32_t ordered = sampling_key(standing(min(expert, routing.experts - 1)), 0) >> 32;
            keys[i] = expert < routing.experts ? (ordered | INDEX_BITS) - expert : 0;
        }
    }

    /* By logit. Before its wait a kernel must read PAST_L1, which may still hold the layer
     * before's. */
    template <bool PAST_L1 = false>
    __device__ void load(const Routing &routing, int row)
    {
        const float *logits = row_at<float>(routing.logits, row);
        rank(routing,
             [&](uint32_t expert) { return PAST_L1 ? __ldcg(&logits[expert]) : logits[expert]; });
    }

    __device__ static float logit_of(uint32_t key)
    {
        return sampling_key_value(uint64_t{(key | INDEX_BITS) - INDEX_BITS / 2} << 32);
    }

    /* Subtracting the last key wraps those below it around, to above all the others. */
    __device__ int next()
    {
        uint32_t best[4] = {};
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            best[i % 4] = max(best[i % 4], keys[i] - last);
        }
        last += __reduce_max_sync(ALL_LANES, max(max(best[0], best[1]), max(best[2], best[3])));
        return ~last & INDEX_BITS;
    }
};

/* With a softmax. Lane i gets choice i, or NO_EXPERT. */
template <int HELD>
__device__ inline Choice choose_experts(const Routing &routing, int row)
{
    Ranking<HELD> ranking;
    ranking.template load<true>(routing, row);
    int expert = NO_EXPERT;
    uint32_t key = 0;
#pragma unroll 1
    for (int choice = 0; choice < routing.top_k; choice++) {
        int next = ranking.next();
        expert = choice == lane_index() ? next : expert;
        key = choice == lane_index() ? ranking.last : key;
    }

    float highest = ranking.logit_of(__shfl_sync(ALL_LANES, key, 0));
    auto weigh = [&](uint32_t of) { return of ? __expf(ranking.logit_of(of) - highest) : 0.0F; };
    float total = routing.renormalize ? weigh(key) : 0.0F;
#pragma unroll
    for (int i = 0; i < HELD && !routing.renormalize; i++) {
        total += weigh(ranking.keys[i]);
    }
    return {expert, weigh(key) / reduce_lanes(total, Add()) * routing.weight_scale};
}
