/* The work of `nybble check`: each tuned op against the reference back end.
 *
 * A case passes if its worst row is within the tolerance, if it writes nothing that it should not,
 * and if each row has the same bits however the rows are grouped into steps and shared among
 * threads, whichever rows are dropped after it, and wherever its state is copied to. Devices are
 * reached through their interface alone. */
#pragma once

#include "kernels/device.h"

/* How much arithmetic a case takes. */
typedef enum {
    CHECK_SMALL,  /* little enough for a sanitizer */
    CHECK_MEDIUM, /* for plain C */
    CHECK_LARGE,  /* for vector units */
    CHECK_HUGE,   /* for a GPU */
} CheckSize;

enum {
    CHECK_DEVICES = 3,
    CHECK_MAX_SUBJECTS = 5,
};

/* A back end under test. */
typedef struct {
    const char *label;
    /* For batched rows, for rows alone, and for other groupings: the same device, or ones with
     * other thread counts. The last CPU keeps to AVX2, which must give the bits of AVX-512. */
    Device *devices[CHECK_DEVICES];
    bool float32; /* held to the tight tolerances */
    CheckSize largest;
} CheckSubject;

typedef struct {
    CheckSubject subjects[CHECK_MAX_SUBJECTS];
    int subject_count;
    int threads;      /* for the reference's work; 0 is every core */
    const char *only; /* runs the cases whose names contain one of "A|B"; NULL runs all */
    bool quick;       /* each case runs batched, and is not regrouped */
    /* Gets the report as it grows, in whole lines. */
    void (*print)(void *context, const char *lines);
    void *context;
} Check;

typedef struct {
    int passed;
    int failed;
} CheckTally;

/* Adds this machine's back ends of one kind, or all of them for DEVICE_AUTO. Close them afterwards,
 * even if this fails. */
bool check_open_subjects(Check *check, DeviceKind kind, int threads, Error *error);
void check_close_subjects(Check *check);

/* A case that fails is counted and reported, and is not an error. */
bool check_run(const Check *check, CheckTally *tally, Error *error);
