/* What the engine does round its scheduler, with a fake device, fake storage and a made-up clock.
 */
#pragma once

#include "engine/scheduler.h"
#include "support/fake_device.h"
#include "support/fake_storage.h"

typedef struct {
    SchedulerOptions options;
    Scheduler *scheduler;
    Cache ram;
    Device *device;
    FakeStorage *storage;
    double now;
    double row_seconds;   /* a prompt row's at the start of its sequence */
    double tower_seconds; /* of a token in a stage without attention */
    double step_seconds[SCHEDULER_MAX_STEPS_IN_FLIGHT]; /* of those in flight, the oldest first */
    double last_step_seconds;
    double lateness; /* the host notices the next step's end so late, while the device goes on */
} FakeEngine;

void fake_engine_open(FakeEngine *engine, const SchedulerOptions *options, int disk_pages,
                      uint64_t seed);
void fake_engine_close(FakeEngine *engine);

/* With no request left: all is lost but the disk. */
void fake_engine_restart(FakeEngine *engine);

void fake_engine_finish_errands(FakeEngine *engine);

/* Plans, and starts the errands and the step, if there is one. */
const Step *fake_engine_start_step(FakeEngine *engine);

void fake_engine_finish_step(FakeEngine *engine);

/* Lets time pass until an errand ends, or for so long. */
void fake_engine_sleep(FakeEngine *engine, double most_seconds);
