/* Divides time between prompts and streams while they compete, by what steps really took.
 *
 * Streams have a row in every step. A step that also has prompt rows is the prompts' time, and puts
 * them in debt; steps without any then pay that off. It is also kept short, since it is a gap in
 * every stream. A piece of an image counts as prompt rows do. */
#pragma once

#include "base/common.h"

#define PACER_STEP_SECONDS 0.05

enum {
    /* One block of a GPU walks a page's whole context. Late in a long prompt that alone takes a
     * step's time, and fewer rows than these would only leave multiprocessors idle. */
    PACER_GPU_ROWS = 512,
};

typedef struct {
    double seconds; /* of one prompt row; 0 until that is known */
    double position;
} RowCost;

typedef struct {
    double share;   /* the prompts' */
    int max_rows;   /* of prompts in a contended step; 0 bounds its time instead */
    int least_rows; /* that the bound in time leaves */

    double debt;
    /* The latest two of each, of which the one counts that makes a step shorter. When the host is
     * late, one step looks too long and the next too short. */
    double decode_seconds[2]; /* of steps without prompt rows */
    RowCost costs[2];
    double work_seconds[2]; /* of a tower's unit of work */
} Pacer;

typedef struct {
    double seconds;
    int generated_rows;
    int prompt_rows;
    int excused_rows;       /* of those; they put the prompts in no debt */
    double prompt_position; /* their mean */
    double tower_work;      /* a step with any has no prompt rows */
    bool is_full;           /* more prompt rows were waiting than it had room for */
    bool withholds;         /* prompts were waiting for their debt to be paid */
} StepTiming;

/* The part of a step that was the prompts' time, taken from streams. */
static inline double step_contended_seconds(const StepTiming *step)
{
    if (step->tower_work > 0 && step->generated_rows > 0) {
        return step->seconds;
    }
    int owed_rows = step->prompt_rows - step->excused_rows;
    bool competes = owed_rows > 0 && step->generated_rows > 0;
    return competes ? step->seconds * owed_rows / step->prompt_rows : 0;
}

static inline bool pacer_allows_prompts(const Pacer *pacer)
{
    return pacer->debt <= 0;
}

/* How many prompt rows near this position would fill a contended step. */
int pacer_prompt_rows(const Pacer *pacer, int position);

/* How much of a tower's work would fill a step, with streams or without. */
double pacer_tower_work(const Pacer *pacer, bool is_contended);

void pacer_note(Pacer *pacer, const StepTiming *step);
