/* The stage of a start that turns the settings into a drafter's method and folder. */
#include "base/file.h"
#include "engine/runtime_internal.h"
#include "weights/hub.h"

/* vLLM's lines may name the model itself as its own drafter. */
static bool is_the_model(const Start *start, const char *name)
{
    const char *given = start->options->model;
    const char *folder = start->runtime ? start->runtime->folder : NULL;
    return strcmp(name, given) == 0 || paths_are_same(name, given) ||
           (folder && paths_are_same(name, folder));
}

static bool names_another_model(const Start *start)
{
    const char *name = start->settings.drafts.model;
    return *name && !is_the_model(start, name);
}

const char *start_drafter_subfolder(const Start *start)
{
    DrafterMethod method = start->settings.drafts.method;
    bool may_serve = method == DRAFTER_DFLASH || method == DRAFTER_ANY;
    return may_serve && !names_another_model(start) ? DRAFTER_SUBFOLDER : NULL;
}

void start_choose_drafter(Start *start)
{
    const DraftSettings *drafts = &start->settings.drafts;
    const Log *log = &start->options->log;
    settings_warn_of_drafts(drafts, log);
    bool is_named = names_another_model(start);
    bool takes_model = drafts->method != DRAFTER_NONE && drafts->method != DRAFTER_MTP;
    if (is_named && !takes_model && !drafts->is_unknown) {
        log_line(log, LOG_WARNING,
                 "ignoring the model \"%s\" in --speculative-config: the method %s", drafts->model,
                 drafts->method == DRAFTER_MTP ? "mtp takes the served checkpoint's own layer"
                                               : "ngram needs none");
    }
    start->settings.load.drafter = (DrafterOptions){
        .method = drafts->method,
        .folder = is_named && takes_model ? drafts->model : NULL,
        .drafts = drafts->speculation.most,
        .is_asked_for = drafts->is_asked_for,
    };
}

void start_find_drafter(Start *start)
{
    const RuntimeOptions *options = start->options;
    const DraftSettings *drafts = &start->settings.drafts;
    DrafterOptions *drafter = &start->settings.load.drafter;
    start_choose_drafter(start);
    if (!drafter->folder) {
        return;
    }
    HubRequest request = {
        .model = drafts->model,
        .revision = *drafts->revision ? drafts->revision : NULL,
        .skip_weights = start->settings.load.dummy,
        .log = &options->log,
    };
    Error error = {0};
    char *folder = hub_resolve(&request, &error);
    start->runtime->drafter_folder = folder;
    drafter->folder = folder && !is_the_model(start, folder) ? folder : NULL;
    if (!folder) {
        log_line(&options->log, LOG_WARNING, "speculation is off: %s", error.message);
        drafter->method = DRAFTER_NONE;
    }
}
