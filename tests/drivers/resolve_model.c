/* resolve_model MODEL [--revision REVISION] [--subfolder NAME] [--skip-weights]
 *
 * Prints the model's folder. The log, the progress and any error go to stderr. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "weights/hub.h"

static void print_line(void *context, LogLevel level, const char *text)
{
    (void)context;
    fprintf(stderr, "%s %s\n", level == LOG_INFO ? "info" : "warning", text);
}

static void print_progress(void *context, const char *job, uint64_t done, uint64_t total)
{
    (void)context;
    (void)job;
    fprintf(stderr, "progress %" PRIu64 " %" PRIu64 "\n", done, total);
}

int main(int count, char **arguments)
{
    assert(count >= 2);
    const Log log = {.line = print_line, .progress = print_progress};
    HubRequest request = {.model = arguments[1], .log = &log};
    for (int i = 2; i < count; i++) {
        if (strcmp(arguments[i], "--revision") == 0) {
            request.revision = arguments[++i];
        } else if (strcmp(arguments[i], "--subfolder") == 0) {
            request.subfolder = arguments[++i];
        } else {
            assert(strcmp(arguments[i], "--skip-weights") == 0);
            request.skip_weights = true;
        }
    }
    Error error = {0};
    char *folder = hub_resolve(&request, &error);
    if (!folder) {
        fprintf(stderr, "error %s\n", error.message);
        return 1;
    }
    puts(folder);
    free(folder);
    return 0;
}
