/* Sampling, by the numbered rules of kernels/sampling.h, in time linear in the vocabulary.
 *
 * Nothing is sorted. If a filter is set, one pass lists the tokens that have any weight. top_k and
 * top_p each keep a leading part of their ranking, which a quickselect finds. A thread takes whole
 * samples, but the threads share the draw of a lone one that has no filter. */
#include "kernels/cpu/cpu.h"
#include "kernels/sampling.h"

/* Below this a token's mass rounds to 0, and it is far too unlikely to be chosen. */
#define WEIGHTLESS (-28.0F)

enum {
    SMALL_TOP_K = 64, /* few enough to find by insertion, with no list */
    SUM_CHUNK = 512,  /* exponentials that are summed in FP32, before a double takes over */
    MOST_HEATS = 64,
    LEAST_HEAT_TOKENS = 4096,
};

typedef struct {
    uint64_t key;
    uint64_t mass;
} Candidate;

/* Each array has a vocabulary's worth for each lane: a task, which takes every lanes-th sample. */
typedef struct {
    CpuDevice *cpu;
    const SampleOp *op;
    int lanes;
    float *values;
    int32_t *counts;
    Candidate *candidates;
} Sampler;

/* One sample's work, with its lane's part of the arrays. */
typedef struct {
    const Sampler *sampler;
    const StepSample *sample;
    int32_t position;
    int vocabulary;
    const float *logits;
    float *values;
    int32_t *counts;
    Candidate *candidates;
} Draw;

static inline float nan_as_lowest(float value)
{
    return isnan(value) ? -INFINITY : value;
}

void rank_best(const float *values, int count, uint64_t *keys, int wanted)
{
    assert(wanted >= 1 && wanted <= count);
    float worst = 0.0F;
    for (int i = 0; i < count; i++) {
        /* A later one among equals ranks lower, and so does NaN. */
        if (i >= wanted && !(values[i] > worst)) {
            continue;
        }
        uint64_t key = sampling_key(values[i], i);
        int last = MIN(i, wanted - 1);
        int place = last;
        for (; place > 0 && keys[place - 1] < key; place--) {
            keys[place] = keys[place - 1];
        }
        keys[place] = key;
        worst = sampling_key_value(keys[last]);
    }
}

static void penalize(const Draw *draw)
{
    const int32_t *pages = step_row_pages(draw->sampler->cpu->host.step, draw->sample->row);
    PagedLog log = draw->sampler->op->tokens;
    const int32_t done = -1;
    for (int position = 0; position <= draw->position; position++) {
        draw->counts[*token_log_entry(log, pages, position)] = 0;
    }
    int answer_start = MAX(draw->sample->prompt_length, 0); /* a drafter's may be negative */
    for (int position = answer_start; position <= draw->position; position++) {
        draw->counts[*token_log_entry(log, pages, position)]++;
    }
    for (int position = 0; position <= draw->position; position++) {
        int32_t token = *token_log_entry(log, pages, position);
        if (draw->counts[token] != done) {
            draw->values[token] =
                sampling_penalize(draw->sample, draw->values[token], draw->counts[token]);
            draw->counts[token] = done;
        }
    }
}

/* Rule 2. Returns the logits themselves if nothing changes them. */
static const float *bias_and_penalize(const Draw *draw)
{
    const StepSample *sample = draw->sample;
    if (!sampling_adjusts(sample)) {
        return draw->logits;
    }
    memcpy(draw->values, draw->logits, draw->vocabulary * sizeof *draw->values);
    const StepBias *biases = step_biases(draw->sampler->cpu->host.step) + sample->first_bias;
    for (int i = 0; i < sample->bias_count; i++) {
        draw->values[biases[i].token] += biases[i].bias;
    }
    if (sampling_has_penalties(sample)) {
        penalize(draw);
    }
    host_apply_mask(&draw->sampler->cpu->host, sample, draw->values, draw->vocabulary);
    return draw->values;
}

/* Appends a token that has any weight and passes min_p, and returns the new count. Its mass is left
 * 0 if top_p will not need it. */
static inline int list_token(const Draw *draw, int count, int32_t token, float value, float best)
{
    const StepSample *sample = draw->sample;
    float log_weight = sampling_log_weight(sample, nan_as_lowest(value), best);
    if (!(log_weight > WEIGHTLESS)) {
        return count;
    }
    float weight = sample->min_p > 0.0F || sample->top_p < 1.0F ? expf(log_weight) : 0.0F;
    if (weight >= sample->min_p) {
        draw->candidates[count++] = (Candidate){sampling_key(value, token), sampling_mass(weight)};
    }
    return count;
}

static int list_candidates(const Draw *draw, const float *values, float best)
{
    int count = 0;
    int top_k = draw->sample->top_k;
    if (top_k > 0 && top_k <= MIN(SMALL_TOP_K, draw->vocabulary)) {
        uint64_t keys[SMALL_TOP_K];
        rank_best(values, draw->vocabulary, keys, top_k);
        for (int place = 0; place < top_k; place++) {
            int32_t token = sampling_key_token(keys[place]);
            count = list_token(draw, count, token, values[token], best);
        }
        return count;
    }
    for (int token = 0; token < draw->vocabulary; token++) {
        count = list_token(draw, count, token, values[token], best);
    }
    return count;
}

static void swap(Candidate *first, Candidate *second)
{
    Candidate held = *first;
    *first = *second;
    *second = held;
}

/* Moves the candidates that stay to the front, and returns their number. One stays if fewer than
 * `most` rank above it, and those are within top_p of `total_mass`; a total of 0 sets no bound. */
static int keep_leading(const Draw *draw, int count, int most, uint64_t total_mass)
{
    Candidate *candidates = draw->candidates;
    Random random = {0}; /* pivots change the time taken, never the result */
    int kept = 0;        /* those before this stay, and those from `count` on do not */
    uint64_t kept_mass = 0;
    while (kept < count) {
        Candidate *pivot = &candidates[count - 1];
        swap(pivot, &candidates[kept + random_below(&random, count - kept)]);
        int above = kept;
        uint64_t mass_above = kept_mass;
        for (int i = kept; i < count - 1; i++) {
            if (candidates[i].key > pivot->key) {
                mass_above += candidates[i].mass;
                swap(&candidates[i], &candidates[above++]);
            }
        }
        swap(pivot, &candidates[above]);
        if (above < most &&
            (total_mass == 0 || sampling_within_top_p(draw->sample, mass_above, total_mass))) {
            kept = above + 1;
            kept_mass = mass_above + candidates[above].mass;
        } else {
            count = above;
        }
    }
    return kept;
}

/* Rule 4. */
static int keep_candidates(const Draw *draw, const float *values, float best)
{
    const StepSample *sample = draw->sample;
    int count = list_candidates(draw, values, best);
    if (sample->top_k > 0 && sample->top_k < count) {
        count = keep_leading(draw, count, sample->top_k, 0);
    }
    if (sample->top_p < 1.0F) {
        uint64_t total_mass = 0;
        for (int i = 0; i < count; i++) {
            total_mass += draw->candidates[i].mass;
        }
        count = keep_leading(draw, count, count, total_mass);
    }
    return count;
}

/* Rule 5, a token at a time. It holds a copy of the sample, which can stay in registers. */
typedef struct {
    StepSample sample;
    int32_t position;
    float best_value;
    uint64_t winner; /* the key of the highest score so far */
    float winning_score;
} Contest;

/* A score takes two logarithms, which nearly every token can be spared. If the hash behind its
 * noise starts with n ones, then 1 - uniform is at least 2^-(n + 1), and the noise,
 * -log(-log(uniform)), is below (n + 1) * log(2). */
static inline __attribute__((always_inline)) void compete(Contest *contest, int32_t token,
                                                          float value)
{
    const StepSample *sample = &contest->sample;
    const float above_log_2 = 0.7F;
    float log_weight = sampling_log_weight(sample, value, contest->best_value);
    uint64_t hash = sampling_hash(sample, contest->position, token);
    float most_noise = (float)(__builtin_clzll(~hash | 1) + 1) * above_log_2;
    if (log_weight + most_noise > contest->winning_score) {
        float score = sampling_score(sample, contest->position, token, log_weight);
        contest->winner = MAX(contest->winner, sampling_key(score, token));
        contest->winning_score = sampling_key_value(contest->winner);
    }
}

/* A contest of the whole vocabulary, in parts. The highest key wins however they are cut. */
typedef struct {
    const Contest *start;
    const float *values;
    int64_t vocabulary;
    int count;
    uint64_t winners[MOST_HEATS];
} Heats;

static void run_heat(void *context, int heat, int thread)
{
    (void)thread;
    Heats *heats = context;
    Contest contest = *heats->start;
    int end = (int)(heats->vocabulary * (heat + 1) / heats->count);
    for (int token = (int)(heats->vocabulary * heat / heats->count); token < end; token++) {
        compete(&contest, token, nan_as_lowest(heats->values[token]));
    }
    heats->winners[heat] = contest.winner;
}

/* With one lane the pool is free, as it runs a loop of one task on the caller's thread. */
static uint64_t winner_of_all(const Draw *draw, const Contest *start, const float *values)
{
    const Sampler *sampler = draw->sampler;
    int worthwhile = MIN(DIVIDE_UP(draw->vocabulary, LEAST_HEAT_TOKENS), MOST_HEATS);
    Heats heats = {.start = start, .values = values, .vocabulary = draw->vocabulary};
    heats.count = sampler->lanes == 1 ? MIN(sampler->cpu->threads, worthwhile) : 1;
    thread_pool_run(sampler->cpu->pool, heats.count, run_heat, &heats);
    uint64_t winner = 0;
    for (int heat = 0; heat < heats.count; heat++) {
        winner = MAX(winner, heats.winners[heat]);
    }
    return winner;
}

/* Rules 3 and 5. */
static int32_t choose_token(const Draw *draw)
{
    const StepSample *sample = draw->sample;
    const float *values = bias_and_penalize(draw);
    uint64_t first = 0;
    rank_best(values, draw->vocabulary, &first, 1);
    if (sample->temperature == 0.0F) {
        return sampling_key_token(first);
    }
    Contest contest = {
        .sample = *sample,
        .position = draw->position,
        .best_value = sampling_key_value(first),
        .winner = sampling_key(-INFINITY, sampling_key_token(first)),
        .winning_score = -INFINITY,
    };
    if (sample->top_k == 0 && sample->top_p >= 1.0F && sample->min_p == 0.0F) {
        return sampling_key_token(winner_of_all(draw, &contest, values));
    }
    int count = keep_candidates(draw, values, contest.best_value);
    for (int i = 0; i < count; i++) {
        uint64_t key = draw->candidates[i].key;
        compete(&contest, sampling_key_token(key), sampling_key_value(key));
    }
    return sampling_key_token(contest.winner);
}

/* The log of the sum of exp(logit - highest). */
static double log_total(const Draw *draw, float highest)
{
    double total = 0.0;
    if (isinf(highest)) { /* all the weight is on the logits that equal it */
        for (int token = 0; token < draw->vocabulary; token++) {
            total += nan_as_lowest(draw->logits[token]) == highest;
        }
        return log(total);
    }
    for (int first = 0; first < draw->vocabulary; first += SUM_CHUNK) {
        float chunk[SUM_CHUNK];
        int count = MIN(SUM_CHUNK, draw->vocabulary - first);
        for (int i = 0; i < count; i++) {
            chunk[i] = nan_as_lowest(draw->logits[first + i]);
        }
        total += draw->sampler->cpu->routines->exponentiate(chunk, chunk, count, highest);
    }
    return log(total);
}

static TokenLogprob token_logprob(uint64_t key, float highest, double log_of_total)
{
    float logit = sampling_key_value(key);
    double below_highest = logit == highest ? 0.0 : (double)logit - highest;
    return (TokenLogprob){sampling_key_token(key), (float)(below_highest - log_of_total)};
}

/* Rule 1. */
static void report_logprobs(const Draw *draw, StepOutcome *outcome)
{
    assert(draw->sample->top_logprobs <= STEP_MAX_TOP_LOGPROBS);
    outcome->top_count = MIN(draw->sample->top_logprobs, draw->vocabulary);
    uint64_t top[STEP_MAX_TOP_LOGPROBS] = {0};
    rank_best(draw->logits, draw->vocabulary, top, MAX(outcome->top_count, 1));
    float highest = sampling_key_value(top[0]);
    double log_of_total = log_total(draw, highest);
    for (int place = 0; place < outcome->top_count; place++) {
        outcome->top[place] = token_logprob(top[place], highest, log_of_total);
    }

    uint64_t chosen = sampling_key(draw->logits[outcome->chosen.token], outcome->chosen.token);
    outcome->chosen = token_logprob(chosen, highest, log_of_total);
    int above = 0;
    for (int token = 0; token < draw->vocabulary; token++) {
        above += sampling_key(draw->logits[token], token) > chosen;
    }
    outcome->rank = above + 1;
}

static void run_lane(void *context, int lane, int thread)
{
    (void)thread;
    const Sampler *sampler = context;
    const HostDevice *host = &sampler->cpu->host;
    size_t vocabulary = sampler->op->logits.width;
    for (int i = lane; i < host->counts.samples; i += sampler->lanes) {
        const StepSample *sample = &step_samples(host->step)[i];
        Draw draw = {
            .sampler = sampler,
            .sample = sample,
            .position = step_rows(host->step)[sample->row].position,
            .vocabulary = (int)vocabulary,
            .logits = (const float *)sampler->op->logits.data + i * vocabulary,
            .values = sampler->values + lane * vocabulary,
            .counts = sampler->counts + lane * vocabulary,
            .candidates = sampler->candidates + lane * vocabulary,
        };
        StepOutcome *outcome = &host->outcomes[i];
        *outcome = (StepOutcome){.chosen.token = sample->target};
        if (sample->target == STEP_NO_TARGET) {
            outcome->chosen.token = choose_token(&draw);
            host_fill_slot(host, sample, outcome->chosen.token);
        }
        if (sample->top_logprobs != STEP_NO_LOGPROBS) {
            report_logprobs(&draw, outcome);
        }
    }
}

void cpu_sample(Device *device, const SampleOp *op)
{
    CpuDevice *cpu = cpu_device(device);
    HostDevice *host = &cpu->host;
    Sampler sampler = {.cpu = cpu, .op = op, .lanes = MIN(cpu->threads, host->counts.samples)};
    size_t elements = (size_t)sampler.lanes * op->logits.width;
    sampler.values = host_take(host, elements, sizeof *sampler.values);
    sampler.counts = host_take(host, elements, sizeof *sampler.counts);
    sampler.candidates = host_take(host, elements, sizeof *sampler.candidates);
    device->mask_words = DIVIDE_UP(op->logits.width, 32);
    if (host_begin(host)) {
        thread_pool_run(cpu->pool, sampler.lanes, run_lane, &sampler);
    }
}
