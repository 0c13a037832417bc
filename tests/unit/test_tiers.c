/* The rules of RAM and the disk by name, and the ways in which servers have been seen to stall or
 * to compute a conversation twice. test_scheduler.c mixes them at random. */
#include "support/scheduler_rig.h"
#include "support/testing.h"

enum {
    CHAT = 20 * PAGE_TOKENS,
    CHAT_BLOCKS = 22 + 3 * SNAPSHOT, /* after one turn */
};

static FakeWeather *weather(Rig *rig)
{
    return fake_storage_weather(rig->engine.storage);
}

static Rig *open_rig(CacheOptions cache)
{
    Rig *rig = scheduler_rig_open_deep(cache, 2);
    *weather(rig) = (FakeWeather){.seconds = {0.01, 0.01, 0.001, 0.1, 0.1}};
    return rig;
}

static Rig *open_with_disk(int ram_pages, bool writes_on_evict)
{
    return open_rig((CacheOptions){.page_count = 60,
                                   .snapshot_pages = SNAPSHOT,
                                   .ram_pages = ram_pages,
                                   .has_disk = true,
                                   .writes_on_evict = writes_on_evict});
}

static Text new_chat(Rig *rig)
{
    Text chat = {0};
    add_user_message(rig, &chat, CHAT - 300);
    return chat;
}

static Call *start_next_turn(Rig *rig, const Call *earlier)
{
    Text chat = earlier->text;
    add_user_message(rig, &chat, 70);
    return start(rig, &chat, 40);
}

static Call *first_turn(Rig *rig)
{
    Text chat = new_chat(rig);
    return ask(rig, &chat, 300);
}

static bool resumed_after(const Call *call, const Call *earlier)
{
    return call->cached == earlier->text.length - 1;
}

static void assert_next_turn_resumes(Rig *rig, const Call *earlier)
{
    Call *call = start_next_turn(rig, earlier);
    finish_all(rig);
    assert_int_equal(call->cached, earlier->text.length - 1);
}

/* For when the checkpoint will not be had. */
static Call *start_afresh(Rig *rig, const Call *earlier)
{
    Call afresh = *earlier;
    memset(afresh.text.generated, 0, sizeof afresh.text.generated);
    return start_next_turn(rig, &afresh);
}

/* ---- Stalls ---- */

/* A prompt is always waiting for its turn, and only a preemption gives the streams a page. */
static void a_full_pool_behind_full_slots_keeps_moving(void **state)
{
    (void)state;
    for (int ram_pages = 0; ram_pages <= 100; ram_pages += 100) {
        Rig *rig =
            open_rig((CacheOptions){.page_count = 16, .snapshot_pages = 1, .ram_pages = ram_pages});
        for (int i = 0; i < 2 * SLOTS; i++) {
            Text prompt = plain(rig, 10);
            start(rig, &prompt, 600);
        }
        EngineStatistics statistics = finish_all(rig);
        assert_true(statistics.preemptions > 0);
        assert_true(rig->engine.now < 0.01 * (double)statistics.steps);
        scheduler_rig_close(rig);
    }
}

/* The queue is more urgent than the prompt that runs, and none of it can start. */
static void requests_that_cannot_start_take_no_lane(void **state)
{
    (void)state;
    Rig *rig = scheduler_rig_open(SNAPSHOT, 100);
    Text prompt = plain(rig, 60 * PAGE_TOKENS);
    Call *running = start(rig, &prompt, 1);
    take_turn(rig);
    rig->settings.priority = -1;
    for (int i = 0; i < 8; i++) {
        prompt = plain(rig, 60 * PAGE_TOKENS);
        start(rig, &prompt, 1);
    }
    finish_all(rig);
    assert_true(running->first_token_at < rig->calls[1].first_token_at);
    scheduler_rig_close(rig);
}

static void a_stalled_look_up_is_a_miss_and_holds_up_nobody(void **state)
{
    (void)state;
    Rig *rig = open_with_disk(200, false);
    Text prompt = plain(rig, 10);
    Call *stream = start(rig, &prompt, 2000);
    run_until_length(rig, stream, 20);
    weather(rig)->seconds[ERRAND_FIND] = INFINITY;
    for (int i = 0; i < 2; i++) {
        double began = rig->engine.now;
        prompt = plain(rig, 100);
        Call *call = start(rig, &prompt, 1);
        run_until_length(rig, call, 101);
        assert_near(call->first_token_at - began, i == 0 ? TIERS_FIND_SECONDS : 0, 0.2);
    }
    assert_int_equal(finish_all(rig).tiers.disk_timeouts, 2);
    assert_true(stream->longest_gap < 0.06);
    scheduler_rig_close(rig);
}

static void others_pass_a_slow_read_but_leave_it_its_room(void **state)
{
    (void)state;
    Rig *rig = open_with_disk(200, false);
    Call *first = first_turn(rig);
    fake_engine_restart(&rig->engine);
    weather(rig)->seconds[ERRAND_READ] = 10;
    Call *next = start_next_turn(rig, first);
    Text prompts[] = {plain(rig, 200), plain(rig, 40 * PAGE_TOKENS)};
    Call *small = start(rig, &prompts[0], 1);
    Call *large = start(rig, &prompts[1], 1);
    finish_all(rig);
    assert_true(resumed_after(next, first));
    assert_true(small->first_token_at < next->first_token_at - 4);
    assert_true(large->first_token_at > next->first_token_at);
    scheduler_rig_close(rig);
}

static void a_stalled_write_holds_up_no_turn(void **state)
{
    (void)state;
    Rig *rig = open_with_disk(2 * CHAT_BLOCKS, false);
    weather(rig)->seconds[ERRAND_WRITE] = INFINITY;
    for (int i = 0; i < 6; i++) {
        assert_next_turn_resumes(rig, first_turn(rig));
    }
    assert_true(rig->engine.now < 6 * 2 + 2 * TIERS_ROOM_SECONDS);
    scheduler_rig_close(rig);
}

/* Short requests save snapshots faster than RAM or the disk takes them, so they pile up in the
 * pool.
 */
static void snapshots_on_their_way_hold_up_no_stream(void **state)
{
    (void)state;
    const ErrandKind slow[] = {ERRAND_SPILL, ERRAND_WRITE};
    for (size_t i = 0; i < COUNT_OF(slow); i++) {
        Rig *rig = open_with_disk(slow[i] == ERRAND_SPILL ? ROOMY_POOL : 70, false);
        weather(rig)->seconds[slow[i]] = slow[i] == ERRAND_SPILL ? 0.25 : 1.5;
        Text prompt = plain(rig, 10);
        Call *stream = start(rig, &prompt, 1000);
        while (rig->call_count < MAX_CALLS) {
            prompt = plain(rig, 65);
            start(rig, &prompt, 3);
        }
        assert_int_equal(finish_all(rig).tiers.dropped, 0);
        assert_true(stream->longest_gap < 0.06);
        scheduler_rig_close(rig);
    }
}

/* ---- Computing twice ---- */

/* Eight agents, of which the pool holds two. */
static void every_turn_restores_though_the_pool_is_full(void **state)
{
    (void)state;
    for (int variant = 0; variant < 6; variant++) {
        Rig *rig = open_rig((CacheOptions){
            .page_count = 70,
            .snapshot_pages = variant % 2 * SNAPSHOT,
            .ram_pages = variant < 2 ? ROOMY_POOL : 100,
            .has_disk = variant >= 2,
            .writes_on_evict = variant >= 4,
        });
        const Call *turns[8];
        for (size_t i = 0; i < COUNT_OF(turns); i++) {
            Text chat = new_chat(rig);
            turns[i] = start(rig, &chat, 300);
        }
        for (int i = 0; rig->call_count < MAX_CALLS; i = (i + 1) % (int)COUNT_OF(turns)) {
            run_until_length(rig, turns[i], MODEL_LEN);
            turns[i] = start_next_turn(rig, turns[i]);
        }
        TierStatistics tiers = finish_all(rig).tiers;
        for (int i = COUNT_OF(turns); i < MAX_CALLS; i++) {
            assert_true(resumed_after(&rig->calls[i], &rig->calls[i - COUNT_OF(turns)]));
        }
        assert_true(tiers.restores > MAX_CALLS / 2);
        assert_int_equal(tiers.disk_reads > 0, variant >= 2);
        scheduler_rig_close(rig);
    }
}

static void a_restore_without_ram_leaves_the_disks_entry(void **state)
{
    (void)state;
    Rig *rig = open_with_disk(CHAT_BLOCKS, false);
    Call *first = first_turn(rig);
    fake_engine_restart(&rig->engine);

    /* A slow write holds most of RAM for longer than a read waits. */
    weather(rig)->seconds[ERRAND_WRITE] = 8 * TIERS_READ_SECONDS;
    Text other = new_chat(rig);
    run_until_length(rig, start(rig, &other, 1), MODEL_LEN);
    while (rig_statistics(rig).used_pages > 0) {
        take_turn(rig);
    }
    weather(rig)->seconds[ERRAND_WRITE] = 0.1;
    Call *impatient = start_afresh(rig, first);
    while (!impatient->sequence->has_started) {
        take_turn(rig);
    }
    assert_int_equal(rig_statistics(rig).tiers.disk_timeouts, 1);
    cancel(rig, impatient);
    finish_all(rig);
    assert_next_turn_resumes(rig, first);
    scheduler_rig_close(rig);
}

static void a_damaged_entry_gives_way_to_a_shorter_one(void **state)
{
    (void)state;
    Rig *rig = open_with_disk(200, false);
    Call *first = first_turn(rig);
    fake_engine_restart(&rig->engine);
    Call *next = start_afresh(rig, first);
    while (next->sequence->claim.found.rows == 0 && next->sequence->claim.promised == 0) {
        take_turn(rig);
    }
    weather(rig)->fail_in = 1;
    while (next->sequence->claim.attempts < 2) {
        take_turn(rig);
    }
    weather(rig)->fail_in = 0;
    finish_all(rig);
    assert_int_equal(next->cached, (CHAT - 300) / PAGE_TOKENS * PAGE_TOKENS);
    scheduler_rig_close(rig);
}

/* Requests of one token, which need pages and leave a checkpoint each. */
static void crowd(Rig *rig, int count)
{
    for (int i = 0; i < count; i++) {
        Text prompt = plain(rig, 65);
        ask(rig, &prompt, 1);
    }
}

/* A title request resumes from the same turn as the conversation's next one will. */
static void a_side_request_leaves_the_conversation_its_checkpoint(void **state)
{
    (void)state;
    Rig *rig =
        open_rig((CacheOptions){.page_count = 40, .snapshot_pages = SNAPSHOT, .ram_pages = 80});
    crowd(rig, 20);
    Call *first = first_turn(rig);
    assert_next_turn_resumes(rig, first);
    Call *second = &rig->calls[rig->call_count - 1];
    assert_next_turn_resumes(rig, second);
    crowd(rig, 8);
    assert_next_turn_resumes(rig, second);
    scheduler_rig_close(rig);
}

static Call *after_tool_result(Rig *rig, const Call *earlier)
{
    Text chat = earlier->text;
    add_tool_result(rig, &chat, 70);
    return ask(rig, &chat, 40);
}

/* Only what is current reaches the disk. */
static void assert_resumes_after_a_restart(Rig *rig, const Call *earlier)
{
    scheduler_flush(rig->engine.scheduler);
    finish_all(rig);
    fake_engine_restart(&rig->engine);
    assert_true(resumed_after(after_tool_result(rig, earlier), earlier));
}

static void sub_agents_leave_the_conversation_its_checkpoint(void **state)
{
    (void)state;
    Rig *rig = open_with_disk(ROOMY_POOL, true);
    const Call *main = after_tool_result(rig, first_turn(rig));
    for (int agent = 0; agent < 2; agent++) {
        Text task = main->text;
        add_user_message(rig, &task, 200 + agent);
        const Call *turn = ask(rig, &task, 40);
        for (int i = 0; i < 3; i++) {
            turn = after_tool_result(rig, turn);
        }
    }
    assert_resumes_after_a_restart(rig, main);
    scheduler_rig_close(rig);
}

static void a_retried_side_request_leaves_the_conversation_its_checkpoint(void **state)
{
    (void)state;
    Rig *rig = open_with_disk(ROOMY_POOL, true);
    const Call *main = first_turn(rig);
    Text side = main->text;
    add_tool_result(rig, &side, 200);
    ask(rig, &side, 5);
    assert_true(ask(rig, &side, 5)->cached > main->text.length);
    assert_resumes_after_a_restart(rig, main);
    scheduler_rig_close(rig);
}

/* A spill and a read bring the same pages into RAM at once. */
static void overlapping_stores_of_a_page_both_succeed(void **state)
{
    (void)state;
    for (int reads_first = 0; reads_first <= 1; reads_first++) {
        Rig *rig = open_with_disk(200, false);
        Call *first = first_turn(rig);
        fake_engine_restart(&rig->engine);
        weather(rig)->seconds[ERRAND_READ] = reads_first ? 2 : 8;
        weather(rig)->seconds[ERRAND_SPILL] = reads_first ? 8 : 1;
        Call *next = start_next_turn(rig, first);
        Text branch = edited(rig, &first->text, CHAT / 2, 100);
        Call *other = start(rig, &branch, 30);
        while (!next->sequence->has_started) {
            assert_true(next->sequence->claim.attempts <= 1);
            take_turn(rig);
        }
        finish_all(rig);
        assert_true(resumed_after(next, first));
        assert_int_equal(other->cached, 0);
        fake_engine_restart(&rig->engine);
        assert_int_equal(ask(rig, &branch, 1)->cached, branch.length / PAGE_TOKENS * PAGE_TOKENS);
        scheduler_rig_close(rig);
    }
}

static void a_preempted_hybrid_computes_nothing_again(void **state)
{
    (void)state;
    Rig *rig =
        open_rig((CacheOptions){.page_count = 24, .snapshot_pages = SNAPSHOT, .ram_pages = 200});
    Text prompts[] = {plain(rig, 1), plain(rig, 200)};
    start(rig, &prompts[0], 1200);
    start(rig, &prompts[1], 700);
    EngineStatistics statistics = finish_all(rig);
    assert_int_equal(statistics.preemptions, 1);
    assert_int_equal(statistics.prompt_rows, 201);
    assert_in_range(statistics.generated_rows, 1898, 1899);
    scheduler_rig_close(rig);
}

/* The first round finds the token that is in flight at the preemption. In the second it is the
 * last.
 */
static void a_response_that_ends_while_preempted_is_saved(void **state)
{
    (void)state;
    int max_tokens = 700;
    for (int round = 0; round < 2; round++) {
        Rig *rig = open_rig(
            (CacheOptions){.page_count = 24, .snapshot_pages = SNAPSHOT, .ram_pages = 200});
        Text prompts[] = {plain(rig, 1), plain(rig, 200)};
        start(rig, &prompts[0], 1200);
        Call *victim = start(rig, &prompts[1], max_tokens);
        while (rig_statistics(rig).preemptions == 0) {
            take_turn(rig);
        }
        assert_int_equal(victim->sequence->pending, 1);
        max_tokens = victim->text.length + 1 - prompts[1].length;
        finish_all(rig);
        assert_next_turn_resumes(rig, victim);
        scheduler_rig_close(rig);
    }
}

static void what_a_queued_request_needs_is_evicted_last(void **state)
{
    (void)state;
    Rig *rig =
        open_rig((CacheOptions){.page_count = 40, .snapshot_pages = SNAPSHOT, .ram_pages = 60});
    Call *first = first_turn(rig);
    Call *next = start_next_turn(rig, first);
    rig->settings.priority = -1;
    for (int i = 0; i < 30; i++) {
        Text prompt = plain(rig, 200);
        start(rig, &prompt, 1);
    }
    finish_all(rig);
    assert_true(resumed_after(next, first));
    scheduler_rig_close(rig);
}

/* ---- What is copied and written ---- */

static void turns_share_their_pages_in_ram(void **state)
{
    (void)state;
    Rig *rig = open_with_disk(200, false);
    const Call *turn = first_turn(rig);
    const PagePool *ram = &scheduler_tiers(rig->engine.scheduler)->ram->pool;
    int before = ram->idle_count;
    assert_next_turn_resumes(rig, turn);
    assert_in_range(ram->idle_count - before, 1, 3 + 2 * SNAPSHOT);
    scheduler_rig_close(rig);
}

static void on_evict_writes_at_the_end_only_what_is_current(void **state)
{
    (void)state;
    for (int on_evict = 0; on_evict <= 1; on_evict++) {
        Rig *rig = open_with_disk(ROOMY_POOL, on_evict);
        const Call *turn = first_turn(rig);
        for (int i = 0; i < 9; i++, turn++) {
            assert_next_turn_resumes(rig, turn);
        }
        assert_int_equal(rig_statistics(rig).tiers.disk_writes, on_evict ? 0 : 20);
        scheduler_flush(rig->engine.scheduler);
        assert_int_equal(finish_all(rig).tiers.disk_writes, on_evict ? 4 : 20);
        assert_false(tiers_owe_disk(scheduler_tiers(rig->engine.scheduler)));
        fake_engine_restart(&rig->engine);
        assert_next_turn_resumes(rig, turn);
        scheduler_rig_close(rig);
    }
}

static void a_failed_write_is_tried_once_more_at_the_end(void **state)
{
    (void)state;
    for (int recovers = 0; recovers <= 1; recovers++) {
        Rig *rig = open_with_disk(ROOMY_POOL, false);
        weather(rig)->fail_in = 1;
        const Call *turn = first_turn(rig);
        weather(rig)->fail_in = !recovers;
        scheduler_flush(rig->engine.scheduler);
        assert_int_equal(finish_all(rig).tiers.disk_writes, recovers ? 2 : 0);
        assert_false(tiers_owe_disk(scheduler_tiers(rig->engine.scheduler)));
        if (recovers) {
            assert_resumes_after_a_restart(rig, turn);
        }
        scheduler_rig_close(rig);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_pool_behind_full_slots_keeps_moving),
        cmocka_unit_test(requests_that_cannot_start_take_no_lane),
        cmocka_unit_test(a_stalled_look_up_is_a_miss_and_holds_up_nobody),
        cmocka_unit_test(others_pass_a_slow_read_but_leave_it_its_room),
        cmocka_unit_test(a_stalled_write_holds_up_no_turn),
        cmocka_unit_test(snapshots_on_their_way_hold_up_no_stream),
        cmocka_unit_test(every_turn_restores_though_the_pool_is_full),
        cmocka_unit_test(a_restore_without_ram_leaves_the_disks_entry),
        cmocka_unit_test(a_damaged_entry_gives_way_to_a_shorter_one),
        cmocka_unit_test(a_side_request_leaves_the_conversation_its_checkpoint),
        cmocka_unit_test(sub_agents_leave_the_conversation_its_checkpoint),
        cmocka_unit_test(a_retried_side_request_leaves_the_conversation_its_checkpoint),
        cmocka_unit_test(overlapping_stores_of_a_page_both_succeed),
        cmocka_unit_test(a_preempted_hybrid_computes_nothing_again),
        cmocka_unit_test(a_response_that_ends_while_preempted_is_saved),
        cmocka_unit_test(what_a_queued_request_needs_is_evicted_last),
        cmocka_unit_test(turns_share_their_pages_in_ram),
        cmocka_unit_test(on_evict_writes_at_the_end_only_what_is_current),
        cmocka_unit_test(a_failed_write_is_tried_once_more_at_the_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
