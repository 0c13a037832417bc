#include "tools/check/contexts.h"

enum {
    LONG_STRIDE = 61,
    LONGEST_STRIDE = 151,
};

const Contexts contexts_brief = {"brief", 0, {{1, 2}, {62, 5}, {70, 1}, {0, 3}}};

/* Runs of each length from 1 to 8 that end on a page's edge, start on it, or cross it. */
const Contexts contexts_edges = {
    "page edges",
    0,
    {{64, 1}, {63, 1}, {63, 2}, {62, 3}, {125, 4}, {60, 5}, {59, 6}, {127, 7}, {57, 8}, {1, 19}},
};

const Contexts contexts_crowd = {
    "crowd",
    7,
    {{3, 1},   {17, 1}, {40, 1},  {64, 1},  {65, 1}, {9, 1},   {130, 1}, {31, 1}, {32, 1},
     {33, 1},  {2, 1},  {255, 1}, {256, 1}, {15, 1}, {16, 1},  {47, 1},  {48, 1}, {5, 1},
     {100, 1}, {7, 1},  {8, 1},   {11, 1},  {90, 1}, {21, 1},  {1, 1},   {77, 1}, {29, 1},
     {4, 1},   {50, 1}, {6, 1},   {13, 1},  {63, 1}, {128, 1}, {23, 1},  {19, 1}},
};

/* A second prompt starts wherever the first answer ended. */
const Contexts contexts_brief_turns = {"brief turns", 0, {{1, 9, 2, 3}, {58, 4, 7, 9}, {0, 11}}};

/* Prompts shorter than any history, that start at each place in a group and around a page's edge,
 * and answers long enough to go round a ring. */
const Contexts contexts_turns = {
    "turns",
    0,
    {{1, 1, 1, 21},
     {2, 3, 2, 9},
     {3, 20, 3, 5},
     {0, 2, 21, 3},
     {30, 33, 1, 8},
     {60, 4, 17, 2},
     {64, 1, 70, 9},
     {17, 10, 37, 12}},
};

const Contexts contexts_long_turns = {
    "long turns", 5, {{333, 14, 150, 9}, {128, 9, 250, 4}, {3, 2, 1, 1}}};

/* Long contexts are split at fixed positions, so runs cross powers of two. */
const Contexts contexts_hundreds = {"to 600", 13, {{509, 11}, {254, 4}, {600, 1}, {5, 2}}};
const Contexts contexts_thousands = {"to 2,500", LONG_STRIDE, {{2500, 3}, {1021, 9}, {30, 2}}};
const Contexts contexts_thousands_in_turns = {
    "turns to 2,400", 23, {{2190, 19, 180, 11}, {2040, 17, 3, 2}, {9, 2}}};
const Contexts contexts_longer = {
    "to 4,100", LONG_STRIDE, {{4093, 8}, {2046, 4}, {1024, 1}, {9, 1}}};
const Contexts contexts_longest = {"to 9,000", LONGEST_STRIDE, {{8189, 8}, {9000, 9}, {100, 1}}};
const Contexts contexts_one_longest = {"of 9,000", LONG_STRIDE, {{9000, 9}}};

/* A drafter's blocks have no prompt rows among them. */
const Contexts contexts_blocks = {"blocks", 0, {{0, 1}, {0, 17}, {0, 68}, {0, 150}}};

void trial_set_contexts(Trial *trial, const Contexts *contexts)
{
    TrialSequence sequences[CONTEXTS_MAX_SEQUENCES];
    int count = 0;
    for (; count < CONTEXTS_MAX_SEQUENCES && contexts->lengths[count][1] > 0; count++) {
        const int *lengths = contexts->lengths[count];
        sequences[count] = (TrialSequence){
            .prompt_rows = lengths[0],
            .generated_rows = lengths[1],
            .later_prompt_rows = lengths[2],
            .later_generated_rows = lengths[3],
        };
    }
    trial_set_sequences(trial, sequences, count);
}

void trial_skip_prompt_rows(Trial *trial, const Contexts *contexts)
{
    trial_skip_rows(trial, contexts->stride);
    for (int row = 0; row < trial->row_count; row++) {
        if (trial->rows[row].generated) {
            trial->rows[MAX(row - 1, 0)].skipped = false;
            trial->rows[row].skipped = false;
            trial->rows[MIN(row + 1, trial->row_count - 1)].skipped = false;
        }
    }
}
