/* What the ranks of a model exchange for one generated row, without a drafter or a spread cache. */
#pragma once

#include "model/model.h"

typedef struct {
    int sums;
    size_t sum_bytes;  /* of one term of each */
    size_t join_bytes; /* of the one join, from all ranks together */
} Traffic;

/* For a model that is loaded on a group. */
Traffic model_traffic(const Model *model);
