/* The stages of one replica's start (runtime.c), which runtime_replicas.c takes them all through.
 */
#pragma once

#include <stdatomic.h>

#include "engine/settings.h"

/* A runtime while it is being opened. */
typedef struct {
    const RuntimeOptions *options;
    Settings settings;
    Runtime *runtime;
    DeviceMemory memory_before;
    StepCounts limits;
    CacheOptions cache;
    SamplingDefaults sampling;
    atomic_bool *abandoned; /* set by whatever fails first, to stop the weights that still load */

    /* For the thread that loads the tokenizer and the template. */
    bool text_failed;
    Error text_error;
} Start;

/* Before that of any replica: downloads the drafter that the options name, if they do. */
void start_find_drafter(Start *start);

/* The folder within the model's own that holds the drafter that is asked for, or NULL. */
const char *start_drafter_subfolder(const Start *start);

/* Settles the options for loading a drafter, and takes its name for a folder. */
void start_choose_drafter(Start *start);

/* The model and its text. It opens the device too, if the runtime has none. */
bool start_load(Start *start, Error *error);

/* Divides the memory that is left among the steps, the slots and the pool. */
bool start_divide_memory(Start *start, Error *error);

/* RAM and the disk, for all replicas. */
bool start_make_tiers(Start *start, Error *error);

EngineOptions start_engine_options(const Start *start);

/* Closes a runtime's model and device. */
void runtime_close_model(Runtime *runtime);

/* ---- runtime_images.c ---- */

/* By the replica's own model. */
ImageRules start_image_rules(const Start *start);

/* Just before the pool. It drops a tower that would leave that too little for the context that was
 * asked for, or less than half of the default one that it would hold otherwise. */
bool start_make_tower_room(Start *start, const PoolFacts *facts, Error *error);

/* After the tiers. A runtime takes images only if all of its replicas do. */
void start_open_sight(const Start *first);
