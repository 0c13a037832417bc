/* Runs a trial on one device, and collects what it computes. */
#pragma once

#include "tools/check/transfer.h"

typedef struct {
    ResultRows outputs[TRIAL_MAX_ROWS]; /* none after GROUPING_PIPELINED */
    StepOutcome *outcomes;
    StepDrafts *drafts; /* one for each sample too; zeroed where none were asked for */
    int routed_experts; /* over all steps */
    double seconds;     /* from submit() to the end of wait(), over all steps */
} Results;

/* A trial's weights on a device. A zeroed one has none. */
typedef struct {
    Device *device;
    Operands operands;
} Rig;

/* Close it even if this fails. */
bool rig_open(Rig *rig, Device *device, const Trial *trial, Error *error);
void rig_close(Rig *rig);

/* Fails if the device does, or if it writes outside of its outputs and its shares of the pages and
 * slots that the steps name. Free the results in either case. */
bool rig_run(const Rig *rig, Grouping grouping, Results *results, Error *error);

void results_free(Results *results);
