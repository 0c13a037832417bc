/* How prompts and streams share the device, by the fake engine's clock. */
#include "engine/pacer.h"
#include "support/fake_tower.h"
#include "support/scheduler_rig.h"
#include "support/testing.h"

enum {
    LONG_PROMPT = 10000,
    LONG_ANSWER = 10000,
    LARGE_BATCH = 4096,
    BURST = 6,
};

static Rig *open_rig(Fairness fairness, int slots, int steps_in_flight)
{
    CacheOptions cache = {.page_count = ROOMY_POOL, .snapshot_pages = SNAPSHOT};
    return scheduler_rig_open_with((SchedulerOptions){
        .limits = scheduler_limits(slots, LARGE_BATCH, MODEL_LEN, &cache),
        .cache = cache,
        .fairness = fairness,
        .steps_in_flight = steps_in_flight,
    });
}

static Call *start_plain(Rig *rig, int length, int max_tokens)
{
    Text prompt = plain(rig, length);
    return start(rig, &prompt, max_tokens);
}

/* Reads a long prompt beside a stream, and returns the stream. */
static Call *contend(Rig *rig, double *seconds)
{
    Call *stream = start_plain(rig, 100, LONG_ANSWER);
    run_until_length(rig, stream, 110);
    double began = rig->engine.now;
    Call *prompt = start_plain(rig, LONG_PROMPT, 1);
    run_until_length(rig, prompt, LONG_PROMPT + 1);
    *seconds = rig->engine.now - began;
    assert_non_null(stream->sequence);
    cancel(rig, stream);
    finish_all(rig);
    return stream;
}

static void prompts_get_their_share_of_the_time(void **state)
{
    (void)state;
    const double shares[] = {0, 0.15, 0.8, 1};
    for (size_t i = 0; i < 2 * COUNT_OF(shares); i++) {
        Rig *rig = open_rig((Fairness){.prefill_share = shares[i / 2]}, SLOTS, 1 + i % 2);
        double seconds = 0;
        contend(rig, &seconds);
        EngineStatistics statistics = rig_statistics(rig);
        double prefill = statistics.contended_prefill_seconds;
        assert_near(prefill / seconds, i < 2 ? 0.4 : shares[i / 2], 0.02);
        assert_near(prefill + statistics.contended_decode_seconds, seconds, 0.02);
        scheduler_rig_close(rig);
    }
}

static void a_contended_step_is_short_on_any_device(void **state)
{
    (void)state;
    const double row_seconds[] = {0.00002, 0.0002, 0.0003};
    for (size_t i = 0; i < COUNT_OF(row_seconds); i++) {
        Rig *rig = open_rig((Fairness){0}, SLOTS, 2);
        rig->engine.row_seconds = row_seconds[i];
        double seconds = 0;
        double gap = contend(rig, &seconds)->longest_gap;
        assert_true(gap > 0.035 && gap < 0.06);
        scheduler_rig_close(rig);
    }
}

typedef struct {
    int length; /* of its prompts */
    int64_t priority;
    bool comes_later; /* than the first tokens of the streams, which otherwise arrive with it */
} Burst;

/* Returns the seconds that the streams had to themselves while its prompts waited. */
static double read_burst(Burst burst)
{
    Rig *rig = open_rig((Fairness){.lanes = 1}, 2 * BURST + 1, 2);
    Call *last = NULL;
    for (int i = 0; i <= BURST; i++) {
        last = start_plain(rig, 100, 1500);
    }
    if (burst.comes_later) {
        run_until_length(rig, last, 103);
    }
    rig->settings.priority = burst.priority;
    for (int i = 0; i < BURST; i++) {
        last = start_plain(rig, burst.length, 1500);
    }
    run_until_length(rig, last, burst.length + 1);
    double seconds = rig_statistics(rig).contended_decode_seconds;
    finish_all(rig);
    scheduler_rig_close(rig);
    return seconds;
}

static void a_burst_does_not_yield_to_its_own_first_answers(void **state)
{
    (void)state;
    assert_true(read_burst((Burst){.length = 2000}) == 0);
    assert_true(read_burst((Burst){.length = 2000, .comes_later = true}) > 1);
    assert_true(read_burst((Burst){.length = 2000, .priority = 1}) > 1);
    assert_true(read_burst((Burst){.length = LARGE_BATCH + 1}) > 1);
}

/* However long they take, as on a GPU late in a long prompt. */
static void a_contended_step_has_the_rows_that_fill_the_device(void **state)
{
    (void)state;
    Pacer pacer = {.share = 0.4, .least_rows = PACER_GPU_ROWS};
    for (int i = 0; i < 5; i++) {
        int rows = pacer_prompt_rows(&pacer, 200000);
        assert_int_equal(rows, PACER_GPU_ROWS);
        pacer_note(&pacer, &(StepTiming){0.07, 2, rows, .prompt_position = 200000, true});
    }
}

/* The step that it is late for looks long, and the next one short. */
static void a_host_that_is_late_once_makes_no_later_step_long(void **state)
{
    (void)state;
    for (int late_for = 20; late_for < 65; late_for++) {
        Rig *rig = open_rig((Fairness){0}, SLOTS, 2);
        Call *stream = start_plain(rig, 100, 200);
        run_until_length(rig, stream, 110);
        Call *prompt = start_plain(rig, LONG_PROMPT, 1);
        run_until_length(rig, stream, 110 + late_for);
        rig->engine.lateness = 0.04;
        run_until_length(rig, stream, stream->text.length + 1);
        stream->longest_gap = 0;
        run_until_length(rig, stream, stream->text.length + 45);
        assert_true(stream->longest_gap < 0.06);
        cancel(rig, stream);
        cancel(rig, prompt);
        finish_all(rig);
        scheduler_rig_close(rig);
    }
}

/* It is planned while the first step of all is still in flight. */
static void the_first_contended_step_is_short(void **state)
{
    (void)state;
    Rig *rig = open_rig((Fairness){0}, SLOTS, 2);
    Call *stream = start_plain(rig, 10, 20);
    take_turn(rig);
    start_plain(rig, LARGE_BATCH, 1);
    finish_all(rig);
    assert_true(stream->longest_gap < 0.06);
    scheduler_rig_close(rig);
}

static void a_contended_step_can_be_bounded_in_tokens(void **state)
{
    (void)state;
    Rig *rig = open_rig((Fairness){.max_prefill_rows = 1000}, SLOTS, 2);
    double seconds = 0;
    double gap = contend(rig, &seconds)->longest_gap;
    double row = rig->engine.row_seconds;
    assert_true(gap > 960 * row && gap < 1000 * 2 * row);
    scheduler_rig_close(rig);
}

static void alone_a_prompt_takes_whole_steps(void **state)
{
    (void)state;
    Rig *rig = open_rig((Fairness){.max_prefill_rows = 64}, SLOTS, 2);
    start_plain(rig, 1000, 1);
    assert_int_equal(finish_all(rig).steps, 2); /* it stops once, for a snapshot */
    assert_true(rig_statistics(rig).contended_prefill_seconds == 0);
    scheduler_rig_close(rig);
}

static void a_short_prompt_passes_a_long_one_if_it_has_a_lane(void **state)
{
    (void)state;
    for (int lanes = 1; lanes <= 2; lanes++) {
        Rig *rig = open_rig((Fairness){.lanes = lanes}, SLOTS, 2);
        Call *stream = start_plain(rig, 100, LONG_ANSWER);
        run_until_length(rig, stream, 110);
        Call *first = start_plain(rig, LONG_PROMPT, 1);
        Call *second = start_plain(rig, 900, 1);
        finish_all(rig);
        assert_int_equal(second->first_token_at < first->first_token_at / 4, lanes == 2);
        scheduler_rig_close(rig);
    }
}

static void short_prompts_do_not_starve_a_long_one(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(0, ROOMY_POOL);
    Call *first = start_plain(rig, 1500, 1);
    for (int i = 1; i < MAX_CALLS; i++) {
        start_plain(rig, BATCH, 1);
    }
    finish_all(rig);
    assert_true(first->first_token_at < rig->calls[MAX_CALLS / 2].first_token_at);
    scheduler_rig_close(rig);
}

static void the_queue_is_in_order_of_priority(void **state)
{
    (void)state;
    Rig *rig = open_rig((Fairness){0}, 1, 2);
    const int64_t priorities[] = {5, INT64_MIN, 0, 5, INT64_MAX, 0};
    const int order[] = {1, 2, 5, 0, 3, 4};
    for (size_t i = 0; i < COUNT_OF(priorities); i++) {
        rig->settings.priority = priorities[i];
        start_plain(rig, 10, 3);
    }
    finish_all(rig);
    for (size_t i = 1; i < COUNT_OF(order); i++) {
        assert_true(rig->calls[order[i - 1]].last_token_at < rig->calls[order[i]].first_token_at);
    }
    scheduler_rig_close(rig);
}

static void an_urgent_prompt_takes_the_only_lane(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open_with(
        (SchedulerOptions){.cache.page_count = ROOMY_POOL, .fairness.lanes = 1});
    Call *first = start_plain(rig, 3000, 1);
    take_turn(rig);
    rig->settings.priority = -1;
    Call *urgent = start_plain(rig, 4000, 1);
    finish_all(rig);
    assert_true(urgent->first_token_at < first->first_token_at);
    scheduler_rig_close(rig);
}

static void the_least_urgent_is_preempted(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(0, 12);
    Call *first = start_plain(rig, 1, 600);
    run_until_length(rig, first, 10);
    rig->settings.priority = -1;
    Call *urgent = start_plain(rig, 1, 600);
    assert_int_equal(finish_all(rig).preemptions, 1);
    assert_true(urgent->last_token_at < first->last_token_at);
    scheduler_rig_close(rig);
}

/* Its tower would take over a second in one go. */
static void an_image_is_encoded_in_short_steps_within_the_share(void **state)
{
    (void)state;
    CacheOptions cache = {.page_count = ROOMY_POOL, .snapshot_pages = SNAPSHOT};
    SchedulerOptions options = {.cache = cache, .images = fake_image_rules()};
    options.limits = scheduler_limits_with_images(
        scheduler_limits(SLOTS, LARGE_BATCH, MODEL_LEN, &cache), &options.images);
    Rig *rig = scheduler_rig_open_with(options);
    rig->rules.images = options.images;
    Call *stream = start_plain(rig, 100, LONG_ANSWER);
    run_until_length(rig, stream, 110);

    Error error;
    RequestImage image = {0, fake_image_open(FAKE_IMAGE_SIZES - 1, 0)};
    assert_true(prompt_image_cut(image.image, &error));
    Text prompt = plain(rig, prompt_image_plan(image.image)->tokens);
    rig->settings.images = &image;
    rig->settings.image_count = 1;
    rig->engine.tower_seconds = 0.0005;
    start(rig, &prompt, 1);
    double began = rig->engine.now;
    while (rig_statistics(rig).encoded_images == 0) {
        take_turn(rig);
    }
    assert_near(rig_statistics(rig).contended_prefill_seconds / (rig->engine.now - began), 0.4,
                0.05);
    assert_true(stream->longest_gap < 2 * PACER_STEP_SECONDS);
    cancel(rig, stream);
    finish_all(rig);
    prompt_image_release(image.image);
    scheduler_rig_close(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(prompts_get_their_share_of_the_time),
        cmocka_unit_test(a_contended_step_is_short_on_any_device),
        cmocka_unit_test(a_burst_does_not_yield_to_its_own_first_answers),
        cmocka_unit_test(a_contended_step_has_the_rows_that_fill_the_device),
        cmocka_unit_test(a_host_that_is_late_once_makes_no_later_step_long),
        cmocka_unit_test(the_first_contended_step_is_short),
        cmocka_unit_test(a_contended_step_can_be_bounded_in_tokens),
        cmocka_unit_test(an_image_is_encoded_in_short_steps_within_the_share),
        cmocka_unit_test(alone_a_prompt_takes_whole_steps),
        cmocka_unit_test(a_short_prompt_passes_a_long_one_if_it_has_a_lane),
        cmocka_unit_test(short_prompts_do_not_starve_a_long_one),
        cmocka_unit_test(the_queue_is_in_order_of_priority),
        cmocka_unit_test(an_urgent_prompt_takes_the_only_lane),
        cmocka_unit_test(the_least_urgent_is_preempted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
