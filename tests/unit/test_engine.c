/* The engine's thread, over a fake device: every request ends exactly once, whatever happens. */
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "engine/scheduler.h"
#include "support/fake_device.h"
#include "support/scratch.h"
#include "support/testing.h"

enum {
    MODEL_LEN = 256,
    SLOTS = 8,
    ROOMY_POOL = SLOTS * MODEL_LEN / PAGE_TOKENS,
    SMALL_POOL = 6,
};

typedef struct {
    Device *device;
    Engine *engine;
    Disk *disk;
    /* Written on the engine's thread. */
    int failures;
    int warnings;
    int full_decode_steps; /* with a generated row for every slot, and no other row */
    StepReport total;
} Rig;

typedef struct {
    Rig *rig;
    RequestId id;
    FakeAnswer answer;
    sem_t first_token;
    sem_t ended;
} Call;

static void on_step(void *context, const StepReport *report)
{
    Rig *rig = context;
    rig->full_decode_steps += report->generated_rows == SLOTS && report->prompt_rows == 0;
    rig->total.generated_rows += report->generated_rows;
    rig->total.prompt_rows += report->prompt_rows;
    rig->total.context_tokens += report->context_tokens;
    rig->total.routed_experts += report->routed_experts;
}

static void on_failure(void *context, const Error *error)
{
    Rig *rig = context;
    rig->failures += strstr(error->message, "the fake device broke") != NULL;
}

static void on_log(void *context, LogLevel level, const char *text)
{
    Rig *rig = context;
    rig->warnings += level == LOG_WARNING && strstr(text, "preempted");
}

static void rig_open_on_disk(Rig *rig, FakeOptions fake, const char *folder)
{
    fake.limits = scheduler_limits(SLOTS, 128, MODEL_LEN, &fake.cache);
    *rig = (Rig){.device = fake_device_open(&fake)};
    Places places = fake_device_places(rig->device);
    Error error;
    if (folder) {
        DiskOptions disk = {folder, .page_bytes = places.page_bytes,
                            .snapshot_bytes = places.slot_bytes};
        rig->disk = disk_open(&disk, &error);
        assert_ok(rig->disk, error);
    }
    EngineOptions options = {
        .places = places,
        .disk = rig->disk,
        .device = rig->device,
        .limits = fake.limits,
        .cache = fake.cache,
        .rules = fake_rules(MODEL_LEN),
        .observer = {.step = on_step, .failed = on_failure, .context = rig},
        .log = {.line = on_log, .context = rig},
    };
    rig->engine = engine_open(&options, &error);
    assert_ok(rig->engine, error);
}

static void rig_open(Rig *rig, FakeOptions fake)
{
    rig_open_on_disk(rig, fake, NULL);
}

static void rig_close(Rig *rig)
{
    assert_true(engine_close(rig->engine));
    disk_close(rig->disk);
    assert_true(rig->failures > 0 || fake_device_steps_in_flight(rig->device) == 0);
    rig->device->methods->close(rig->device);
}

static void on_event(void *context, const Event *event)
{
    Call *call = context;
    fake_answer_receive(&call->answer, event);
    if (event->kind == EVENT_END) {
        sem_post(&call->ended);
    } else if (call->answer.received == 1) {
        sem_post(&call->first_token);
    }
}

static Request plain_request(const Rig *rig, int prompt_length, int max_tokens)
{
    static const int32_t prompt[MODEL_LEN] = {3, 1, 4, 1, 5, 9, 2, 6};
    Request request = request_new(engine_rules(rig->engine));
    request.prompt = prompt;
    request.prompt_length = prompt_length;
    request.max_tokens = max_tokens;
    request.ignore_eos = true;
    request.has_seed = true;
    return request;
}

static bool call_start(Call *call, Rig *rig, Request request, Error *error)
{
    *call = (Call){.rig = rig, .answer = fake_answer_new(&request, engine_rules(rig->engine))};
    sem_init(&call->first_token, 0, 0);
    sem_init(&call->ended, 0, 0);
    call->id = engine_submit(rig->engine, &request, (Listener){on_event, call}, error);
    if (call->id == 0) {
        fake_answer_free(&call->answer);
    }
    return call->id != 0;
}

static FinishReason call_finish(Call *call)
{
    sem_wait(&call->ended);
    fake_answer_free(&call->answer);
    return call->answer.finish;
}

static void start_calls(Call *calls, int count, Rig *rig, Request request)
{
    for (int i = 0; i < count; i++) {
        Error error;
        request.seed = i;
        assert_ok(call_start(&calls[i], rig, request, &error), error);
    }
}

static void assert_calls_finish(Call *calls, int count, FinishReason reason)
{
    for (int i = 0; i < count; i++) {
        assert_int_equal(call_finish(&calls[i]), reason);
    }
}

typedef struct {
    Rig *rig;
    Random random;
    pthread_t thread;
    int surprises;
} Caller;

static void *caller_main(void *context)
{
    Caller *caller = context;
    for (int round = 0; round < 25; round++) {
        Call calls[4];
        for (size_t i = 0; i < COUNT_OF(calls); i++) {
            int prompt_length = 1 + (int)random_below(&caller->random, 100);
            Request request = plain_request(caller->rig, prompt_length, 150);
            request.seed = random_next(&caller->random);
            request.ignore_eos = i == 1;
            request.prompt_logprobs = i == 2 ? 1 : STEP_NO_LOGPROBS;
            Error error;
            caller->surprises += !call_start(&calls[i], caller->rig, request, &error);
        }
        if (round % 2 == 0) {
            sem_wait(&calls[0].first_token);
        }
        engine_cancel(caller->rig->engine, calls[0].id);
        engine_statistics(caller->rig->engine);
        call_finish(&calls[0]);
        /* Its ticket may belong to another request by now. */
        engine_cancel(caller->rig->engine, calls[0].id);
        for (size_t i = 1; i < COUNT_OF(calls); i++) {
            caller->surprises += call_finish(&calls[i]) != calls[i].answer.expected_finish;
        }
    }
    return NULL;
}

static void threads_submit_and_cancel_at_once(void **state)
{
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        Rig rig;
        CacheOptions cache = {.page_count = SMALL_POOL};
        if (variant >= 2) {
            cache =
                (CacheOptions){.page_count = 2 * SMALL_POOL, .snapshot_pages = 1, .ram_pages = 20};
        }
        rig_open(&rig, (FakeOptions){.cache = cache, .steps_in_flight = 1 + variant % 2});
        Caller callers[4];
        for (size_t i = 0; i < COUNT_OF(callers); i++) {
            callers[i] = (Caller){.rig = &rig, .random.seed = i};
            assert_int_equal(pthread_create(&callers[i].thread, NULL, caller_main, &callers[i]), 0);
        }
        for (size_t i = 0; i < COUNT_OF(callers); i++) {
            pthread_join(callers[i].thread, NULL);
            assert_int_equal(callers[i].surprises, 0);
        }
        engine_wait_idle(rig.engine);
        EngineStatistics statistics = engine_statistics(rig.engine);
        assert_int_equal(statistics.running + statistics.waiting + statistics.used_pages, 0);
        assert_int_equal(statistics.tiers.restores > 0, variant >= 2);
        assert_int_equal(fake_device_steps_in_flight(rig.device), 0);
        rig_close(&rig);
    }
}

static void closing_writes_what_is_only_in_ram(void **state)
{
    (void)state;
    char *folder = scratch_create();
    CacheOptions cache = {.page_count = ROOMY_POOL,
                          .snapshot_pages = 2,
                          .ram_pages = 100,
                          .has_disk = true,
                          .writes_on_evict = true};
    for (int run = 0; run < 2; run++) {
        Rig rig;
        rig_open_on_disk(&rig, (FakeOptions){.cache = cache, .steps_in_flight = 2}, folder);
        Call call;
        start_calls(&call, 1, &rig, plain_request(&rig, 200, 5));
        assert_calls_finish(&call, 1, FINISH_LENGTH);
        assert_int_equal(engine_statistics(rig.engine).tiers.disk_writes, 0);
        rig_close(&rig);
        assert_int_equal(rig.total.prompt_rows, run == 0 ? 200 : 200 % PAGE_TOKENS);
    }
    scratch_destroy(folder);
}

static void a_held_batch_decodes_together(void **state)
{
    (void)state;
    Rig rig;
    rig_open(&rig, (FakeOptions){.cache.page_count = ROOMY_POOL, .steps_in_flight = 2});
    engine_hold_decoding(rig.engine, true);
    Call calls[SLOTS];
    start_calls(calls, SLOTS, &rig, plain_request(&rig, 100, 11));
    for (int i = 0; i < SLOTS; i++) {
        sem_wait(&calls[i].first_token);
    }
    engine_hold_decoding(rig.engine, false);
    assert_calls_finish(calls, SLOTS, FINISH_LENGTH);
    engine_wait_idle(rig.engine);
    assert_int_equal(rig.full_decode_steps, 10);
    assert_int_equal(rig.total.prompt_rows, 100 + (SLOTS - 1) * (100 - PAGE_TOKENS));
    assert_int_equal(rig.total.generated_rows, SLOTS * 10);
    assert_int_equal(rig.total.context_tokens, SLOTS * (101 + 110) * 10 / 2);
    assert_int_equal(rig.total.routed_experts, 2 * SLOTS * 10);
    EngineStatistics statistics = engine_statistics(rig.engine);
    assert_int_equal(statistics.prompt_rows, rig.total.prompt_rows);
    assert_int_equal(statistics.generated_rows, rig.total.generated_rows);
    assert_int_equal(statistics.preemptions + rig.warnings, 0);
    rig_close(&rig);
}

static void preemptions_are_counted_and_seldom_logged(void **state)
{
    (void)state;
    Rig rig;
    rig_open(&rig, (FakeOptions){.cache.page_count = SMALL_POOL, .steps_in_flight = 2});
    engine_hold_decoding(rig.engine, true);
    Call calls[40];
    start_calls(calls, COUNT_OF(calls), &rig, plain_request(&rig, 10, 240));
    engine_hold_decoding(rig.engine, false);
    assert_calls_finish(calls, COUNT_OF(calls), FINISH_LENGTH);
    engine_wait_idle(rig.engine);
    assert_in_range(engine_statistics(rig.engine).preemptions, 2, 9);
    assert_int_equal(rig.warnings, 1);
    rig_close(&rig);
}

static void a_full_queue_is_busy_and_closing_ends_it(void **state)
{
    (void)state;
    Rig rig;
    rig_open(&rig, (FakeOptions){.cache.page_count = ROOMY_POOL, .steps_in_flight = 2});
    engine_hold_decoding(rig.engine, true);
    int capacity = SLOTS + ENGINE_MAX_WAITING;
    Call *calls = memory_new(capacity, sizeof *calls);
    Request request = plain_request(&rig, 1, 2);
    start_calls(calls, capacity, &rig, request);
    Call extra;
    Error error;
    assert_false(call_start(&extra, &rig, request, &error));
    assert_int_equal(error.kind, ERROR_BUSY);

    engine_cancel(rig.engine, calls[capacity - 1].id);
    assert_calls_finish(&calls[capacity - 1], 1, FINISH_CANCELLED);
    start_calls(&calls[capacity - 1], 1, &rig, request);
    rig_close(&rig);
    assert_calls_finish(calls, capacity, FINISH_CANCELLED);
    free(calls);
}

static void closing_waits_for_the_steps_in_flight(void **state)
{
    (void)state;
    for (int round = 0; round < 20; round++) {
        Rig rig;
        rig_open(&rig, (FakeOptions){.cache.page_count = SMALL_POOL, .steps_in_flight = 2});
        Call calls[30];
        start_calls(calls, COUNT_OF(calls), &rig, plain_request(&rig, 10, 240));
        sem_wait(&calls[round].first_token);
        rig_close(&rig);
        for (size_t i = 0; i < COUNT_OF(calls); i++) {
            assert_int_not_equal(calls[i].answer.finish, FINISH_NONE);
            call_finish(&calls[i]);
        }
    }
}

static void assert_failure_ends_everything(FakeOptions fake)
{
    Rig rig;
    rig_open(&rig, fake);
    Error error;
    assert_true(engine_healthy(rig.engine, &error));
    engine_hold_decoding(rig.engine, true);
    Call calls[2 * SLOTS];
    start_calls(calls, COUNT_OF(calls), &rig, plain_request(&rig, 10, 100));
    engine_hold_decoding(rig.engine, false);
    assert_calls_finish(calls, COUNT_OF(calls), FINISH_ERROR);
    assert_false(engine_healthy(rig.engine, &error));
    assert_error_mentions(error, "the fake device broke");
    error = (Error){0};
    assert_false(call_start(&calls[0], &rig, plain_request(&rig, 1, 1), &error));
    assert_int_equal(error.kind, ERROR_SYSTEM);
    engine_cancel(rig.engine, calls[1].id);
    engine_wait_idle(rig.engine);
    assert_int_equal(rig.failures, 1);
    rig_close(&rig);
}

static void a_failing_device_fails_every_request(void **state)
{
    (void)state;
    for (int depth = 1; depth <= 2; depth++) {
        FakeOptions fake = {.cache.page_count = ROOMY_POOL, .steps_in_flight = depth};
        fake.failing_submit = 30;
        assert_failure_ends_everything(fake);
        fake.failing_submit = 0;
        fake.failing_wait = 30;
        assert_failure_ends_everything(fake);
    }
}

/* Cancels itself at its third token, as the finder of a stop string would, then starts the next. */
typedef struct {
    Call first;
    Call next;
} Relay;

static void on_relay_event(void *context, const Event *event)
{
    Relay *relay = context;
    Rig *rig = relay->first.rig;
    if (event->kind == EVENT_END) {
        Error error;
        call_start(&relay->next, rig, plain_request(rig, 5, 5), &error);
    } else if (relay->first.answer.received == 2) {
        engine_cancel(rig->engine, relay->first.id);
    }
    on_event(&relay->first, event);
}

static void a_listener_may_cancel_and_submit(void **state)
{
    (void)state;
    Rig rig;
    rig_open(&rig, (FakeOptions){.cache.page_count = SMALL_POOL, .steps_in_flight = 2});
    Request request = plain_request(&rig, 5, 100);
    Relay relay = {
        .first = {.rig = &rig, .answer = fake_answer_new(&request, engine_rules(rig.engine))},
    };
    sem_init(&relay.first.first_token, 0, 0);
    sem_init(&relay.first.ended, 0, 0);
    Error error;
    engine_hold_decoding(rig.engine, true); /* until the listener can know its id */
    relay.first.id =
        engine_submit(rig.engine, &request, (Listener){on_relay_event, &relay}, &error);
    engine_hold_decoding(rig.engine, false);
    assert_int_equal(call_finish(&relay.first), FINISH_CANCELLED);
    assert_int_equal(relay.first.answer.received, 3);
    assert_int_equal(call_finish(&relay.next), FINISH_LENGTH);
    rig_close(&rig);
}

static void hash_tokens(void *context, const Event *event)
{
    uint64_t *hash = context;
    *hash = random_at(*hash, event->token);
}

static void requests_without_a_seed_differ(void **state)
{
    (void)state;
    uint64_t hashes[2][2] = {0};
    for (int run = 0; run < 2; run++) {
        Rig rig;
        rig_open(&rig, (FakeOptions){.cache.page_count = SMALL_POOL, .steps_in_flight = 1});
        Request request = plain_request(&rig, 5, 20);
        request.has_seed = false;
        for (int i = 0; i < 2; i++) {
            Error error;
            Listener listener = {hash_tokens, &hashes[run][i]};
            assert_ok(engine_submit(rig.engine, &request, listener, &error), error);
        }
        engine_wait_idle(rig.engine);
        rig_close(&rig);
    }
    assert_int_not_equal(hashes[0][0], hashes[0][1]);
    assert_int_not_equal(hashes[0][0], hashes[1][0]);
}

static void a_bad_request_is_refused_without_an_event(void **state)
{
    (void)state;
    Rig rig;
    rig_open(&rig, (FakeOptions){.cache.page_count = SMALL_POOL, .steps_in_flight = 1});
    Call call;
    Error error;
    assert_false(call_start(&call, &rig, plain_request(&rig, 10, MODEL_LEN), &error));
    assert_string_equal(error.field, "max_tokens");
    rig_close(&rig);
    assert_int_equal(call.answer.finish, FINISH_NONE);
}

/* Allows one token, which follows from the one before: a mask that is a step behind shows. */
typedef struct {
    Guide guide;
    int32_t next;
    int accepted;
    int patience; /* tokens that it accepts */
    int strays;
    FinishReason finish;
    sem_t ended;
} Chaser;

static void chaser_write_mask(Guide *guide, uint32_t *mask)
{
    int32_t next = ((Chaser *)guide)->next;
    memset(mask, 0, DIVIDE_UP(FAKE_VOCABULARY, 32) * sizeof *mask);
    mask[next / 32] = 1U << next % 32;
}

static bool chaser_accept(Guide *guide, int32_t token)
{
    Chaser *chaser = (Chaser *)guide;
    chaser->strays += token != chaser->next;
    chaser->next = (token + 37) % FAKE_VOCABULARY;
    return ++chaser->accepted <= chaser->patience;
}

static void chaser_on_event(void *context, const Event *event)
{
    Chaser *chaser = context;
    if (event->kind == EVENT_END) {
        chaser->finish = event->finish;
        sem_post(&chaser->ended);
    }
}

static void guides_mask_every_token_through_preemption(void **state)
{
    (void)state;
    for (int steps_in_flight = 1; steps_in_flight <= 2; steps_in_flight++) {
        Rig rig;
        rig_open(&rig,
                 (FakeOptions){.cache.page_count = SMALL_POOL, .steps_in_flight = steps_in_flight});
        Request request = plain_request(&rig, 10, 200);
        Call unguided[2];
        start_calls(unguided, COUNT_OF(unguided), &rig, request);
        Chaser chasers[SLOTS];
        for (int i = 0; i < SLOTS; i++) {
            chasers[i] =
                (Chaser){{chaser_write_mask, .accept = chaser_accept}, i, .patience = 150 + 10 * i};
            sem_init(&chasers[i].ended, 0, 0);
            request.guide = &chasers[i].guide;
            Error error;
            Listener listener = {chaser_on_event, &chasers[i]};
            assert_ok(engine_submit(rig.engine, &request, listener, &error), error);
        }
        for (int i = 0; i < SLOTS; i++) {
            sem_wait(&chasers[i].ended);
            assert_int_equal(chasers[i].strays, 0);
            assert_int_equal(chasers[i].accepted, MIN(chasers[i].patience + 1, 200));
            assert_int_equal(chasers[i].finish, FINISH_LENGTH);
        }
        assert_calls_finish(unguided, COUNT_OF(unguided), FINISH_LENGTH);
        assert_true(engine_statistics(rig.engine).preemptions > 0);
        rig_close(&rig);
    }
}

static void chaser_write_mask_slowly(Guide *guide, uint32_t *mask)
{
    usleep(200);
    chaser_write_mask(guide, mask);
}

/* The prompt's checkpoint is the first in RAM, and nearly always a step waits for its masks then.
 * The fake device asserts that the two do not meet. */
static void ram_is_not_pinned_while_a_step_lacks_its_masks(void **state)
{
    (void)state;
    Rig rig;
    rig_open(&rig, (FakeOptions){.cache = {.page_count = ROOMY_POOL, .ram_pages = 20},
                                 .steps_in_flight = 2});
    Chaser chaser = {{chaser_write_mask_slowly, .accept = chaser_accept}, .patience = MODEL_LEN};
    sem_init(&chaser.ended, 0, 0);
    Request request = plain_request(&rig, 100, 150);
    request.guide = &chaser.guide;
    Error error;
    Listener listener = {chaser_on_event, &chaser};
    assert_ok(engine_submit(rig.engine, &request, listener, &error), error);
    engine_wait_idle(rig.engine);
    assert_int_equal(chaser.accepted, 150);
    rig_close(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_submit_and_cancel_at_once),
        cmocka_unit_test(closing_writes_what_is_only_in_ram),
        cmocka_unit_test(a_held_batch_decodes_together),
        cmocka_unit_test(preemptions_are_counted_and_seldom_logged),
        cmocka_unit_test(guides_mask_every_token_through_preemption),
        cmocka_unit_test(ram_is_not_pinned_while_a_step_lacks_its_masks),
        cmocka_unit_test(a_full_queue_is_busy_and_closing_ends_it),
        cmocka_unit_test(closing_waits_for_the_steps_in_flight),
        cmocka_unit_test(a_failing_device_fails_every_request),
        cmocka_unit_test(a_listener_may_cancel_and_submit),
        cmocka_unit_test(requests_without_a_seed_differ),
        cmocka_unit_test(a_bad_request_is_refused_without_an_event),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
