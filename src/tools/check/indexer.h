/* Inputs for the indexer of sparse attention, such that rounding cannot change what it chooses. */
#pragma once

#include "tools/check/trial.h"

enum {
    INDEXER_WIDTH = 128,
    CUT_NONE = -1,
};

/* An indexer's columns are [queries | raw keys], and with gates then [gates | weights]. */
int indexer_columns(const Indexer *indexer);

/* Points it at them. */
void indexer_place(Indexer *indexer, Rows rows, int first_column);

/* The pointers are to host memory. With gates, the budget must be small. */
typedef struct {
    Indexer indexer; /* its settings and vectors */
    Rope rope;
    const TrialRows *rows;
    int first_column;
} IndexerInputs;

/* The groups on either side of a row's budget; CUT_NONE if it reads all, or is skipped. */
typedef struct {
    int last_in;
    int first_out;
} Cut;

/* Fills an indexer's columns. Returns a cut for each of the trial's rows. */
const Cut *indexer_fill(Trial *trial, const IndexerInputs *inputs);
