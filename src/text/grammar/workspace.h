/* What every stage of one compilation shares: its temporary memory, its budget and its first error.
 * After an error, functions here and above return NULL or an empty part, and take those too. */
#pragma once

#include "base/arena.h"
#include "base/error.h"

enum {
    COMPILE_MAX_STEPS = 100 * 1000 * 1000,
    COMPILE_MAX_BYTES = 128 * 1024 * 1024,
    COMPILE_MAX_DEPTH = 200,
    ASCII_CHARACTERS = 128,
};

typedef struct {
    Arena arena;
    size_t held; /* bytes outside the arena, the grammar's own among them */
    struct Expression *characters[ASCII_CHARACTERS]; /* all texts share these; or NULL */
    size_t steps;
    bool failed;
    Error error;
} Workspace;

/* Keeps the message unless there is one already. Returns false. */
bool workspace_fail(Workspace *workspace, const char *format, ...) PRINTF_LIKE(2);

/* Counts work, in steps of a few nanoseconds. Returns whether the compilation may go on. */
bool workspace_spend(Workspace *workspace, size_t steps);

/* Whether the compilation may go on, and take so many bytes more. */
bool workspace_fits(Workspace *workspace, size_t bytes);

/* Counts what an owner holds outside the arena now. `*counted` is the owner's, and starts at 0; its
 * last call gives 0 bytes. Returns whether the compilation may go on. */
bool workspace_hold(Workspace *workspace, size_t *counted, size_t bytes);

/* A string that lives as long as the workspace. */
const char *workspace_format(Workspace *workspace, const char *format, ...) PRINTF_LIKE(2);
