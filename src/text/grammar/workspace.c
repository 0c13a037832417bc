#include "text/grammar/workspace.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool workspace_fail(Workspace *workspace, const char *format, ...)
{
    if (!workspace->failed) {
        workspace->failed = true;
        workspace->error = (Error){.kind = ERROR_INVALID};
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(workspace->error.message, sizeof workspace->error.message, format, arguments);
        va_end(arguments);
    }
    return false;
}

bool workspace_fits(Workspace *workspace, size_t bytes)
{
    if (workspace->steps > COMPILE_MAX_STEPS ||
        workspace->arena.total + workspace->held + bytes > COMPILE_MAX_BYTES) {
        workspace_fail(workspace, "the grammar is too large to compile; simplify it");
    }
    return !workspace->failed;
}

bool workspace_spend(Workspace *workspace, size_t steps)
{
    workspace->steps += steps;
    return workspace_fits(workspace, 0);
}

bool workspace_hold(Workspace *workspace, size_t *counted, size_t bytes)
{
    workspace->held = workspace->held - *counted + bytes;
    *counted = bytes;
    return workspace_fits(workspace, 0);
}

const char *workspace_format(Workspace *workspace, const char *format, ...)
{
    char text[400]; /* these strings go into messages, so longer ones may be cut */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return arena_copy(&workspace->arena, text, strlen(text));
}
