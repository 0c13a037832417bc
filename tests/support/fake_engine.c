#include "support/fake_engine.h"

#define STEP_SECONDS 0.004 /* without its prompt rows */
#define ROW_SECONDS 0.0002
#define ATTENDING_FACTOR 5 /* of a tower's stage; the scheduler guesses less */
#define DOUBLING_POSITION 10000.0

static void open_scheduler(FakeEngine *engine)
{
    tiers_init_ram(&engine->ram, &engine->options.cache);
    engine->options.ram = &engine->ram;
    engine->scheduler = scheduler_new(&engine->options);
}

static void free_scheduler(FakeEngine *engine)
{
    scheduler_free(engine->scheduler);
    cache_free(&engine->ram);
}

void fake_engine_open(FakeEngine *engine, const SchedulerOptions *options, int disk_pages,
                      uint64_t seed)
{
    FakeOptions fake = {options->limits, options->cache,
                        .steps_in_flight = options->steps_in_flight};
    *engine = (FakeEngine){
        .options = *options,
        .device = fake_device_open(&fake),
        .row_seconds = ROW_SECONDS,
        .tower_seconds = ROW_SECONDS,
    };
    open_scheduler(engine);
    engine->storage = fake_storage_open(engine->device, &options->cache, disk_pages, seed);
}

void fake_engine_close(FakeEngine *engine)
{
    free_scheduler(engine);
    fake_storage_close(engine->storage);
    engine->device->methods->close(engine->device);
}

void fake_engine_restart(FakeEngine *engine)
{
    while (scheduler_steps_in_flight(engine->scheduler) > 0) {
        fake_engine_finish_step(engine);
    }
    fake_storage_restart(engine->storage);
    free_scheduler(engine);
    engine->options.last_request += 1000;
    open_scheduler(engine);
}

void fake_engine_finish_errands(FakeEngine *engine)
{
    scheduler_set_time(engine->scheduler, engine->now);
    for (Errand *errand = NULL; (errand = fake_storage_collect(engine->storage, engine->now));) {
        scheduler_finish_errand(engine->scheduler, errand);
    }
}

static double seconds_of(const FakeEngine *engine, const Step *step)
{
    double seconds = STEP_SECONDS;
    for (int i = 0; i < step->piece.stages; i++) {
        bool attends = (step->piece.first_stage + i) % 2 == 1;
        seconds += engine->tower_seconds * step->piece.tokens * (attends ? ATTENDING_FACTOR : 1);
    }
    for (int row = step->counts.generated_rows; row < step->counts.rows; row++) {
        seconds += engine->row_seconds * (1 + step_rows(step)[row].position / DOUBLING_POSITION);
    }
    return seconds;
}

const Step *fake_engine_start_step(FakeEngine *engine)
{
    scheduler_set_time(engine->scheduler, engine->now);
    const Step *step = scheduler_plan(engine->scheduler);
    for (Errand *errand = NULL; (errand = scheduler_next_errand(engine->scheduler));) {
        fake_storage_start(engine->storage, errand, engine->now);
    }
    if (step) {
        Error error;
        bool is_submitted = engine->device->methods->submit(engine->device, step, &error);
        assert(is_submitted);
        int in_flight = scheduler_steps_in_flight(engine->scheduler);
        engine->step_seconds[in_flight - 1] = seconds_of(engine, step);
    }
    return step;
}

void fake_engine_finish_step(FakeEngine *engine)
{
    StepResult result;
    Error error;
    bool is_done = engine->device->methods->wait(engine->device, &result, &error);
    assert(is_done);
    engine->last_step_seconds = engine->step_seconds[0] + engine->lateness;
    engine->step_seconds[0] = MAX(engine->step_seconds[1] - engine->lateness, 0);
    engine->lateness = 0;
    engine->now += engine->last_step_seconds;
    scheduler_set_time(engine->scheduler, engine->now);
    scheduler_commit(engine->scheduler, &result);
}

void fake_engine_sleep(FakeEngine *engine, double most_seconds)
{
    double next = MIN(fake_storage_next_end(engine->storage), engine->now + most_seconds);
    engine->now = MAX(engine->now, next);
}
