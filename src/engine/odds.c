#include "engine/odds.h"

#include <math.h>

#define HOPED_HITS 3.0F
#define HOPED_MISSES 1.0F
#define ACCEPTANCE_MEMORY 0.9F /* what is left of the past after each step */
#define LEAST_CHANCE 1e-3F

#define COST_MEMORY 0.99
#define USUAL_POWER 0.5
#define USUAL_POWER_WEIGHT 0.005 /* as much as steps whose rows vary by 7% */
#define LEAST_POWER 0.1

float acceptance_chance(const Acceptance *acceptance)
{
    float hope = 1 - acceptance->doubt;
    float hits = acceptance->hits + hope * HOPED_HITS;
    return hits / (hits + acceptance->misses + hope * HOPED_MISSES);
}

static void note(Acceptance *acceptance, float hits, float misses)
{
    acceptance->hits = ACCEPTANCE_MEMORY * acceptance->hits + hits;
    acceptance->misses = ACCEPTANCE_MEMORY * acceptance->misses + misses;
    acceptance->doubt = 1 - ACCEPTANCE_MEMORY * (1 - acceptance->doubt);
}

void acceptance_note(Acceptance *acceptance, int accepted, int drafts)
{
    note(acceptance, (float)accepted, (float)(accepted < drafts));
}

/* NaN counts as the least. */
static float short_of_certain(float chance)
{
    return fminf(fmaxf(chance, LEAST_CHANCE), 1 - LEAST_CHANCE);
}

static float odds_of(float chance)
{
    return short_of_certain(chance) / (1 - short_of_certain(chance));
}

void acceptance_note_promise(Acceptance *promised, const float *confidences, int drafts)
{
    float hits = 0;
    for (int i = 0; i < drafts; i++) {
        hits += short_of_certain(confidences[i]);
    }
    note(promised, hits, (float)drafts - hits);
}

float acceptance_correct(const Acceptance *acceptance, const Acceptance *promised, float confidence)
{
    float odds = odds_of(confidence) * odds_of(acceptance_chance(acceptance)) /
                 odds_of(acceptance_chance(promised));
    return odds / (1 + odds);
}

void row_costs_note(RowCosts *costs, double rows, double seconds)
{
    if (!(seconds > 0)) {
        return;
    }
    costs->weight = COST_MEMORY * costs->weight + 1;
    double share = 1 / costs->weight;
    double rows_above = log(rows) - costs->log_rows;
    double seconds_above = log(seconds) - costs->log_seconds;
    costs->log_rows += share * rows_above;
    costs->log_seconds += share * seconds_above;
    costs->variance = (1 - share) * (costs->variance + share * rows_above * rows_above);
    costs->covariance = (1 - share) * (costs->covariance + share * rows_above * seconds_above);
}

/* While the rows do not vary, it drifts back to the usual power, and drafts get another try. */
double row_costs_power(const RowCosts *costs)
{
    double power = (costs->covariance + USUAL_POWER_WEIGHT * USUAL_POWER) /
                   (costs->variance + USUAL_POWER_WEIGHT);
    return MIN(MAX(power, LEAST_POWER), 1.0);
}

int odds_best_count(const float *chances, int count, double power)
{
    int best = 0;
    double best_rate = 1;
    double reached = 1; /* the chance that all drafts so far are right */
    double tokens = 1;
    for (int drafts = 1; drafts <= count; drafts++) {
        reached *= chances[drafts - 1];
        tokens += reached;
        double rate = tokens / pow(1 + drafts, power);
        if (rate > best_rate) {
            best = drafts;
            best_rate = rate;
        }
    }
    return best;
}
