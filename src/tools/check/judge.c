#include "tools/check/judge.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tools/check/compare.h"

static const char *const headings[] = {
    [GROUPING_BATCHED] = "differs from the reference",
    [GROUPING_ALONE] = "alone, has other bits than batched",
    [GROUPING_STAGGERED] = "regrouped, has other bits than batched",
    [GROUPING_DRAFTED] = "among rows that are not kept, has other bits than batched",
    [GROUPING_MOVED] = "moved by snapshots and page copies, has other bits than batched",
    [GROUPING_PIPELINED] = "with several steps in flight, has other bits than batched",
};

typedef struct {
    const Trial *trial;
    const CheckSubject *subject;
    Rig rig; /* on the device that ran last */
    Results batched;
    double error;
    double tolerance;
    Buffer details; /* the case has passed while this is empty */
} Verdict;

static bool run_grouping(Verdict *verdict, Grouping grouping, Results *results)
{
    Device *device = verdict->subject->devices[MIN(grouping, CHECK_DEVICES - 1)];
    Error error = {0};
    bool ok = true;
    if (device != verdict->rig.device) {
        rig_close(&verdict->rig);
        ok = rig_open(&verdict->rig, device, verdict->trial, &error);
    }
    if (!ok || !rig_run(&verdict->rig, grouping, results, &error)) {
        buffer_printf(&verdict->details, "    %s:\n      %s\n",
                      grouping == GROUPING_BATCHED ? "fails" : headings[grouping], error.message);
        return false;
    }
    return true;
}

/* The heading goes above the differences, if there are any. */
static double note_differences(Verdict *verdict, Comparison comparison, Grouping grouping)
{
    Buffer differences = {0};
    comparison.trial = verdict->trial;
    comparison.details = &differences;
    double error = compare_results(&comparison);
    if (error > comparison.tolerance) {
        buffer_printf(&verdict->details, "    %s:\n%s", headings[grouping],
                      buffer_text(&differences));
    }
    buffer_free(&differences);
    return error;
}

static void judge_accuracy(Verdict *verdict, const Results *truth)
{
    const Results *got = &verdict->batched;
    Comparison comparison = {.got = got, .want = truth, .tolerance = verdict->tolerance};
    verdict->error = note_differences(verdict, comparison, GROUPING_BATCHED);
    if (got->routed_experts != truth->routed_experts) {
        buffer_printf(&verdict->details, "    counts %d routed experts, want %d\n",
                      got->routed_experts, truth->routed_experts);
    }
}

static bool keeps_its_bits(Verdict *verdict, Grouping grouping)
{
    size_t before = verdict->details.size;
    Results results = {0};
    if (run_grouping(verdict, grouping, &results)) {
        Comparison comparison = {.got = &results, .want = &verdict->batched};
        note_differences(verdict, comparison, grouping);
    }
    results_free(&results);
    return verdict->details.size == before;
}

/* Each of staggered, drafted and moved holds the one before it. So the last is enough to pass, and
 * the others run only to find the simplest that fails. */
static void judge_invariance(Verdict *verdict)
{
    const Trial *trial = verdict->trial;
    keeps_its_bits(verdict, GROUPING_ALONE);
    size_t before = verdict->details.size;
    if (!keeps_its_bits(verdict, trial->state_sizes ? GROUPING_MOVED : GROUPING_STAGGERED) &&
        trial->state_sizes) {
        char *moved = string_copy(verdict->details.data + before);
        buffer_truncate(&verdict->details, before);
        if (keeps_its_bits(verdict, GROUPING_STAGGERED) &&
            keeps_its_bits(verdict, GROUPING_DRAFTED)) {
            buffer_append_text(&verdict->details, moved);
        }
        free(moved);
    }
    if (trial->has_outcomes && trial->inputs[0].width == 0) {
        keeps_its_bits(verdict, GROUPING_PIPELINED);
    }
}

bool judge_case(const CheckSubject *subject, const Trial *trial, const Results *truth, bool regroup,
                Buffer *report)
{
    Verdict verdict = {
        .trial = trial,
        .subject = subject,
        .error = INFINITY,
        .tolerance = subject->float32 ? trial->tolerance.float32 : trial->tolerance.rounded,
    };
    if (run_grouping(&verdict, GROUPING_BATCHED, &verdict.batched)) {
        judge_accuracy(&verdict, truth);
        if (regroup) {
            judge_invariance(&verdict);
        }
    }
    bool passed = verdict.details.size == 0;
    buffer_printf(report, "%-4s %-13s %-68s %7.1e %7.1e %8.2f\n%s", passed ? "ok" : "FAIL",
                  subject->label, trial->name.data, verdict.error, verdict.tolerance,
                  1e3 * verdict.batched.seconds, buffer_text(&verdict.details));
    rig_close(&verdict.rig);
    buffer_free(&verdict.details);
    results_free(&verdict.batched);
    return passed;
}
