/* Drafts by look-up, and how many drafts a step takes. */
#include <math.h>

#include "base/random.h"
#include "engine/drafts.h"
#include "support/testing.h"

enum {
    LENGTH = 4000,
};

static const Speculation MADE = {DRAFTS_FROM_DEVICE, .most = 5};

static int guess(const char *text, int gram, char *guessed, int count)
{
    int32_t tokens[LENGTH];
    int length = (int)strlen(text);
    for (int i = 0; i < length; i++) {
        tokens[i] = (unsigned char)text[i];
    }
    Repeats repeats;
    repeats_init(&repeats, tokens, length, LENGTH, gram);
    int32_t guesses[STEP_MAX_DRAFTS] = {0};
    int matched = repeats_guess(&repeats, length, guesses, count);
    for (int i = 0; i <= count; i++) {
        guessed[i] = (char)(i < count ? guesses[i] : 0);
    }
    repeats_free(&repeats);
    return matched;
}

static void the_longest_match_is_followed(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        int gram;
        int matched;
        const char *guessed;
    } CASES[] = {
        {"xabcd1234 abc5678 xabc", 3, 4, "d123"},
        {"abc1234 abc5678-abc", 3, 3, "5678"},
        {"ababa", 2, 3, "baba"},
        {"aaa", 2, 2, "aaaa"},
        {"abc1 bc", 3, 0, ""},
        {"abc", 3, 0, ""},
        {"a", 3, 0, ""},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        char guessed[STEP_MAX_DRAFTS + 1];
        assert_int_equal(guess(CASES[i].text, CASES[i].gram, guessed, 4), CASES[i].matched);
        assert_string_equal(guessed, CASES[i].guessed);
    }
}

/* Every run of three stands hundreds of times in this text, so only its own place leads on. */
static void a_copy_keeps_its_place_among_many_short_matches(void **state)
{
    (void)state;
    int32_t tokens[LENGTH];
    Random random = {.seed = 1};
    for (int i = 0; i < LENGTH / 2; i++) {
        tokens[i] = tokens[LENGTH / 2 + i] = i < 3 ? 2 + i : (int32_t)random_below(&random, 2);
    }
    Repeats repeats;
    repeats_init(&repeats, tokens, LENGTH / 2, LENGTH, 3);
    for (int length = LENGTH / 2 + 3; length + STEP_MAX_DRAFTS <= LENGTH; length += 5) {
        int32_t guesses[STEP_MAX_DRAFTS];
        assert_true(repeats_guess(&repeats, length, guesses, STEP_MAX_DRAFTS) > 0);
        assert_memory_equal(guesses, tokens + length, sizeof guesses);
    }
    repeats_free(&repeats);
}

/* A stream of zeros. */
typedef struct {
    Drafts drafts;
    int length;
    uint64_t step;
    bool has_costly_probes;
} Stream;

typedef struct {
    int made;
    int checked;
} Tally;

static const StepDrafts RIGHT = {0};
static const StepDrafts WRONG = {.tokens = {1, 1, 1, 1, 1}};

/* Its drafter always gives the first so many of `guesses`. */
static Tally run_steps(Stream *stream, int steps, StepDrafts guesses, double power)
{
    static const int32_t TOKENS[LENGTH];
    Drafts *drafts = &stream->drafts;
    Speculation speculation = MADE;
    speculation.has_costly_probes = stream->has_costly_probes;
    Tally tally = {0};
    for (int step = 0; step < steps; step++) {
        int checked = drafts_worth_checking(drafts, &speculation, stream->length, power);
        int sampled = 1;
        while (sampled <= checked && drafts->next.tokens[sampled - 1] == 0) {
            sampled++;
        }
        stream->length += sampled;
        guesses.position = stream->length;
        guesses.count = drafts_worth_making(drafts, &speculation, power);
        DraftNews news = {TOKENS, stream->length, sampled, &guesses, stream->step++};
        drafts_renew(drafts, &speculation, &news);
        tally.made += guesses.count;
        tally.checked += checked;
    }
    return tally;
}

static void drafts_stop_while_they_are_wrong_and_come_back(void **state)
{
    (void)state;
    Stream stream = {.length = 1};
    run_steps(&stream, 20, RIGHT, 0.3);
    assert_int_equal(run_steps(&stream, 10, RIGHT, 0.3).checked, 10 * MADE.most);
    run_steps(&stream, 60, WRONG, 0.3);
    assert_int_equal(run_steps(&stream, 200, WRONG, 0.3).checked, 0);
    run_steps(&stream, 60, RIGHT, 0.3);
    assert_int_equal(run_steps(&stream, 10, RIGHT, 0.3).checked, 10 * MADE.most);
}

static void costly_probes_are_rarer_and_still_bring_drafts_back(void **state)
{
    (void)state;
    for (int is_costly = 0; is_costly < 2; is_costly++) {
        Stream stream = {.length = 1, .has_costly_probes = is_costly};
        run_steps(&stream, 60, WRONG, 0.3);
        assert_int_equal(run_steps(&stream, 256, WRONG, 0.3).made, is_costly ? 4 : 16);
        run_steps(&stream, 160, RIGHT, 0.3);
        assert_int_equal(run_steps(&stream, 10, RIGHT, 0.3).checked, 10 * MADE.most);
    }
}

static StepDrafts rated(StepDrafts guesses, float confidence)
{
    guesses.is_rated = true;
    for (int i = 0; i < MADE.most; i++) {
        guesses.confidences[i] = confidence;
    }
    return guesses;
}

static void a_drafters_record_outweighs_its_confidence(void **state)
{
    (void)state;
    const float confidences[] = {0, 0.05F, 0.3F, 0.9F, 1, NAN};
    for (size_t i = 0; i < COUNT_OF(confidences); i++) {
        StepDrafts right = rated(RIGHT, confidences[i]);
        StepDrafts wrong = rated(WRONG, confidences[i]);
        Stream stream = {.length = 1};
        run_steps(&stream, 60, right, 0.5);
        assert_int_equal(run_steps(&stream, 10, right, 0.5).checked, 10 * MADE.most);
        run_steps(&stream, 60, wrong, 0.5);
        Tally idle = run_steps(&stream, 320, wrong, 0.5);
        assert_in_range(idle.made, 1, 320 / 16);
        assert_int_equal(idle.checked, 0);
        run_steps(&stream, 80, right, 0.5);
        assert_int_equal(run_steps(&stream, 10, right, 0.5).checked, 10 * MADE.most);
    }
}

static void doubts_that_come_true_are_heeded_for_good(void **state)
{
    (void)state;
    StepDrafts guesses = rated((StepDrafts){.tokens = {0, 0, 1}}, 0.95F);
    guesses.confidences[2] = 0.05F;
    Stream stream = {.length = 1};
    run_steps(&stream, 100, guesses, 0.3);
    assert_int_equal(run_steps(&stream, 10, guesses, 0.3).checked, 10 * 2);
}

static void a_drafters_own_doubts_cut_its_drafts_short(void **state)
{
    (void)state;
    Drafts drafts = {.next = {9, 5, .is_rated = true, .confidences = {1, 0.9F, 0.1F, 1, 1}}};
    assert_int_equal(drafts_worth_checking(&drafts, &MADE, 9, 0.4), 2);
    assert_int_equal(drafts_worth_checking(&drafts, &MADE, 10, 0.4), 0);
}

static double step_seconds(double rows)
{
    return 0.02 + 0.001 * rows;
}

/* With drafts of which four in five are right. */
static double tokens_a_second(double streams, int drafts)
{
    double tokens = (1 - pow(0.8, 1 + drafts)) / 0.2;
    return streams * tokens / step_seconds(streams * (1 + drafts));
}

static void under_any_load_it_comes_near_the_best_number_of_drafts(void **state)
{
    (void)state;
    const float chances[] = {0.8F, 0.8F, 0.8F, 0.8F, 0.8F, 0.8F, 0.8F};
    const double loads[] = {1, 16, 400, 4, 60, 1};
    RowCosts costs = {0};
    for (size_t i = 0; i < COUNT_OF(loads); i++) {
        double rate = 0;
        for (int step = 0; step < 2000; step++) {
            int drafts = odds_best_count(chances, COUNT_OF(chances), row_costs_power(&costs));
            double rows = loads[i] * (1 + drafts);
            row_costs_note(&costs, rows, step_seconds(rows));
            rate += tokens_a_second(loads[i], drafts) / 2000;
        }
        for (int drafts = 0; drafts <= STEP_MAX_DRAFTS; drafts++) {
            assert_true(rate > 0.9 * tokens_a_second(loads[i], drafts));
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_longest_match_is_followed),
        cmocka_unit_test(a_copy_keeps_its_place_among_many_short_matches),
        cmocka_unit_test(drafts_stop_while_they_are_wrong_and_come_back),
        cmocka_unit_test(costly_probes_are_rarer_and_still_bring_drafts_back),
        cmocka_unit_test(a_drafters_record_outweighs_its_confidence),
        cmocka_unit_test(doubts_that_come_true_are_heeded_for_good),
        cmocka_unit_test(a_drafters_own_doubts_cut_its_drafts_short),
        cmocka_unit_test(under_any_load_it_comes_near_the_best_number_of_drafts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
