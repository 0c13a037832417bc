/* Sampling, by the rules in kernels/sampling.h. Two kernels spread a row's vocabulary over many
 * blocks, a slice each: the first applies biases, penalties and masks and finds the best value, and
 * the second draws a token as if there were no top_k or top_p. In the third, one block a row
 * settles the choice and reports it.
 *
 * top_p needs no sort. The draw's winner is also the winner among any set of tokens that holds it,
 * so it stands if the tokens above it leave it within top_p. Otherwise it is out, with all below
 * it, and the draw is taken again among the rest. */
#include "kernels/cuda/link.cuh"
#include "kernels/cuda/ranking.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int HELD = 8; /* logits a thread */
constexpr int SLICE = THREADS * HELD;

struct Slice {
    uint64_t best_key; /* after biases and penalties */
    uint64_t winner;   /* the key of the best score */
    uint64_t mass;
    float highest_logit;
    float exponentials; /* the sum of exp(logit - highest_logit) */
};

struct Sampler {
    const Step *step;
    const float *logits;
    float *adjusted; /* like the logits, for the samples that have biases or penalties */
    int vocabulary;
    PagedLog tokens;
    Slice *slices;
    int slice_count;
    const uint32_t *masks; /* pinned, like the next two */
    const uint32_t *masks_posted;
    const volatile uint32_t *has_given_up; /* or NULL */
    const uint32_t *step_number;
};

/* One sample's view of the sampler. */
struct Sample {
    StepSample settings;
    int position;
    const float *logits;
    float *adjusted;
    Slice *slices;

    __device__ Sample(const Sampler &sampler, int index)
    {
        size_t first = static_cast<size_t>(index) * sampler.vocabulary;
        settings = step_samples(sampler.step)[index];
        position = step_rows(sampler.step)[settings.row].position;
        logits = sampler.logits + first;
        adjusted = sampling_adjusts(&settings) ? sampler.adjusted + first : nullptr;
        slices = sampler.slices + index * sampler.slice_count;
    }

    __device__ const float *values() const
    {
        return adjusted ? adjusted : logits;
    }

    __device__ bool draws() const
    {
        return settings.target == STEP_NO_TARGET && settings.temperature > 0.0F;
    }

    __device__ uint64_t mass(uint64_t key, float best_value) const
    {
        float weight = expf(sampling_log_weight(&settings, sampling_key_value(key), best_value));
        return weight >= settings.min_p ? sampling_mass(weight) : 0;
    }

    /* The key of a token's score, or 0 if it cannot be drawn. */
    __device__ uint64_t score(uint64_t key, float best_value) const
    {
        float log_weight = sampling_log_weight(&settings, sampling_key_value(key), best_value);
        if (!(log_weight > -SAMPLING_HOPELESS_GAP) ||
            (settings.min_p > 0.0F && expf(log_weight) < settings.min_p)) {
            return 0;
        }
        int token = sampling_key_token(key);
        return sampling_key(sampling_score(&settings, position, token, log_weight), token);
    }
};

/* Combines one field of a sample's slices. Every thread of the block gets the result. */
template <typename T, typename Combine, typename Read>
__device__ T over_slices(const Sampler &sampler, const Sample &sample, T start, Combine combine,
                         Read read)
{
    for (int i = lane_index(); i < sampler.slice_count; i += WARP) {
        start = combine(start, read(sample.slices[i]));
    }
    return reduce_lanes(start, combine);
}

__device__ uint64_t best_key(const Sampler &sampler, const Sample &sample)
{
    return over_slices<uint64_t>(sampler, sample, 0, Larger(),
                                 [](const Slice &slice) { return slice.best_key; });
}

__device__ int held_token(int i)
{
    return blockIdx.x * SLICE + i * THREADS + threadIdx.x;
}

/* Past the vocabulary, and for a NaN, this gives -INFINITY. */
__device__ void load_slice(const float *row, int vocabulary, float (&values)[HELD])
{
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        values[i] = held_token(i) < vocabulary ? fmaxf(row[held_token(i)], -INFINITY) : -INFINITY;
    }
}

/* Leaves the slice's share of the sample's mask in shared memory, once the block has synchronized.
 */
__device__ void fetch_mask(const Sampler &sampler, int number, uint32_t (&mask)[SLICE / 32])
{
    size_t words = DIVIDE_UP(sampler.vocabulary, 32);
    size_t word = blockIdx.x * (SLICE / 32) + threadIdx.x;
    if (number > 0) {
        await_host(sampler.masks_posted, *sampler.step_number, sampler.has_given_up);
    }
    if (threadIdx.x < SLICE / 32) {
        bool is_masked = number > 0 && word < words;
        mask[threadIdx.x] = is_masked ? __ldcv(&sampler.masks[(number - 1) * words + word]) : ~0U;
    }
}

/* Each block goes through all of the biases and of the sequence, for those in its slice. */
__device__ void adjust_slice(const Sampler &sampler, const Sample &sample, float (&values)[HELD])
{
    constexpr uint32_t IN_PROMPT = 1U << 31; /* the other bits count the output */
    __shared__ float biases[SLICE];
    __shared__ uint32_t seen[SLICE];
    __shared__ uint32_t mask[SLICE / 32];
    const StepSample &settings = sample.settings;
    fetch_mask(sampler, settings.mask, mask);
    for (int i = threadIdx.x; i < SLICE; i += THREADS) {
        biases[i] = 0.0F;
        seen[i] = 0;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < settings.bias_count; i += THREADS) {
        StepBias bias = step_biases(sampler.step)[settings.first_bias + i];
        if (bias.token / SLICE == blockIdx.x) {
            biases[bias.token % SLICE] = bias.bias;
        }
    }
    const int32_t *pages = step_row_pages(sampler.step, settings.row);
    int length = sampling_has_penalties(&settings) ? sample.position + 1 : 0;
    for (int position = threadIdx.x; position < length; position += THREADS) {
        int token = *token_log_entry(sampler.tokens, pages, position);
        if (token / SLICE == blockIdx.x && position < settings.prompt_length) {
            atomicOr(&seen[token % SLICE], IN_PROMPT);
        } else if (token / SLICE == blockIdx.x) {
            atomicAdd(&seen[token % SLICE], 1);
        }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        int token = held_token(i);
        values[i] += biases[token % SLICE];
        if (seen[token % SLICE] != 0) {
            values[i] = sampling_penalize(&settings, values[i], seen[token % SLICE] & ~IN_PROMPT);
        }
        values[i] = mask_allows(mask, token % SLICE) ? values[i] : -INFINITY;
        if (token < sampler.vocabulary) {
            sample.adjusted[token] = values[i];
        }
    }
}

__device__ void sum_exponentials(const float (&logits)[HELD], Slice *slice)
{
    float highest = -FLT_MAX;
#pragma unroll
    for (float logit : logits) {
        highest = fmaxf(highest, logit);
    }
    highest = reduce_block<THREADS>(highest, Larger());
    float sum = 0.0F;
#pragma unroll
    for (float logit : logits) {
        sum += expf(logit - highest);
    }
    sum = reduce_block<THREADS>(sum, Add());
    if (threadIdx.x == 0) {
        slice->highest_logit = highest;
        slice->exponentials = sum;
    }
}

__global__ void __launch_bounds__(THREADS) adjust_kernel(const __grid_constant__ Sampler sampler)
{
    if (blockIdx.y >= sampler.step->counts.samples) {
        wait_for_input();
        return;
    }
    Sample sample(sampler, blockIdx.y);
    wait_for_input();
    float values[HELD];
    load_slice(sample.logits, sampler.vocabulary, values);
    if (sample.settings.top_logprobs != STEP_NO_LOGPROBS) {
        sum_exponentials(values, &sample.slices[blockIdx.x]);
    }
    if (sample.adjusted) {
        adjust_slice(sampler, sample, values);
    }
    uint64_t best = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        best = max(best, sampling_key(values[i], held_token(i)));
    }
    best = reduce_block<THREADS>(best, Larger());
    if (threadIdx.x == 0) {
        sample.slices[blockIdx.x].best_key = best;
    }
}

__global__ void __launch_bounds__(THREADS) draw_kernel(const __grid_constant__ Sampler sampler)
{
    if (blockIdx.y >= sampler.step->counts.samples) {
        wait_for_input();
        return;
    }
    Sample sample(sampler, blockIdx.y);
    wait_for_input();
    if (!sample.draws()) {
        return;
    }
    float values[HELD];
    load_slice(sample.values(), sampler.vocabulary, values);
    float best_value = sampling_key_value(best_key(sampler, sample));
    uint64_t winner = 0;
    uint64_t mass = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        if (held_token(i) < sampler.vocabulary) {
            uint64_t key = sampling_key(values[i], held_token(i));
            winner = max(winner, sample.score(key, best_value));
            mass += sample.mass(key, best_value);
        }
    }
    winner = reduce_block<THREADS>(winner, Larger());
    mass = reduce_block<THREADS>(mass, Add());
    if (threadIdx.x == 0) {
        sample.slices[blockIdx.x].winner = winner;
        sample.slices[blockIdx.x].mass = mass;
    }
}

__device__ int settle_draw(const Sampler &sampler, const Sample &sample, Shortlist &shortlist)
{
    const StepSample &settings = sample.settings;
    float best_value = sampling_key_value(best_key(sampler, sample));
    Candidates candidates = {sample.values(), sampler.vocabulary, nullptr};
    auto mass_from = [&](uint64_t floor) {
        return candidates.reduce(
            Add(), [&](uint64_t key) { return key >= floor ? sample.mass(key, best_value) : 0; });
    };
    auto draw_from = [&](uint64_t floor) {
        return candidates.reduce(Larger(), [&](uint64_t key) {
            return key >= floor ? sample.score(key, best_value) : 0;
        });
    };

    uint64_t winner = over_slices<uint64_t>(sampler, sample, 0, Larger(),
                                            [](const Slice &slice) { return slice.winner; });
    uint64_t total = over_slices<uint64_t>(sampler, sample, 0, Add(),
                                           [](const Slice &slice) { return slice.mass; });
    if (settings.top_k > 0 && settings.top_k < sampler.vocabulary) {
        candidates = narrow_to_first(candidates, settings.top_k, shortlist);
        uint64_t floor =
            floor_for(settings.top_k, [&](uint64_t tried) { return candidates.count_from(tried); });
        winner = draw_from(floor);
        total = mass_from(floor);
    }
    while (settings.top_p < 1.0F) {
        int token = sampling_key_token(winner);
        uint64_t above = sampling_key(sample.values()[token], token) + 1;
        if (sampling_within_top_p(&settings, mass_from(above), total)) {
            break;
        }
        winner = draw_from(above);
    }
    return sampling_key_token(winner);
}

__device__ void report_logprobs(const Sampler &sampler, const Sample &sample, int token,
                                Shortlist &shortlist, StepOutcome *outcome)
{
    float highest = over_slices(sampler, sample, -FLT_MAX, Larger(),
                                [](const Slice &slice) { return slice.highest_logit; });
    float log_total = logf(over_slices(sampler, sample, 0.0F, Add(), [&](const Slice &slice) {
        return slice.exponentials * expf(slice.highest_logit - highest);
    }));
    auto describe = [&](uint64_t key) {
        float logprob = sampling_key_value(key) - highest - log_total;
        return TokenLogprob{sampling_key_token(key), fmaxf(logprob, -INFINITY)};
    };

    Candidates row = {sample.logits, sampler.vocabulary, nullptr};
    uint64_t chosen = sampling_key(sample.logits[token], token);
    int rank = row.count_from(chosen);
    int count = min(sample.settings.top_logprobs, sampler.vocabulary);
    if (threadIdx.x == 0) {
        outcome->chosen = describe(chosen);
        outcome->rank = rank;
        outcome->top_count = count;
    }
    if (count == 0) {
        return;
    }
    Candidates first = narrow_to_first(row, count, shortlist);
    uint64_t last = UINT64_MAX;
    for (int i = 0; i < count; i++) {
        last = first.reduce(Larger(), [&](uint64_t key) { return key < last ? key : 0; });
        if (threadIdx.x == 0) {
            outcome->top[i] = describe(last);
        }
    }
}

__global__ void __launch_bounds__(RANKING_THREADS)
    settle_kernel(const __grid_constant__ Sampler sampler, int32_t *slots, StepOutcome *outcomes)
{
    __shared__ Shortlist shortlist;
    const Step *step = sampler.step;
    if (blockIdx.x >= step->counts.samples) {
        wait_for_input();
        return;
    }
    Sample sample(sampler, blockIdx.x);
    int slot = step_sequences(step)[step_rows(step)[sample.settings.row].sequence].slot;
    wait_for_input();

    int token = sample.settings.target;
    if (token == STEP_NO_TARGET) {
        token = sample.draws() ? settle_draw(sampler, sample, shortlist)
                               : sampling_key_token(best_key(sampler, sample));
        if (threadIdx.x == 0) {
            slots[slot] = token;
        }
    }
    if (sample.settings.top_logprobs != STEP_NO_LOGPROBS) {
        report_logprobs(sampler, sample, token, shortlist, &outcomes[blockIdx.x]);
    } else if (threadIdx.x == 0) {
        outcomes[blockIdx.x] = {{token}};
    }
}

} // namespace

void cuda_sample(Device *device, const SampleOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    size_t samples = gpu->pass.samples.capacity;
    if (samples == 0) {
        return;
    }
    Scratch scratch = {gpu};
    Sampler sampler = {};
    sampler.step = gpu->pass.step;
    sampler.logits = static_cast<const float *>(op->logits.data);
    sampler.vocabulary = op->logits.width;
    sampler.adjusted = scratch.take<float>(samples * sampler.vocabulary);
    sampler.tokens = op->tokens;
    sampler.slice_count = DIVIDE_UP(sampler.vocabulary, SLICE);
    sampler.slices = scratch.take<Slice>(samples * sampler.slice_count);
    device->mask_words = DIVIDE_UP(sampler.vocabulary, 32);
    sampler.masks = device->masks;
    sampler.masks_posted = gpu->plan.masks_posted;
    const volatile Signals *signals = gpu->link ? gpu->link->wires.signals : nullptr;
    sampler.has_given_up = signals ? &signals->has_given_up : nullptr;
    sampler.step_number = gpu->pass.number;

    Grid sliced = {dim3(sampler.slice_count, samples), THREADS, 0};
    launch(gpu, adjust_kernel, sliced, sampler);
    launch(gpu, draw_kernel, sliced, sampler);
    launch(gpu, settle_kernel, {dim3(samples), RANKING_THREADS, 0}, sampler, gpu->plan.slots,
           gpu->pass.outcomes);
}
