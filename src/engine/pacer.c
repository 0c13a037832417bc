#include "engine/pacer.h"

#include "kernels/step.h"

enum {
    /* No model of ours has a row cost twice as much at this position as at the first. */
    DOUBLING_POSITION = 8192,
    /* Where a step of streams alone is slow, so short a step would leave prompts nothing. */
    DECODE_STEPS_IN_A_STEP = 3,
    FIRST_ROWS = 2 * PAGE_TOKENS, /* before any step has been timed */
    MOST_ROWS = 1 << 30,
    FIRST_WORK = 64,
    /* With no stream to wait for it, a piece only keeps newcomers waiting. */
    STEPS_IN_A_LONE_PIECE = 4,
};

/* Attention makes a later row cost more, by how much depends on the model. This errs on the side of
 * a short step, and the step's own time then corrects it. */
static double row_seconds_at(RowCost cost, double position)
{
    double growth = (position + DOUBLING_POSITION) / (cost.position + DOUBLING_POSITION);
    return cost.seconds * MAX(growth, 1.0);
}

static double step_seconds(const Pacer *pacer)
{
    double decode_seconds = MIN(pacer->decode_seconds[0], pacer->decode_seconds[1]);
    return MAX(PACER_STEP_SECONDS, DECODE_STEPS_IN_A_STEP * decode_seconds);
}

int pacer_prompt_rows(const Pacer *pacer, int position)
{
    if (pacer->max_rows > 0) {
        return pacer->max_rows;
    }
    double cost =
        MAX(row_seconds_at(pacer->costs[0], position), row_seconds_at(pacer->costs[1], position));
    double rows = cost > 0 ? step_seconds(pacer) / cost : FIRST_ROWS;
    return (int)MIN(MAX(rows, pacer->least_rows), MOST_ROWS);
}

/* A step's fixed costs are laid on its rows, so one that is small by chance overstates them. */
static void learn_cost(Pacer *pacer, const StepTiming *step)
{
    double cost = step->seconds / step->prompt_rows;
    double known = MAX(pacer->costs[0].seconds, pacer->costs[1].seconds);
    if (step->is_full || step->seconds > step_seconds(pacer) || known == 0 || cost < known) {
        pacer->costs[1] = pacer->costs[0];
        pacer->costs[0] = (RowCost){cost, step->prompt_position};
    }
}

double pacer_tower_work(const Pacer *pacer, bool is_contended)
{
    double cost = MAX(pacer->work_seconds[0], pacer->work_seconds[1]);
    double work = cost > 0 ? step_seconds(pacer) / cost : FIRST_WORK;
    return is_contended ? work : STEPS_IN_A_LONE_PIECE * work;
}

static void learn_tower_cost(Pacer *pacer, const StepTiming *step)
{
    double cost = step->seconds / step->tower_work;
    double known = MAX(pacer->work_seconds[0], pacer->work_seconds[1]);
    if (step->is_full || step->seconds > step_seconds(pacer) || known == 0 || cost < known) {
        pacer->work_seconds[1] = pacer->work_seconds[0];
        pacer->work_seconds[0] = cost;
    }
}

void pacer_note(Pacer *pacer, const StepTiming *step)
{
    if (step->prompt_rows > 0 || step->tower_work > 0) {
        (step->prompt_rows > 0 ? learn_cost : learn_tower_cost)(pacer, step);
        pacer->debt += step_contended_seconds(step) * (1 - pacer->share);
        pacer->debt = step->generated_rows > 0 ? pacer->debt : 0;
    } else if (step->generated_rows > 0) {
        pacer->decode_seconds[1] = pacer->decode_seconds[0];
        pacer->decode_seconds[0] = step->seconds;
        pacer->debt -= step->seconds * pacer->share;
        /* Prompts gain no credit from time that they did not want. */
        pacer->debt = step->withholds ? pacer->debt : MAX(pacer->debt, 0);
    }
}
