/* Each kind of checkpoint, and each rule of eviction, by name: the real scheduler on the fake
 * device. test_scheduler.c mixes them at random. */
#include "support/scheduler_rig.h"
#include "support/testing.h"

static const Cache *pool_of(const Rig *rig)
{
    return &scheduler_tiers(rig->engine.scheduler)->device;
}

/* What a prompt that parts from the text after `kept` tokens would find. Changes nothing. */
static const CachedPage *find_within(const Rig *rig, const Text *text, int kept)
{
    Chain chain;
    chain_init(&chain, text->tokens, kept, kept);
    chain_seed(&chain, (Digest){0}, NULL);
    chain_key_pages(&chain, kept / PAGE_TOKENS);
    const CachedPage *found = cache_find(pool_of(rig), &chain, kept, MATCH_TOKENS);
    chain_free(&chain);
    return found;
}

static int saved_within(const Rig *rig, const Text *text, int kept)
{
    const CachedPage *found = find_within(rig, text, kept);
    return found ? found->end : 0;
}

static bool is_superseded(const Rig *rig, const Text *text, int position)
{
    assert_int_equal(saved_within(rig, text, position), position);
    return find_within(rig, text, position)->queue == &pool_of(rig)->superseded;
}

/* ---- Where checkpoints lie ---- */

static void a_chat_saves_its_instructions_and_last_messages(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(SNAPSHOT, ROOMY_POOL);
    Text chat = instructions(rig, 200);
    add_user_message(rig, &chat, 200);
    add_tool_result(rig, &chat, 234);
    assert_int_equal(ask(rig, &chat, 1)->cached, 0);
    const int kept_and_found[][2] = {{191, 0}, {200, 192}, {383, 192}, {400, 384}, {644, 576}};
    for (size_t i = 0; i < COUNT_OF(kept_and_found); i++) {
        assert_int_equal(saved_within(rig, &chat, kept_and_found[i][0]), kept_and_found[i][1]);
    }
    Text other = edited(rig, &chat, 200, 30);
    assert_int_equal(ask(rig, &other, 5)->cached, 192);
    scheduler_rig_close(rig);
}

static void a_repeated_prompt_computes_its_last_token(void **state)
{
    (void)state;
    for (int snapshot = 0; snapshot <= SNAPSHOT; snapshot += SNAPSHOT) {
        Rig *rig = scheduler_rig_open(snapshot, ROOMY_POOL);
        const int length_and_cached[][2] = {{1, 0}, {64, 0}, {65, 64}, {256, 192}, {300, 256}};
        for (size_t i = 0; i < COUNT_OF(length_and_cached); i++) {
            Text prompt = plain(rig, length_and_cached[i][0]);
            ask(rig, &prompt, 70);
            assert_int_equal(ask(rig, &prompt, 70)->cached, length_and_cached[i][1]);
        }
        scheduler_rig_close(rig);
    }
}

static void an_edited_ending_costs_little(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(SNAPSHOT, ROOMY_POOL);
    Text prompt = plain(rig, 10000);
    ask(rig, &prompt, 1);
    for (int edit = 10; edit <= prompt.length / 2; edit += 10) {
        int cost = prompt.length - saved_within(rig, &prompt, prompt.length - edit);
        assert_in_range(cost, edit, MAX(4 * edit, 512) + PAGE_TOKENS);
    }
    assert_int_equal(finish_all(rig).idle_pages, 10000 / PAGE_TOKENS + 4 * SNAPSHOT);
    scheduler_rig_close(rig);
}

static void a_divergence_is_saved_once_it_is_seen(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(SNAPSHOT, ROOMY_POOL);
    Text first = plain(rig, 900);
    Text second = edited(rig, &first, 330, 200);
    Text third = edited(rig, &first, 325, 200);
    ask(rig, &first, 3);
    assert_int_equal(ask(rig, &second, 3)->cached, 0);
    assert_int_equal(ask(rig, &third, 3)->cached, 320);
    scheduler_rig_close(rig);
}

static void attention_alone_shares_every_whole_page(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(0, ROOMY_POOL);
    Text first = plain(rig, 900);
    Text second = edited(rig, &first, 330, 200);
    ask(rig, &first, 3);
    assert_int_equal(ask(rig, &second, 3)->cached, 320);
    scheduler_rig_close(rig);
}

/* ---- Responses ---- */

static void check_turns(int snapshot, int steps_in_flight, bool stops)
{
    CacheOptions cache = {.page_count = ROOMY_POOL, .snapshot_pages = snapshot};
    Rig *rig = scheduler_rig_open_deep(cache, steps_in_flight);
    rig->settings.ignore_eos = !stops;
    Text chat = {0};
    for (int turn = 0, expected = 0; turn < 12; turn++) {
        add_user_message(rig, &chat, 1 + 11 * turn);
        rig->settings.min_tokens = 2;
        /* By its length, every other response's checkpoint is at the end of a page. */
        int to_page_end = 2 * PAGE_TOKENS + 1 - chat.length % PAGE_TOKENS;
        Call *call = ask(rig, &chat, stops ? 2000 : to_page_end + turn % 2 * 9);
        assert_int_equal(call->answer.finish, stops ? FINISH_STOP : FINISH_LENGTH);
        assert_int_equal(call->cached, expected);
        chat = call->text;
        expected = chat.length - 1;
    }
    scheduler_rig_close(rig);
}

/* With two steps in flight, a response that stops has run one row past its end. */
static void each_turn_resumes_before_the_last_sampled_token(void **state)
{
    (void)state;
    for (int variant = 0; variant < 8; variant++) {
        check_turns(variant & 1 ? SNAPSHOT : 0, variant & 2 ? 2 : 1, variant & 4);
    }
}

static void a_cancelled_or_edited_response_is_read_as_a_prompt(void **state)
{
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        Rig *rig = scheduler_rig_open(variant & 1 ? SNAPSHOT : 0, ROOMY_POOL);
        bool cancels = variant & 2;
        Text prompt = plain(rig, 100);
        Call *call = start(rig, &prompt, 300);
        while (cancels && call->text.length < 350) {
            take_turn(rig);
        }
        if (cancels) {
            cancel(rig, call);
        }
        finish_all(rig);
        Text next = edited(rig, &call->text, 350, 100);
        memset(next.generated, 0, sizeof next.generated);
        assert_int_equal(ask(rig, &next, 3)->cached, 64);
        scheduler_rig_close(rig);
    }
}

/* The older request needs the whole pool, so nothing of the younger one stays cached. */
static void row_types_outlive_a_preemption(void **state)
{
    (void)state;
    for (int snapshot = 0; snapshot <= SNAPSHOT; snapshot += SNAPSHOT) {
        Rig *rig = scheduler_rig_open(snapshot, 14);
        Text chat = plain(rig, 70);
        chat = ask(rig, &chat, 100)->text;
        add_user_message(rig, &chat, 30);
        Text other = plain(rig, 1);
        start(rig, &other, 14 * PAGE_TOKENS - 1);
        Call *call = start(rig, &chat, 500);
        EngineStatistics statistics = finish_all(rig);
        assert_int_equal(statistics.preemptions, 1);
        assert_int_equal(statistics.prompt_rows, 70 + 1 + 36 + 70 + 36);
        assert_int_equal(call->cached, 169);
        scheduler_rig_close(rig);
    }
}

/* The older request scores the same tokens, so its pages hold them as prompt rows. */
static void a_preempted_request_takes_no_other_row_types(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(0, 14);
    Text chat = plain(rig, 70);
    chat = ask(rig, &chat, 100)->text;
    add_user_message(rig, &chat, 5);
    Text scored = chat;
    memset(scored.generated, 0, sizeof scored.generated);
    rig->settings.prompt_logprobs = 0;
    start(rig, &scored, 14 * PAGE_TOKENS - scored.length);
    rig->settings.prompt_logprobs = STEP_NO_LOGPROBS;
    Call *call = start(rig, &chat, 500);
    assert_int_equal(finish_all(rig).preemptions, 1);
    assert_int_equal(call->cached, 169);
    scheduler_rig_close(rig);
}

static void a_preempted_request_resumes_from_what_is_left(void **state)
{
    (void)state;
    for (int snapshot = 0; snapshot <= 1; snapshot++) {
        Rig *rig = scheduler_rig_open(snapshot, 16);
        Text prompts[] = {plain(rig, 1), plain(rig, 200)};
        start(rig, &prompts[0], 450);
        start(rig, &prompts[1], 700);
        EngineStatistics statistics = finish_all(rig);
        assert_int_equal(statistics.preemptions, 1);
        /* A snapshot is evicted before anyone is preempted. */
        assert_int_equal(statistics.prompt_rows, snapshot ? 401 : 201);
        scheduler_rig_close(rig);
    }
}

/* ---- Who shares ---- */

static void salts_and_scoring_take_no_hit(void **state)
{
    (void)state;
    for (int snapshot = 0; snapshot <= SNAPSHOT; snapshot += SNAPSHOT) {
        Rig *rig = scheduler_rig_open(snapshot, ROOMY_POOL);
        Text prompt = plain(rig, 300);
        const char *salts[] = {NULL, "a", "b", "", "a"};
        for (size_t i = 0; i < COUNT_OF(salts); i++) {
            rig->settings.cache_salt = salts[i];
            assert_int_equal(ask(rig, &prompt, 3)->cached, i < 3 ? 0 : 256);
        }
        rig->settings.prompt_logprobs = 0;
        assert_int_equal(ask(rig, &prompt, 3)->cached, 0);
        scheduler_rig_close(rig);
    }
}

static void a_disabled_cache_keeps_nothing(void **state)
{
    (void)state;
    CacheOptions cache = {.page_count = ROOMY_POOL, .snapshot_pages = SNAPSHOT, .disabled = true};
    Rig *rig = scheduler_rig_open_deep(cache, 1);
    Text prompt = plain(rig, 200);
    ask(rig, &prompt, 3);
    assert_int_equal(ask(rig, &prompt, 3)->cached, 0);
    assert_int_equal(finish_all(rig).idle_pages, 0);
    assert_int_equal(finish_all(rig).steps, 2 * 3);
    scheduler_rig_close(rig);
}

/* The first may be cancelled before it has got that far. */
static void check_computed_once(int snapshot, bool identical, bool cancels)
{
    Rig *rig = scheduler_rig_open(snapshot, ROOMY_POOL);
    Text prefix = plain(rig, 700);
    for (int i = 0; i < 2 * SLOTS; i++) {
        Text prompt = identical ? prefix : edited(rig, &prefix, 650, 200);
        start(rig, &prompt, 20);
    }
    if (cancels) {
        take_turn(rig);
        cancel(rig, &rig->calls[0]);
    }
    finish_all(rig);
    for (int i = 1 + cancels; i < rig->call_count; i++) {
        assert_int_equal(rig->calls[i].cached, 640);
    }
    scheduler_rig_close(rig);
}

static void concurrent_requests_compute_their_prefix_once(void **state)
{
    (void)state;
    for (int variant = 0; variant < 8; variant++) {
        check_computed_once(variant & 1 ? SNAPSHOT : 0, variant & 2, variant & 4);
    }
}

static void a_stop_for_a_snapshot_holds_up_no_other_prompt(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(SNAPSHOT, ROOMY_POOL);
    for (int i = 0; i < SLOTS; i++) {
        Text prompt = plain(rig, 100);
        start(rig, &prompt, 1);
    }
    assert_int_equal(finish_all(rig).steps, 2);
    scheduler_rig_close(rig);
}

/* ---- Eviction ---- */

/* Takes all of the pool's free pages and `evicted` more, and saves nothing that stays. */
static void squeeze(Rig *rig, int page_count, int evicted)
{
    int pages = page_count - finish_all(rig).idle_pages + evicted;
    Text prompt = plain(rig, 1);
    Call *call = start(rig, &prompt, pages * PAGE_TOKENS);
    while (call->sequence->table.count < pages) {
        take_turn(rig);
    }
    cancel(rig, call);
    finish_all(rig);
}

static void a_tool_loop_keeps_what_a_template_may_go_back_to(void **state)
{
    (void)state;
    const int pool = 100;
    Rig *rig = scheduler_rig_open(SNAPSHOT, pool);
    Text bystander = plain(rig, 100);
    ask(rig, &bystander, 1);
    Text chat = instructions(rig, 130);
    add_user_message(rig, &chat, 130);
    const Call *calls[6];
    const int turns = COUNT_OF(calls);
    for (int turn = 0; turn < turns; turn++) {
        calls[turn] = ask(rig, &chat, 70);
        chat = calls[turn]->text;
        add_tool_result(rig, &chat, 130);
    }
    /* The first turn saved a response, and three more a message too. Each has a partial page. */
    squeeze(rig, pool, 7 * SNAPSHOT + 4);
    assert_int_equal(saved_within(rig, &bystander, 100), 64);
    assert_int_equal(saved_within(rig, &chat, 130), 128);
    assert_int_equal(saved_within(rig, &chat, calls[3]->text.length), 256);
    for (int turn = 4; turn < turns; turn++) {
        int length = calls[turn]->text.length;
        assert_int_equal(saved_within(rig, &chat, length), length - 1);
    }
    scheduler_rig_close(rig);
}

static void a_user_message_is_superseded_after_its_tool_loop(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(SNAPSHOT, ROOMY_POOL);
    Text chat = {0};
    add_user_message(rig, &chat, 130);
    for (int turn = 0; turn < 4; turn++) {
        chat = ask(rig, &chat, 10)->text;
        add_tool_result(rig, &chat, 70);
    }
    assert_false(is_superseded(rig, &chat, 128));
    add_user_message(rig, &chat, 70);
    ask(rig, &chat, 10);
    assert_true(is_superseded(rig, &chat, 128));
    scheduler_rig_close(rig);
}

/* That message may have been a sub-agent's task. */
static void the_turn_before_a_user_message_is_superseded_by_the_next_message(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(SNAPSHOT, ROOMY_POOL);
    Text chat = plain(rig, 130);
    chat = ask(rig, &chat, 10)->text;
    int fork = chat.length - 1;
    add_user_message(rig, &chat, 200);
    for (int turn = 0; turn < 4; turn++) {
        chat = ask(rig, &chat, 10)->text;
        add_tool_result(rig, &chat, 70);
    }
    assert_false(is_superseded(rig, &chat, fork));
    add_user_message(rig, &chat, 70);
    ask(rig, &chat, 10);
    assert_true(is_superseded(rig, &chat, fork));
    scheduler_rig_close(rig);
}

static void a_spaced_point_that_is_hit_becomes_a_branch_point(void **state)
{
    (void)state;
    for (int hits = 0; hits <= 1; hits++) {
        Rig *rig = scheduler_rig_open(SNAPSHOT, ROOMY_POOL);
        Text chat = plain(rig, 1100);
        for (int turn = 0; turn < 3; turn++) {
            chat = ask(rig, &chat, 10)->text;
            add_user_message(rig, &chat, 70);
            if (turn < hits) {
                Text other = edited(rig, &chat, 520, 100);
                assert_int_equal(ask(rig, &other, 1)->cached, 512);
            }
        }
        assert_int_equal(is_superseded(rig, &chat, 512), hits == 0);
        scheduler_rig_close(rig);
    }
}

static void a_branch_point_is_not_superseded(void **state)
{
    (void)state;
    const int pool = 100;
    Rig *rig = scheduler_rig_open(SNAPSHOT, pool);
    Text bystander = plain(rig, 500);
    ask(rig, &bystander, 1);
    Text chat = edited(rig, &bystander, 200, 0);
    chat.length++;
    for (int turn = 0; turn < 3; turn++) {
        add_user_message(rig, &chat, 130);
        chat = ask(rig, &chat, 70)->text;
    }
    squeeze(rig, pool, 2 * SNAPSHOT + 1);
    assert_int_equal(saved_within(rig, &chat, rig->calls[1].text.length), 192);
    assert_int_equal(saved_within(rig, &bystander, 500), 448);
    scheduler_rig_close(rig);
}

static void the_least_recently_used_goes_first(void **state)
{
    (void)state;
    for (int snapshot = 0; snapshot <= SNAPSHOT; snapshot += SNAPSHOT) {
        Rig *rig = scheduler_rig_open(snapshot, 30);
        Text prompts[] = {plain(rig, 200), plain(rig, 200)};
        ask(rig, &prompts[0], 1);
        ask(rig, &prompts[1], 1);
        ask(rig, &prompts[0], 1);
        squeeze(rig, 30, 1);
        assert_int_equal(saved_within(rig, &prompts[0], 200), 192);
        assert_int_equal(saved_within(rig, &prompts[1], 200), snapshot ? 0 : 128);
        scheduler_rig_close(rig);
    }
}

static void a_pool_too_small_for_a_snapshot_only_misses(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(SNAPSHOT, 6);
    Text prompt = plain(rig, 100);
    ask(rig, &prompt, 1);
    assert_int_equal(saved_within(rig, &prompt, 100), 64);
    Text longer = edited(rig, &prompt, 100, 270);
    assert_int_equal(ask(rig, &longer, 10)->cached, 0);
    assert_int_equal(ask(rig, &longer, 10)->cached, 0);
    scheduler_rig_close(rig);
}

static void idle_pages_do_not_spread_over_untouched_memory(void **state)
{
    (void)state;
    Rig *rig =
        scheduler_rig_open_deep((CacheOptions){.page_count = ROOMY_POOL, .max_idle_pages = 10}, 1);
    for (int i = 0; i < 20; i++) {
        Text prompt = plain(rig, 200);
        ask(rig, &prompt, 1);
        assert_int_equal(ask(rig, &prompt, 1)->cached, 192);
    }
    assert_in_range(pool_of(rig)->pool.first_untouched, 10, 10 + 4);
    scheduler_rig_close(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_chat_saves_its_instructions_and_last_messages),
        cmocka_unit_test(a_repeated_prompt_computes_its_last_token),
        cmocka_unit_test(an_edited_ending_costs_little),
        cmocka_unit_test(a_divergence_is_saved_once_it_is_seen),
        cmocka_unit_test(attention_alone_shares_every_whole_page),
        cmocka_unit_test(each_turn_resumes_before_the_last_sampled_token),
        cmocka_unit_test(a_cancelled_or_edited_response_is_read_as_a_prompt),
        cmocka_unit_test(row_types_outlive_a_preemption),
        cmocka_unit_test(a_preempted_request_takes_no_other_row_types),
        cmocka_unit_test(a_preempted_request_resumes_from_what_is_left),
        cmocka_unit_test(salts_and_scoring_take_no_hit),
        cmocka_unit_test(a_disabled_cache_keeps_nothing),
        cmocka_unit_test(concurrent_requests_compute_their_prefix_once),
        cmocka_unit_test(a_stop_for_a_snapshot_holds_up_no_other_prompt),
        cmocka_unit_test(a_tool_loop_keeps_what_a_template_may_go_back_to),
        cmocka_unit_test(a_user_message_is_superseded_after_its_tool_loop),
        cmocka_unit_test(the_turn_before_a_user_message_is_superseded_by_the_next_message),
        cmocka_unit_test(a_spaced_point_that_is_hit_becomes_a_branch_point),
        cmocka_unit_test(a_branch_point_is_not_superseded),
        cmocka_unit_test(the_least_recently_used_goes_first),
        cmocka_unit_test(a_pool_too_small_for_a_snapshot_only_misses),
        cmocka_unit_test(idle_pages_do_not_spread_over_untouched_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
