/* How well a model predicts a text, and how far its predictions are from a reference's.
 *
 * The text is cut into windows that do not overlap, and each is read afresh as a prompt. Only one
 * model is loaded at a time: the reference's logits wait in a temporary file. If they would not all
 * fit there, the two take turns. */
#pragma once

#include "engine/runtime.h"
#include "tools/eval/divergence.h"

/* Named after the flags. Any of the last four asks for a comparison. */
typedef struct {
    const char *text; /* a file */
    int window;
    int max_tokens;        /* 0 reads the whole text */
    const char *reference; /* NULL is the model itself */
    const char *reference_quantization;
    const char *reference_dtype;
    const char *reference_prefill_activations;
} EvalPlan;

/* The strings are borrowed from the options and the plan. */
typedef struct {
    const char *model;
    const char *quantization; /* or NULL */
    char device[128];
    double perplexity;
} EvalScore;

typedef struct {
    EvalPlan plan;
    size_t windows;
    size_t scored_tokens;
    EvalScore test;
    bool has_reference; /* the rest is zero without one */
    EvalScore reference;
    DivergenceSummary divergence;
} EvalReport;

bool eval_run(const RuntimeOptions *options, const EvalPlan *plan, EvalReport *report,
              Error *error);

void eval_write_table(const EvalReport *report, Buffer *text);
void eval_write_json(const EvalReport *report, Buffer *text);
