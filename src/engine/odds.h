/* How many drafts are worth their rows: by how often a sequence's drafts have been right, and by
 * what more rows have been seen to cost. Neither can change an answer. */
#pragma once

#include "kernels/step.h"

/* Recent outcomes count most. A zeroed one is hopeful. */
typedef struct {
    float hits;
    float misses;
    float doubt; /* from 0 to 1: how much of the first hope has faded */
} Acceptance;

/* That a draft is right, if those before it were. */
float acceptance_chance(const Acceptance *acceptance);

/* The first `accepted` of so many drafts were right. */
void acceptance_note(Acceptance *acceptance, int accepted, int drafts);

/* The same as `acceptance_note`, with what a drafter's confidences in so many drafts foretold. */
void acceptance_note_promise(Acceptance *promised, const float *confidences, int drafts);

/* A draft's chance, from the drafter's confidence in it. Its odds are scaled by how those of the
 * earlier drafts have compared with what was promised for them. */
float acceptance_correct(const Acceptance *acceptance, const Acceptance *promised,
                         float confidence);

/* A step's time grows about as a power of its rows: hardly at all while reading the weights takes
 * the time, and in proportion once arithmetic does. This fits that power to the recent steps, so it
 * follows the load. A zeroed one assumes a square root. */
typedef struct {
    double weight;
    double log_rows; /* these two are means */
    double log_seconds;
    double variance; /* of log_rows */
    double covariance;
} RowCosts;

void row_costs_note(RowCosts *costs, double rows, double seconds);

double row_costs_power(const RowCosts *costs);

/* How many of the drafts would give the most tokens a second, if all sequences chose alike. */
int odds_best_count(const float *chances, int count, double power);
