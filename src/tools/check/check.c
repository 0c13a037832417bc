#include "tools/check/check.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/thread_pool.h"
#include "kernels/cpu/cpu.h"
#include "tools/check/judge.h"

enum {
    CASES_A_THREAD = 4, /* made ready together; they all stay in memory until they are judged */
};

static const Suite *const suites[] = {
    &linear_suite, &attention_suite, &moe_suite,    &sample_suite, &sparse_suite,
    &delta_suite,  &mix_suite,       &inject_suite, &lookup_suite, &latent_suite,
    &hyper_suite,  &draft_suite,     &pass_suite,   &tower_suite,
};

/* Subjects */

static const struct {
    const char *label;
    DeviceOptions options;
    CheckSize largest;
} back_ends[CHECK_MAX_SUBJECTS] = {
    {"cpu", {.kind = DEVICE_CPU}, CHECK_LARGE},
    {"cpu-float32", {.kind = DEVICE_CPU, .float32 = true}, CHECK_MEDIUM},
    {"cpu-portable", {.kind = DEVICE_CPU, .portable = true}, CHECK_MEDIUM},
    {"cuda", {.kind = DEVICE_CUDA}, CHECK_HUGE},
    {"cuda-portable", {.kind = DEVICE_CUDA, .portable = true}, CHECK_HUGE},
};

static void close_subject(CheckSubject *subject)
{
    for (int i = CHECK_DEVICES - 1; i >= 0; i--) {
        if (i == 0 || subject->devices[i] != subject->devices[0]) {
            device_close(subject->devices[i]);
        }
    }
}

static bool open_subject(CheckSubject *subject, DeviceOptions options, int threads, Error *error)
{
    const int thread_counts[CHECK_DEVICES] = {threads, 1, 3};
    for (int i = 0; i < CHECK_DEVICES; i++) {
        options.threads = thread_counts[i];
        bool another = i == 0 || options.kind == DEVICE_CPU;
        subject->devices[i] = another ? device_open(&options, error) : subject->devices[0];
        if (!subject->devices[i]) {
            close_subject(subject);
            return false;
        }
    }
    if (options.kind == DEVICE_CPU) {
        cpu_forgo_avx512(subject->devices[CHECK_DEVICES - 1]);
    }
    return true;
}

/* On most GPUs the portable kernels are the only ones. */
static bool repeats_the_last(const Check *check, const CheckSubject *subject)
{
    const Device *device = subject->devices[0];
    return device->kind == DEVICE_CUDA && check->subject_count > 0 &&
           strcmp(device->name, check->subjects[check->subject_count - 1].devices[0]->name) == 0;
}

bool check_open_subjects(Check *check, DeviceKind kind, int threads, Error *error)
{
    if (kind == DEVICE_REFERENCE) {
        return error_field(
            error, "device",
            "the reference is what the others are checked against: use --device auto, cpu or cuda");
    }
    check->threads = threads;
    for (size_t i = 0; i < COUNT_OF(back_ends); i++) {
        DeviceOptions options = back_ends[i].options;
        if (kind != DEVICE_AUTO && kind != options.kind) {
            continue;
        }
        CheckSubject subject = {
            .label = back_ends[i].label,
            .float32 = options.float32,
            .largest = back_ends[i].largest,
        };
        if (!open_subject(&subject, options, threads, error)) {
            if (kind != DEVICE_AUTO || error->kind != ERROR_NOT_FOUND) {
                return false;
            }
        } else if (repeats_the_last(check, &subject)) {
            close_subject(&subject);
        } else {
            assert(check->subject_count < CHECK_MAX_SUBJECTS);
            check->subjects[check->subject_count++] = subject;
        }
    }
    return true;
}

void check_close_subjects(Check *check)
{
    for (int i = 0; i < check->subject_count; i++) {
        close_subject(&check->subjects[i]);
    }
    check->subject_count = 0;
}

/* Choosing cases */

typedef struct {
    const Suite *suite;
    Trial trial;
    Results truth;
    bool ready;
    Error error; /* if it is not */
} Case;

typedef struct {
    Case *items;
    size_t count;
    size_t capacity;
} Cases;

/* A GPU that serves no 4 bits still runs their kernel, with its one instruction emulated. */
static bool can_narrow(Device *device, int bits)
{
    Error unused = {0};
    return bits == 0 || device_narrows(device, bits, &unused) ||
           (bits == 4 && device->methods->narrows);
}

static bool can_run(const CheckSubject *subject, const Trial *trial)
{
    return trial->size <= subject->largest &&
           !(trial->lacks_gpu_kernels && subject->devices[0]->kind == DEVICE_CUDA) &&
           can_narrow(subject->devices[0], trial->narrowing_bits);
}

static bool fits_a_subject(const Check *check, const Trial *trial)
{
    bool fits = false;
    for (int i = 0; i < check->subject_count; i++) {
        fits |= can_run(&check->subjects[i], trial);
    }
    return fits;
}

static Cases list_cases(const Check *check)
{
    Cases cases = {0};
    for (size_t i = 0; i < COUNT_OF(suites); i++) {
        for (int index = 0;; index++) {
            Case made = {.suite = suites[i], .trial.random.seed = random_at(i, index)};
            if (!suites[i]->describe(&made.trial, index)) {
                break;
            }
            if (!fits_a_subject(check, &made.trial)) {
                buffer_free(&made.trial.name);
                continue;
            }
            cases.items = memory_grow(cases.items, &cases.capacity, cases.count + 1, sizeof made);
            cases.items[cases.count++] = made;
        }
    }
    return cases;
}

/* Drops the cases that none of the names is in. A name that is in none is a mistake. */
static bool keep_named(Cases *cases, const char *only, Error *error)
{
    bool *wanted = memory_new(cases->count, sizeof *wanted);
    char *names = string_copy(only);
    bool ok = true;
    for (char *rest = names; ok && rest;) {
        const char *name = strsep(&rest, "|");
        bool found = false;
        for (size_t i = 0; i < cases->count; i++) {
            bool matches = strstr(cases->items[i].trial.name.data, name) != NULL;
            wanted[i] |= matches;
            found |= matches;
        }
        ok = found || error_set(error, ERROR_INVALID,
                                "no case has \"%s\" in its name: try linear, attention, sparse, "
                                "latent, delta, mix, hyper, inject, moe, embed, lookup or sample",
                                name);
    }
    size_t kept = 0;
    for (size_t i = 0; i < cases->count; i++) {
        if (wanted[i]) {
            cases->items[kept++] = cases->items[i];
        } else {
            buffer_free(&cases->items[i].trial.name);
        }
    }
    cases->count = kept;
    free(names);
    free(wanted);
    return ok;
}

/* Running them */

static void print_heading(const Check *check)
{
    Buffer lines = {0};
    for (int i = 0; i < check->subject_count; i++) {
        buffer_printf(&lines, "%s: %s\n", check->subjects[i].label,
                      check->subjects[i].devices[0]->name);
    }
    buffer_printf(&lines, "\n%-4s %-13s %-68s %7s %7s %8s\n", "", "back end", "case", "error",
                  "allowed", "ms");
    check->print(check->context, lines.data);
    buffer_free(&lines);
}

/* Builds a case's data, and runs it on a reference device of its own. */
static void make_ready(void *cases, int index, int thread)
{
    (void)thread;
    Case *made = (Case *)cases + index;
    Trial *trial = &made->trial;
    made->suite->build(trial);
    bool skips = false;
    for (int row = 0; row < trial->row_count; row++) {
        skips |= trial->rows[row].skipped;
    }
    Grouping grouping = skips ? GROUPING_UNSKIPPED : GROUPING_BATCHED;
    Device *reference = reference_open(&made->error);
    Rig rig = {0};
    made->ready = reference && rig_open(&rig, reference, trial, &made->error) &&
                  rig_run(&rig, grouping, &made->truth, &made->error);
    rig_close(&rig);
    device_close(reference);
}

static bool run_case(const Check *check, const Case *ready, CheckTally *tally, Error *error)
{
    if (!ready->ready) {
        *error = ready->error;
        return error_prefix(error, "the reference, in \"%s\"", ready->trial.name.data);
    }
    for (int i = 0; i < check->subject_count; i++) {
        if (can_run(&check->subjects[i], &ready->trial)) {
            Buffer lines = {0};
            bool passed = judge_case(&check->subjects[i], &ready->trial, &ready->truth,
                                     !check->quick, &lines);
            check->print(check->context, lines.data);
            buffer_free(&lines);
            tally->passed += passed;
            tally->failed += !passed;
        }
    }
    return true;
}

/* The threads rest while subjects run, and so do not disturb their times. */
static bool run_cases(const Check *check, Cases cases, CheckTally *tally, Error *error)
{
    ThreadPool *pool = thread_pool_create(check->threads, error);
    if (!pool) {
        return false;
    }
    print_heading(check);
    size_t batch = (size_t)CASES_A_THREAD * thread_pool_size(pool);
    bool ok = true;
    for (size_t first = 0; ok && first < cases.count; first += batch) {
        Case *items = cases.items + first;
        int count = (int)MIN(batch, cases.count - first);
        thread_pool_run(pool, count, make_ready, items);
        for (int i = 0; i < count; i++) {
            ok = ok && run_case(check, &items[i], tally, error);
            results_free(&items[i].truth);
            arena_free(&items[i].trial.arena);
        }
    }
    thread_pool_destroy(pool);
    return ok;
}

bool check_run(const Check *check, CheckTally *tally, Error *error)
{
    *tally = (CheckTally){0};
    Cases cases = list_cases(check);
    bool ok = keep_named(&cases, check->only ? check->only : "", error) &&
              run_cases(check, cases, tally, error);
    for (size_t i = 0; i < cases.count; i++) {
        buffer_free(&cases.items[i].trial.name);
    }
    free(cases.items);
    return ok;
}
