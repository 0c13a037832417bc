/* Several replicas' threads over fake devices, with one RAM tier and one disk. Every answer is
 * checked against the one that its request must get, so a wrong byte in any tier shows. */
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "engine/scheduler.h"
#include "support/fake_device.h"
#include "support/scratch.h"
#include "support/testing.h"

enum {
    REPLICAS = 3,
    MODEL_LEN = 1024,
    SLOTS = 2,
    ROOMY_POOL = 200,
    AMPLE_RAM = 4000,
};

typedef struct Rig Rig;

/* A device points at `methods`, which leads back to the rest. */
typedef struct {
    DeviceMethods methods;
    const DeviceMethods *real;
    Rig *rig;
} Gate;

struct Rig {
    Device *devices[REPLICAS];
    Gate gates[REPLICAS];
    atomic_bool copies_stall;
    Engine *engine;
    Disk *disk;
    atomic_int ends;
    int ends_at_failure;
    int failures;
};

typedef struct {
    CacheOptions cache;
    int slots; /* 0 is SLOTS */
    const char *folder;
    int failing_wait; /* of the second replica */
} RigOptions;

static bool gated_transfer(Device *device, const Move *moves, int count, Error *error)
{
    const Gate *gate = (const Gate *)device->methods;
    do {
        usleep(200);
    } while (gate->rig->copies_stall);
    return gate->real->transfer(device, moves, count, error);
}

static void on_failure(void *context, const Error *error)
{
    Rig *rig = context;
    rig->failures += strstr(error->message, "the fake device broke") != NULL;
    rig->ends_at_failure = rig->ends;
}

static EngineOptions open_device(Rig *rig, const RigOptions *options, int index)
{
    FakeOptions fake = {
        .limits = scheduler_limits(options->slots ? options->slots : SLOTS, 128, MODEL_LEN,
                                   &options->cache),
        .cache = options->cache,
        .steps_in_flight = 2 - index % 2,
        .failing_wait = index == 1 ? options->failing_wait : 0,
    };
    Device *device = rig->devices[index] = fake_device_open(&fake);
    Gate *gate = &rig->gates[index];
    *gate = (Gate){*device->methods, device->methods, rig};
    gate->methods.transfer = gated_transfer;
    device->methods = &gate->methods;
    return (EngineOptions){
        .device = device,
        .places = fake_device_places(device),
        .limits = fake.limits,
        .cache = fake.cache,
        .rules = fake_rules(MODEL_LEN),
        .observer = {.failed = on_failure, .context = rig},
    };
}

static Rig *rig_open(RigOptions options)
{
    Rig *rig = memory_new(1, sizeof *rig);
    options.cache.has_disk = options.folder != NULL;
    EngineOptions each[REPLICAS];
    Error error;
    for (int i = 0; i < REPLICAS; i++) {
        each[i] = open_device(rig, &options, i);
        if (options.folder && !rig->disk) {
            DiskOptions disk = {options.folder, .page_bytes = each->places.page_bytes,
                                .snapshot_bytes = each->places.slot_bytes};
            rig->disk = disk_open(&disk, &error);
            assert_ok(rig->disk, error);
        }
        each[i].disk = rig->disk;
    }
    rig->engine = engine_open_replicas(each, REPLICAS, &error);
    assert_ok(rig->engine, error);
    return rig;
}

/* Closing asserts that no page of a pool, or of RAM, is still in use. */
static void rig_close(Rig *rig)
{
    assert_true(engine_close(rig->engine));
    disk_close(rig->disk);
    for (int i = 0; i < REPLICAS; i++) {
        rig->devices[i]->methods->close(rig->devices[i]);
    }
    free(rig);
}

/* ---- Conversations and their turns ---- */

typedef struct {
    int32_t tokens[MODEL_LEN];
    bool generated[MODEL_LEN];
    int length;
    int saved; /* the rows of its last answer's checkpoint */
} History;

typedef struct Turn {
    Rig *rig;
    History history; /* its answer joins it */
    int found;       /* cached tokens */
    RequestId id;
    FakeAnswer answer;
    sem_t ended;
    void (*then)(struct Turn *turn);                         /* or NULL; on the replica's thread */
    void (*on_token)(struct Turn *turn, const Event *event); /* likewise */
    void *context;
} Turn;

static void add_text(History *history, uint64_t seed, int count)
{
    Random random = {.seed = seed};
    for (int i = 0; i < count; i++) {
        history->generated[history->length] = false;
        history->tokens[history->length++] = (int32_t)random_below(&random, FAKE_VOCABULARY);
    }
}

static History history_of(uint64_t seed, int length)
{
    History history = {0};
    add_text(&history, seed, length);
    return history;
}

static void on_event(void *context, const Event *event)
{
    Turn *turn = context;
    History *history = &turn->history;
    fake_answer_receive(&turn->answer, event);
    turn->found = event->cached_tokens;
    if (event->kind == EVENT_TOKEN) {
        history->saved = history->length;
        history->generated[history->length] = event->finish == FINISH_NONE;
        history->tokens[history->length++] = event->token;
        if (turn->on_token) {
            turn->on_token(turn, event);
        }
        return;
    }
    turn->rig->ends++;
    if (turn->then) {
        turn->then(turn);
    }
    sem_post(&turn->ended);
}

/* Its answer is right only if it resumes after the last answer in its history. */
static bool turn_start(Turn *turn, Rig *rig, const History *history, int max_tokens, Error *error)
{
    Request request = request_new(engine_rules(rig->engine));
    request.prompt = history->tokens;
    request.prompt_length = history->length;
    request.max_tokens = max_tokens;
    request.ignore_eos = true;
    request.has_seed = true;
    request.seed = max_tokens;
    turn->rig = rig;
    turn->history = *history;
    turn->answer = fake_answer_with_types(&request, engine_rules(rig->engine), history->generated);
    sem_init(&turn->ended, 0, 0);
    RequestId id = engine_submit(rig->engine, &request, (Listener){on_event, turn}, error);
    turn->id = id;
    if (id == 0) {
        fake_answer_free(&turn->answer);
    }
    return id != 0;
}

static int turn_begin(Turn *turn, Rig *rig, const History *history, int max_tokens)
{
    Error error;
    bool has_begun = turn_start(turn, rig, history, max_tokens, &error);
    assert(has_begun);
    return engine_replica_of(rig->engine, turn->id);
}

static FinishReason turn_finish(Turn *turn)
{
    sem_wait(&turn->ended);
    fake_answer_free(&turn->answer);
    return turn->answer.finish;
}

static void await_state(const Turn *turn, RequestState wanted)
{
    RequestState state = STATE_QUEUED;
    while (state != wanted) {
        assert_true(engine_request_state(turn->rig->engine, turn->id, &state));
        assert_true(state == wanted || state == STATE_QUEUED);
    }
}

/* ---- Moving ---- */

static void move_while_copies_stall(int snapshot_pages)
{
    Rig *rig = rig_open((RigOptions){
        .cache = {ROOMY_POOL, .snapshot_pages = snapshot_pages, .ram_pages = AMPLE_RAM}});
    Turn *turns = memory_new(7, sizeof *turns);
    rig->copies_stall = true;
    History history = history_of(1, 200);
    assert_int_equal(turn_begin(&turns[0], rig, &history, 90), 0);
    assert_int_equal(turn_finish(&turns[0]), FINISH_LENGTH);
    history = turns[0].history;
    add_text(&history, 2, 30);

    /* Two fill its replica's slots. The third moves, the fourth follows that one, and the fifth
     * moves on from there: none of these three may start before RAM has the answer. */
    engine_hold_decoding(rig->engine, true);
    const int expected[] = {0, 0, 1, 1, 2};
    for (int i = 0; i < 5; i++) {
        assert_int_equal(turn_begin(&turns[1 + i], rig, &history, 5 + i), expected[i]);
        if (expected[i] > 0) {
            await_state(&turns[1 + i], STATE_AWAITS_PREFIX);
        }
    }
    engine_hold_decoding(rig->engine, false);
    History other = history_of(3, 100);
    turn_begin(&turns[6], rig, &other, 5);
    assert_int_equal(turn_finish(&turns[6]), FINISH_LENGTH);

    rig->copies_stall = false;
    for (int i = 1; i <= 5; i++) {
        assert_int_equal(turn_finish(&turns[i]), FINISH_LENGTH);
        assert_true(turns[i].found >= history.saved);
    }
    engine_wait_idle(rig->engine);
    assert_int_equal(engine_replica_statistics(rig->engine, 0).tiers.restores, 0);
    assert_int_equal(engine_replica_statistics(rig->engine, 2).tiers.restores, 1);
    free(turns);
    rig_close(rig);
}

static void a_turn_that_moves_waits_for_its_checkpoint_and_holds_up_no_other(void **state)
{
    (void)state;
    move_while_copies_stall(0);
    move_while_copies_stall(2);
}

/* Without the answer, whose checkpoint a cancel does not save. */
static void begin_next_turn(Turn *turn)
{
    History history = history_of(1, 200);
    add_text(&history, 2, 30);
    turn->on_token = NULL;
    turn_begin(turn->context, turn->rig, &history, 5);
}

static void go_on_at_the_last_token(Turn *turn, const Event *event)
{
    if (event->finish != FINISH_NONE) {
        begin_next_turn(turn);
    }
}

/* As the server does at a stop string. The hold has kept the later tokens until the id is known. */
static void cancel_and_go_on(Turn *turn, const Event *event)
{
    if (event->position >= 210) {
        engine_cancel(turn->rig->engine, turn->id);
        begin_next_turn(turn);
    }
}

/* A client may have its answer, and send the next turn, before the request's EVENT_END. */
static void a_turn_is_not_crowded_out_by_the_one_before_it(void **state)
{
    (void)state;
    for (int cancels = 0; cancels <= 1; cancels++) {
        Rig *rig = rig_open((RigOptions){.cache = {ROOMY_POOL}, .slots = 1});
        Turn *turns = memory_new(2, sizeof *turns);
        turns[0].on_token = cancels ? cancel_and_go_on : go_on_at_the_last_token;
        turns[0].context = &turns[1];
        History history = history_of(1, 200);
        engine_hold_decoding(rig->engine, true);
        int home = turn_begin(&turns[0], rig, &history, 90);
        engine_hold_decoding(rig->engine, false);
        assert_int_equal(turn_finish(&turns[0]), cancels ? FINISH_CANCELLED : FINISH_LENGTH);
        assert_int_equal(engine_replica_of(rig->engine, turns[1].id), home);
        assert_int_equal(turn_finish(&turns[1]), FINISH_LENGTH);
        free(turns);
        rig_close(rig);
    }
}

enum {
    CHATS = 3,
    ROUNDS = 6,
    SIDE_TURNS = 6,
};

typedef struct {
    Turn first;
    Turn side_turns[SIDE_TURNS];
    Turn second;
} Chat;

/* As soon as an answer ends, which is before its checkpoint has left the pool. Side requests with
 * the same prompt crowd the conversation out of its replica. */
static void go_on(Turn *first)
{
    Chat *chat = first->context;
    History history = first->history;
    add_text(&history, history.length, 10 + history.length % 30);
    for (int i = 0; i < SIDE_TURNS; i++) {
        turn_begin(&chat->side_turns[i], first->rig, &history, 1);
    }
    turn_begin(&chat->second, first->rig, &history, 30);
}

/* It ends with a rest, as fake steps would outrun the copies to RAM and have checkpoints dropped.
 */
static void run_round(Rig *rig, Chat *chats)
{
    for (Chat *chat = chats; chat < chats + CHATS; chat++) {
        History history = chat->second.history;
        add_text(&history, 100 + (chat - chats), 20 + 15 * (int)(chat - chats));
        chat->first = (Turn){.then = go_on, .context = chat};
        turn_begin(&chat->first, rig, &history, 30);
    }
    engine_wait_idle(rig->engine);
    assert_int_equal(rig->ends % (CHATS * (2 + SIDE_TURNS)), 0);
    for (Chat *chat = chats; chat < chats + CHATS; chat++) {
        assert_int_equal(turn_finish(&chat->first), FINISH_LENGTH);
        assert_int_equal(turn_finish(&chat->second), FINISH_LENGTH);
        assert_true(chat->second.found >= chat->first.history.saved);
        for (int i = 0; i < SIDE_TURNS; i++) {
            assert_int_equal(turn_finish(&chat->side_turns[i]), FINISH_LENGTH);
        }
    }
}

static void conversations_resume_wherever_they_go(void **state)
{
    (void)state;
    for (int snapshot_pages = 0; snapshot_pages <= 2; snapshot_pages += 2) {
        CacheOptions cache = {ROOMY_POOL, .snapshot_pages = snapshot_pages, .ram_pages = AMPLE_RAM};
        Rig *rig = rig_open((RigOptions){.cache = cache, .slots = 16});
        Chat *chats = memory_new(CHATS, sizeof *chats);
        for (int round = 0; round < ROUNDS; round++) {
            run_round(rig, chats);
        }
        assert_true(engine_statistics(rig->engine).tiers.restores > 0);
        free(chats);
        rig_close(rig);
    }
}

/* ---- Crowded tiers ---- */

typedef struct {
    Rig *rig;
    Random random;
    pthread_t thread;
    int surprises;
} Caller;

/* The prompts have a few beginnings between them, and none goes on from an answer. */
static void *caller_main(void *context)
{
    Caller *caller = context;
    Turn turns[3] = {0};
    for (int round = 0; round < 25; round++) {
        for (size_t i = 0; i < COUNT_OF(turns); i++) {
            int beginning = (int)random_below(&caller->random, 8);
            History history = history_of(beginning, 64 + 40 * beginning);
            add_text(&history, random_next(&caller->random), 8 + 20 * (round % 4));
            turn_begin(&turns[i], caller->rig, &history, 2 + round);
        }
        engine_cancel(caller->rig->engine, turns[0].id);
        engine_statistics(caller->rig->engine);
        turn_finish(&turns[0]);
        for (size_t i = 1; i < COUNT_OF(turns); i++) {
            caller->surprises += turn_finish(&turns[i]) != FINISH_LENGTH;
        }
    }
    return NULL;
}

static void they_evict_from_one_small_ram_at_once(void **state)
{
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        char *folder = variant >= 2 ? scratch_create() : NULL;
        CacheOptions cache = {MODEL_LEN / PAGE_TOKENS + 4, .snapshot_pages = variant % 2,
                              .ram_pages = 30, .writes_on_evict = variant == 3};
        Rig *rig = rig_open((RigOptions){.cache = cache, .folder = folder});
        Caller callers[3];
        for (size_t i = 0; i < COUNT_OF(callers); i++) {
            callers[i] = (Caller){.rig = rig, .random.seed = 10 * variant + i};
            assert_int_equal(pthread_create(&callers[i].thread, NULL, caller_main, &callers[i]), 0);
        }
        for (size_t i = 0; i < COUNT_OF(callers); i++) {
            pthread_join(callers[i].thread, NULL);
            assert_int_equal(callers[i].surprises, 0);
        }
        engine_wait_idle(rig->engine);
        EngineStatistics all = engine_statistics(rig->engine);
        assert_int_equal(all.running + all.waiting + all.used_pages, 0);
        assert_in_range(all.ram_pages, 1, cache.ram_pages);
        assert_true(all.tiers.restores > 0);
        assert_int_equal(all.tiers.disk_writes > 0, folder != NULL);
        rig_close(rig);
        if (folder) {
            scratch_destroy(folder);
        }
    }
}

static void closing_writes_the_checkpoints_of_all_for_any_to_read(void **state)
{
    (void)state;
    char *folder = scratch_create();
    CacheOptions cache = {ROOMY_POOL, .snapshot_pages = 2, .ram_pages = AMPLE_RAM,
                          .writes_on_evict = true};
    Turn *turns = memory_new(REPLICAS, sizeof *turns);
    Rig *rig = rig_open((RigOptions){.cache = cache, .folder = folder});
    for (int i = 0; i < REPLICAS; i++) {
        History history = history_of(i, 100);
        assert_int_equal(turn_begin(&turns[i], rig, &history, 10), i);
        assert_int_equal(turn_finish(&turns[i]), FINISH_LENGTH);
    }
    assert_int_equal(engine_statistics(rig->engine).tiers.disk_writes, 0);
    rig_close(rig);

    rig = rig_open((RigOptions){.cache = cache, .folder = folder});
    for (int i = 0; i < REPLICAS; i++) {
        Turn *turn = &turns[(i + 1) % REPLICAS];
        History history = turn->history;
        assert_int_equal(turn_begin(turn, rig, &history, 10), i);
        assert_int_equal(turn_finish(turn), FINISH_LENGTH);
        assert_int_equal(turn->found, history.saved);
    }
    rig_close(rig);
    free(turns);
    scratch_destroy(folder);
}

/* ---- Limits and failure ---- */

static void count_end(void *context, const Event *event)
{
    Rig *rig = context;
    rig->ends += event->kind == EVENT_END && event->finish == FINISH_CANCELLED;
}

static void one_prompt_fills_every_queue_before_it_is_refused(void **state)
{
    (void)state;
    Rig *rig = rig_open((RigOptions){.cache.page_count = ROOMY_POOL});
    engine_hold_decoding(rig->engine, true);
    Request request = request_new(engine_rules(rig->engine));
    request.prompt = (const int32_t[]){1};
    request.prompt_length = 1;
    request.max_tokens = 2;
    request.ignore_eos = true;
    Error error;
    int taken = 0;
    while (engine_submit(rig->engine, &request, (Listener){count_end, rig}, &error)) {
        taken++;
    }
    assert_int_equal(taken, REPLICAS * (SLOTS + ENGINE_MAX_WAITING));
    assert_int_equal(error.kind, ERROR_BUSY);
    assert_error_mentions(error, "12294 requests");
    assert_true(engine_close(rig->engine));
    assert_int_equal(rig->ends, taken);
    rig->engine = NULL;
    rig_close(rig);
}

/* Decoding is held, so only the failure can end the other replicas' requests. */
static void one_failing_device_fails_the_requests_of_all(void **state)
{
    (void)state;
    Rig *rig = rig_open((RigOptions){.cache = {ROOMY_POOL, .ram_pages = 50}, .failing_wait = 1});
    engine_hold_decoding(rig->engine, true);
    Turn *turns = memory_new(3, sizeof *turns);
    for (int i = 0; i < 3; i++) {
        History history = history_of(i / 2, 100);
        assert_int_equal(turn_begin(&turns[i], rig, &history, 10), i / 2);
    }
    for (int i = 0; i < 3; i++) {
        assert_int_equal(turn_finish(&turns[i]), FINISH_ERROR);
    }
    Error error;
    assert_false(engine_healthy(rig->engine, &error));
    assert_error_mentions(error, "the fake device broke");
    for (int i = 0; i < REPLICAS; i++) {
        History history = history_of(10 + i, 100);
        assert_false(turn_start(turns, rig, &history, 10, &error));
        assert_error_mentions(error, "the fake device broke");
    }
    assert_true(engine_close(rig->engine));
    assert_int_equal(rig->failures, 1);
    assert_int_equal(rig->ends_at_failure, 3);
    rig->engine = NULL;
    free(turns);
    rig_close(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_turn_that_moves_waits_for_its_checkpoint_and_holds_up_no_other),
        cmocka_unit_test(a_turn_is_not_crowded_out_by_the_one_before_it),
        cmocka_unit_test(conversations_resume_wherever_they_go),
        cmocka_unit_test(they_evict_from_one_small_ram_at_once),
        cmocka_unit_test(closing_writes_the_checkpoints_of_all_for_any_to_read),
        cmocka_unit_test(one_prompt_fills_every_queue_before_it_is_refused),
        cmocka_unit_test(one_failing_device_fails_the_requests_of_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
