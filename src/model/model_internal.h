/* What model.c, which runs a model on one device, shares with model_ranks.c.
 *
 * On a group of devices a model holds no weights itself. It has a model for each of this process's
 * ranks, with that rank's share, and passes each call on to them. */
#pragma once

#include "model/description.h"

struct Model {
    char *folder;
    char *overrides;
    Description description;
    ModelSizes sizes;
    Digest identity;
    Pass pass;
    Rows logits;
    Rows own_logits; /* a rank's, for its part of the vocabulary */

    Device *group;           /* or NULL */
    Model *ranks[MAX_RANKS]; /* NULL for those of other processes */
};

Model *model_open_rank(const char *folder, const char *overrides, Split split, Error *error);

/* Each does for a group what its namesake in model.h says. */
bool ranks_load(Model *model, Device *group, const LoadOptions *options, Error *error);
bool ranks_reserve(Model *model, StepCounts limits, Error *error);
Program ranks_program(const Model *model);
void ranks_bind_state(Model *model, void *pool, void *slots);

/* False if a rank is stuck, so that nothing of the model may be freed. */
bool ranks_close(Model *model);

/* The model itself, or one of its ranks: for what is the same in all. */
const Model *ranks_any(const Model *model);
