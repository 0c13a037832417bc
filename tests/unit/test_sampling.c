/* Each rule of kernels/sampling.h and its frequencies, on the reference and on the CPU. */
#include "kernels/sampling.h"
#include "support/one_step.h"
#include "support/testing.h"

enum {
    VOCABULARY = 5,
    DRAWS = 20000,
    LAST_POSITION = 4,
};

typedef struct {
    Device *device;
    float logits[VOCABULARY];
    int32_t before_log; /* token 0, which nothing may read */
    int32_t log[4][PAGE_TOKENS];
    SampleOp op;
    OneOfEach ops;
    StepSample sample;
    StepBias biases[2];
    int position;
} Sampler;

static DeviceKind device_kind;

static void set_odds(Sampler *sampler, const double odds[VOCABULARY])
{
    for (int token = 0; token < VOCABULARY; token++) {
        sampler->logits[token] = (float)log(odds[token]);
    }
}

/* At temperature 1 with no filter, and with probabilities 0.1, 0.4, 0.05, 0.25 and 0.2. */
static int set_up(void **state)
{
    Sampler *sampler = test_calloc(1, sizeof *sampler);
    Error error;
    sampler->device = device_open(&(DeviceOptions){.kind = device_kind, .threads = 1}, &error);
    sampler->op.logits = (Rows){sampler->logits, VOCABULARY, FORMAT_F32};
    sampler->op.tokens = (PagedLog){(char *)sampler->log, sizeof sampler->log[0]};
    sampler->ops.sample = &sampler->op;
    sampler->sample = (StepSample){
        .target = STEP_NO_TARGET,
        .top_logprobs = STEP_NO_LOGPROBS,
        .temperature = 1.0F,
        .top_p = 1.0F,
        .repetition_penalty = 1.0F,
    };
    sampler->position = LAST_POSITION;
    set_odds(sampler, (double[]){2, 8, 1, 5, 4});
    one_step_plan(sampler->device, &sampler->ops);
    *state = sampler;
    return 0;
}

static int tear_down(void **state)
{
    device_close(((Sampler *)*state)->device);
    test_free(*state);
    return 0;
}

static StepOutcome draw(const Sampler *sampler)
{
    OneStep step = {
        .first_position = sampler->position,
        .rows = 1,
        .samples = &sampler->sample,
        .sample_count = 1,
        .biases = sampler->biases,
        .bias_count = sampler->sample.bias_count,
    };
    return one_step_run(sampler->device, step).outcomes[0];
}

/* Within 4.5 deviations, and so exactly for a token that must never be drawn. */
static void expect_counts(const int counts[VOCABULARY], const double odds[VOCABULARY])
{
    double total = 0.0;
    int draws = 0;
    for (int token = 0; token < VOCABULARY; token++) {
        total += odds[token];
        draws += counts[token];
    }
    for (int token = 0; token < VOCABULARY; token++) {
        double share = odds[token] / total;
        if (fabs(counts[token] - draws * share) > 4.5 * sqrt(draws * share * (1.0 - share))) {
            fail_msg("token %d came %d times, not about %.0f", token, counts[token], draws * share);
        }
    }
}

static void expect_odds(Sampler *sampler, const double odds[VOCABULARY])
{
    int counts[VOCABULARY] = {0};
    for (int seed = 0; seed < DRAWS; seed++) {
        sampler->sample.seed = seed;
        counts[draw(sampler).chosen.token]++;
    }
    expect_counts(counts, odds);
}

static void draws_follow_the_softmax_at_each_temperature(void **state)
{
    Sampler *sampler = *state;
    expect_odds(sampler, (double[]){2, 8, 1, 5, 4});
    sampler->sample.temperature = 0.5F;
    expect_odds(sampler, (double[]){4, 64, 1, 25, 16});
    sampler->sample.temperature = SAMPLING_MIN_TEMPERATURE;
    expect_odds(sampler, (double[]){0, 1, 0, 0, 0});
}

/* What follows token 1 under the same seed is as likely as ever. */
static void positions_draw_independently(void **state)
{
    Sampler *sampler = *state;
    int counts[VOCABULARY] = {0};
    for (int seed = 0; seed < DRAWS; seed++) {
        sampler->sample.seed = seed;
        sampler->position = seed % 200;
        if (draw(sampler).chosen.token == 1) {
            sampler->position++;
            counts[draw(sampler).chosen.token]++;
        }
    }
    expect_counts(counts, (double[]){2, 8, 1, 5, 4});
}

static void each_filter_cuts_where_it_should(void **state)
{
    Sampler *sampler = *state;
    const struct {
        int top_k;
        float top_p;
        float min_p;
        double odds[VOCABULARY];
    } cases[] = {
        {2, 1.0F, 0.0F, {0, 8, 0, 5, 0}},
        {99, 1.0F, 0.0F, {2, 8, 1, 5, 4}},
        {0, 0.64F, 0.0F, {0, 8, 0, 5, 0}},
        {0, 0.66F, 0.0F, {0, 8, 0, 5, 4}},
        {0, 1e-9F, 0.0F, {0, 8, 0, 0, 0}},
        {0, 1.0F, 0.24F, {2, 8, 0, 5, 4}},
        {0, 1.0F, 1.0F, {0, 8, 0, 0, 0}},
        /* top_p is a share of what the others leave: 13 of 17 is more than 0.7. */
        {3, 0.7F, 0.0F, {0, 8, 0, 5, 0}},
        {0, 0.7F, 0.3F, {0, 8, 0, 5, 0}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        sampler->sample.top_k = cases[i].top_k;
        sampler->sample.top_p = cases[i].top_p;
        sampler->sample.min_p = cases[i].min_p;
        expect_odds(sampler, cases[i].odds);
    }
}

static void filters_see_the_temperature(void **state)
{
    Sampler *sampler = *state;
    sampler->sample.temperature = 0.5F;
    sampler->sample.min_p = 0.3F;
    expect_odds(sampler, (double[]){0, 64, 0, 25, 0});
}

static void ties_go_to_the_lowest_id(void **state)
{
    Sampler *sampler = *state;
    memcpy(sampler->logits, (float[]){-1.0F, -0.0F, 0.0F, 0.0F, 0.0F}, sizeof sampler->logits);
    sampler->sample.top_k = 2;
    expect_odds(sampler, (double[]){0, 1, 1, 0, 0});
    /* Two tokens hold exactly half of four, which is not less than half. */
    sampler->sample.top_k = 4;
    sampler->sample.top_p = 0.5F;
    expect_odds(sampler, (double[]){0, 1, 1, 0, 0});
    sampler->sample.temperature = 0.0F;
    assert_int_equal(draw(sampler).chosen.token, 1);
}

static void biases_add_and_ban_and_nan_is_never_drawn(void **state)
{
    Sampler *sampler = *state;
    sampler->logits[4] = NAN;
    sampler->biases[0] = (StepBias){1, -INFINITY};
    sampler->biases[1] = (StepBias){2, logf(3.0F)};
    sampler->sample.bias_count = 2;
    expect_odds(sampler, (double[]){2, 0, 3, 5, 0});
    assert_near(sampler->logits[2], 0.0, 0);
}

static void penalties_count_the_prompt_or_only_the_answer(void **state)
{
    Sampler *sampler = *state;
    /* The prompt is 0, 1. The answer is 3, 3 and 4, and the 2 after it is left from before. */
    memcpy(sampler->log, (int32_t[]){0, 1, 3, 3, 4, 2}, 6 * sizeof(int32_t));
    sampler->sample.prompt_length = 2;
    set_odds(sampler, (double[]){0.5, 9, 4, 36, 16});

    sampler->sample.repetition_penalty = 2.0F;
    expect_odds(sampler, (double[]){0.25, 3, 4, 6, 4});
    sampler->sample.frequency_penalty = logf(2.0F);
    expect_odds(sampler, (double[]){0.25, 3, 4, 1.5, 2});
    sampler->sample.presence_penalty = -logf(3.0F);
    expect_odds(sampler, (double[]){0.25, 3, 4, 4.5, 6});
    /* The bias comes first, and is penalized too. */
    sampler->biases[0] = (StepBias){1, logf(4.0F)};
    sampler->sample.bias_count = 1;
    expect_odds(sampler, (double[]){0.25, 6, 4, 4.5, 6});
}

/* A drafter that leads by a token sees an empty prompt end at -1. */
static void an_answer_may_start_before_the_log(void **state)
{
    Sampler *sampler = *state;
    memcpy(sampler->log, (int32_t[]){0, 1, 3, 3, 4}, 5 * sizeof(int32_t));
    sampler->sample.prompt_length = -1;
    sampler->sample.frequency_penalty = logf(2.0F);
    expect_odds(sampler, (double[]){1, 4, 1, 1.25, 2});
}

static void logprobs_are_the_models_own(void **state)
{
    Sampler *sampler = *state;
    sampler->sample.temperature = 0.1F;
    sampler->sample.top_k = 1;
    sampler->biases[0] = (StepBias){0, 50.0F};
    sampler->sample.bias_count = 1;
    sampler->sample.top_logprobs = 2;
    StepOutcome outcome = draw(sampler);
    assert_int_equal(outcome.chosen.token, 0);
    assert_near(outcome.chosen.logprob, log(0.1), 1e-6);
    assert_int_equal(outcome.rank, 4);
    assert_int_equal(outcome.top_count, 2);
    assert_int_equal(outcome.top[0].token, 1);
    assert_int_equal(outcome.top[1].token, 3);
    assert_near(outcome.top[1].logprob, log(0.25), 1e-6);
}

static void a_target_is_scored_even_if_it_is_impossible(void **state)
{
    Sampler *sampler = *state;
    sampler->logits[3] = NAN;
    sampler->sample.target = 3;
    sampler->sample.top_logprobs = STEP_MAX_TOP_LOGPROBS;
    StepOutcome outcome = draw(sampler);
    assert_int_equal(outcome.chosen.token, 3);
    assert_true(outcome.chosen.logprob == -INFINITY);
    assert_int_equal(outcome.rank, VOCABULARY);
    assert_int_equal(outcome.top_count, VOCABULARY);
    assert_near(outcome.top[0].logprob, log(8.0 / 15), 1e-6);
}

static void broken_logits_still_give_a_token(void **state)
{
    Sampler *sampler = *state;
    sampler->sample.top_logprobs = 0;
    sampler->logits[2] = INFINITY;
    expect_odds(sampler, (double[]){0, 0, 1, 0, 0});
    assert_near(draw(sampler).chosen.logprob, 0.0, 0);
    memset(sampler->logits, 0xFF, sizeof sampler->logits);
    expect_odds(sampler, (double[]){1, 1, 1, 1, 1});
    assert_near(draw(sampler).chosen.logprob, log(0.2), 1e-6);
}

#define WITH_SAMPLER(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_SAMPLER(draws_follow_the_softmax_at_each_temperature),
        WITH_SAMPLER(positions_draw_independently),
        WITH_SAMPLER(each_filter_cuts_where_it_should),
        WITH_SAMPLER(filters_see_the_temperature),
        WITH_SAMPLER(ties_go_to_the_lowest_id),
        WITH_SAMPLER(biases_add_and_ban_and_nan_is_never_drawn),
        WITH_SAMPLER(penalties_count_the_prompt_or_only_the_answer),
        WITH_SAMPLER(an_answer_may_start_before_the_log),
        WITH_SAMPLER(logprobs_are_the_models_own),
        WITH_SAMPLER(a_target_is_scored_even_if_it_is_impossible),
        WITH_SAMPLER(broken_logits_still_give_a_token),
    };
    device_kind = DEVICE_REFERENCE;
    int failed = cmocka_run_group_tests_name("reference", tests, NULL, NULL);
    device_kind = DEVICE_CPU;
    return failed + cmocka_run_group_tests_name("cpu", tests, NULL, NULL);
}
