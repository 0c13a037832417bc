/* The rules of sampling, which every back end follows.
 *
 *  1. Log-probabilities are the log-softmax of the logits as the model gave them. A NaN logit
 *     counts as -INFINITY throughout.
 *  2. Biases are added. Then each token that the sequence holds, up to and including the sampled
 *     row's own, is penalized. Then each token that the sample's mask leaves out is banned.
 *  3. Tokens rank by that value, and equal ones by lowest id. Greedy sampling takes the first.
 *  4. A token's weight is exp((value - best value) / temperature). min_p drops the weights below
 *     it. top_k keeps the first k. Of those left, top_p keeps each token for which the ones ranked
 *     above it hold less than top_p of the weight. The first token is always kept.
 *  5. The kept token with the highest score is chosen, the lowest id among equals. This is the
 *     Gumbel-max trick. Its noise is a hash of seed, position and token, so a draw does not depend
 *     on what else was drawn, or when.
 *
 * Weights are summed as integers, so the order of a parallel sum does not matter. */
#pragma once

#include <math.h>

#include "base/random.h"
#include "kernels/step.h"
#include "weights/formats.h"

#define SAMPLING_MIN_TEMPERATURE 1e-5F

/* The noise lies between -2.9 and 16.7, so a token this far below the best cannot be chosen. */
#define SAMPLING_HOPELESS_GAP 20.0F

SHARED_INLINE bool sampling_has_penalties(const StepSample *sample)
{
    return sample->repetition_penalty != 1.0F || sample->frequency_penalty != 0.0F ||
           sample->presence_penalty != 0.0F;
}

SHARED_INLINE bool sampling_adjusts(const StepSample *sample)
{
    return sample->bias_count > 0 || sample->mask > 0 || sampling_has_penalties(sample);
}

/* For a token that the sequence holds, `output_count` times of them after the prompt. */
SHARED_INLINE float sampling_penalize(const StepSample *sample, float value, int output_count)
{
    value = value > 0.0F ? value / sample->repetition_penalty : value * sample->repetition_penalty;
    if (output_count > 0) {
        value -= sample->frequency_penalty * (float)output_count + sample->presence_penalty;
    }
    return value;
}

/* A larger key ranks earlier. No two tokens have the same key, and no key is 0. */
SHARED_INLINE uint64_t sampling_key(float value, int32_t token)
{
    uint32_t bits = float_to_bits(value == value ? value + 0.0F : -INFINITY); /* -0 becomes 0 */
    uint32_t ordered = bits & 0x80000000U ? ~bits : bits | 0x80000000U;
    return ((uint64_t)ordered << 32) | (uint32_t)~token;
}

SHARED_INLINE int32_t sampling_key_token(uint64_t key)
{
    return (int32_t) ~(uint32_t)key;
}

SHARED_INLINE float sampling_key_value(uint64_t key)
{
    uint32_t ordered = (uint32_t)(key >> 32);
    return float_from_bits(ordered & 0x80000000U ? ordered & 0x7FFFFFFFU : ~ordered);
}

/* The log of a token's weight: 0 for the best token, and below that for the others. */
SHARED_INLINE float sampling_log_weight(const StepSample *sample, float value, float best_value)
{
    return value == best_value ? 0.0F : (value - best_value) * (1.0F / sample->temperature);
}

/* A weight from 0 to 1, in fixed point. 2^23 of them cannot overflow a sum. */
SHARED_INLINE uint64_t sampling_mass(float weight)
{
    return weight > 0.0F ? (uint64_t)(weight * 0x1p40F) : 0;
}

SHARED_INLINE bool sampling_within_top_p(const StepSample *sample, uint64_t mass_above,
                                         uint64_t total_mass)
{
    return sample->top_p >= 1.0F || mass_above == 0 ||
           (double)mass_above < (double)sample->top_p * (double)total_mass;
}

/* What a token's noise is made from. `position` is the sampled row's. */
SHARED_INLINE uint64_t sampling_hash(const StepSample *sample, int32_t position, int32_t token)
{
    return random_at(sample->seed, ((uint64_t)(position + sample->lead) << 32) | (uint32_t)token);
}

SHARED_INLINE float sampling_score(const StepSample *sample, int32_t position, int32_t token,
                                   float log_weight)
{
    uint64_t hash = sampling_hash(sample, position, token);
    float uniform = ((float)(uint32_t)(hash >> 41) + 0.5F) * 0x1p-23F;
    return log_weight - logf(-logf(uniform));
}
