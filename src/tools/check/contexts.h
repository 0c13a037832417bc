/* Sets of sequences for the ops that keep state. */
#pragma once

#include "tools/check/trial.h"

enum {
    CONTEXTS_MAX_SEQUENCES = 40,
    CONTEXTS_BLOCK_ROWS = 7, /* a Trial's fixed_run, which comes to cross every kind of edge */
};

typedef struct {
    const char *name;
    int stride; /* for trial_skip_rows() */
    /* Prompt rows and generated rows, then those of a second turn. An empty one ends the list. */
    int lengths[CONTEXTS_MAX_SEQUENCES][4];
} Contexts;

extern const Contexts contexts_brief;
extern const Contexts contexts_edges;
extern const Contexts contexts_crowd;
extern const Contexts contexts_brief_turns;
extern const Contexts contexts_turns;
extern const Contexts contexts_long_turns;
extern const Contexts contexts_hundreds;
extern const Contexts contexts_thousands;
extern const Contexts contexts_thousands_in_turns;
extern const Contexts contexts_longer;
extern const Contexts contexts_longest;
extern const Contexts contexts_one_longest;
extern const Contexts contexts_blocks;

void trial_set_contexts(Trial *trial, const Contexts *contexts);

/* Leaves the reference some of the prompt rows, their first and last, and all generated rows. */
void trial_skip_prompt_rows(Trial *trial, const Contexts *contexts);
