/* What model.c, which runs a model on one device, shares with the other model_*.c.
 *
 * On a group of devices a model holds no weights itself. It has a model for each of this process's
 * ranks, with that rank's share, and passes each call on to them. */
#pragma once

#include "model/description.h"
#include "model/drafters/drafter.h"
#include "model/load.h"
#include "model/towers/tower.h"

struct Model {
    char *folder;
    char *overrides;
    Description description;
    ModelSizes sizes;
    Digest identity;
    Pass pass;
    Drafter *drafter; /* or NULL */
    bool drafter_is_apart;
    Tower *tower; /* or NULL */
    char why_no_tower[sizeof(Error){0}.message];

    Device *group;           /* or NULL */
    Model *ranks[MAX_RANKS]; /* NULL for those of other processes */
};

Model *model_open_rank(const char *folder, const char *overrides, Split split, Error *error);

void model_release_activations(Model *model);

/* Whether a drafter in the model's own checkpoint is wanted. */
bool drafter_may_ship(const DrafterOptions *options);

/* After the model's own load, which may have found a `shipped` one. Fails only if it is abandoned.
 */
bool model_load_drafter(Model *model, const Load *model_load, const ShippedDrafter *shipped,
                        Error *error);

/* Leaves the options only the tower's rules of --module-format, or only the others. Free what it
 * returns after them. */
const char **model_pick_rules(const Model *model, LoadOptions *options, bool for_tower);

/* Last of all weights. Fails only if it is abandoned, or for such a rule. */
bool model_load_tower(Model *model, const Load *model_load, Error *error);

/* On one device. */
void model_forgo_tower(Model *model, const char *reason);

/* Each does for a group what its namesake in model.h says. */
bool ranks_load(Model *model, Device *group, const LoadOptions *options, Error *error);
bool ranks_reserve(Model *model, StepCounts limits, Error *error);
bool ranks_reserve_tower(Model *model, StepCounts limits, Error *error);
bool ranks_drop_tower(Model *model, const char *reason, Error *error);
Program ranks_program(const Model *model);
void ranks_bind_state(Model *model, void *pool, void *slots);

/* False if a rank is stuck, so that nothing of the model may be freed. */
bool ranks_close(Model *model);

/* The model itself, or one of its ranks: for what is the same in all. */
const Model *ranks_any(const Model *model);
