/* --speculative-config, which is vLLM's JSON. As drafts change only the speed, what cannot be done
 * here gets a warning, and the server starts without it. */
#include <limits.h>
#include <stdio.h>

#include "engine/settings.h"
#include "model/config.h"

#define FLAG "--speculative-config"

enum {
    USUAL_GRAM = 3,
};

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

/* vLLM also has a name for each family's MTP, and may go by the drafter's config. */
static void choose_method(const char *method, DraftSettings *drafts)
{
    if (strcmp(method, "ngram") == 0 || strcmp(method, "ngram_gpu") == 0) {
        drafts->speculation.source = DRAFTS_FROM_REPEATS;
        drafts->method = DRAFTER_NONE;
    } else if (strcmp(method, "mtp") == 0 || ends_with(method, "_mtp")) {
        drafts->method = DRAFTER_MTP;
    } else if (strcmp(method, "dflash") == 0 || strcmp(method, "dflash2") == 0) {
        drafts->method = DRAFTER_DFLASH;
    } else if (strcmp(method, "dspark") == 0) {
        drafts->method = DRAFTER_DSPARK;
    } else if (*method) {
        drafts->method = DRAFTER_NONE;
        drafts->is_unknown = true;
    }
}

static void copy_name(const Config *config, const char *key, char *name, size_t size)
{
    if ((size_t)snprintf(name, size, "%s", config_string(config, key, "")) >= size) {
        config_refuse(config, "%s is too long", key);
    }
}

static void read_keys(const Config *config, DraftSettings *drafts)
{
    copy_name(config, "model", drafts->model, sizeof drafts->model);
    copy_name(config, "revision", drafts->revision, sizeof drafts->revision);
    bool names_ngram = strcmp(drafts->model, "ngram") == 0 || strcmp(drafts->model, "[ngram]") == 0;
    choose_method(config_string(config, "method", names_ngram ? "ngram" : ""), drafts);
    if (names_ngram) {
        *drafts->model = '\0';
    }

    Speculation *speculation = &drafts->speculation;
    drafts->asked_for = config_int(config, "num_speculative_tokens", 0, 1, INT_MAX);
    speculation->most = MIN(drafts->asked_for, STEP_MAX_DRAFTS);
    speculation->is_pinned = !config_bool(config, "adaptive", true);
    if (speculation->source == DRAFTS_FROM_REPEATS) {
        int longest = config_int(config, "prompt_lookup_max", USUAL_GRAM, 1, INT_MAX);
        int shortest =
            config_int(config, "prompt_lookup_min", MIN(longest, USUAL_GRAM), 1, INT_MAX);
        speculation->gram = MIN(shortest, REPEATS_MAX_GRAM);
    }
}

bool settings_read_drafts(const RuntimeOptions *options, DraftSettings *drafts, Error *error)
{
    *drafts = (DraftSettings){.method = options->no_speculation ? DRAFTER_NONE : DRAFTER_ANY};
    if (!options->speculative_config || options->no_speculation) {
        return true;
    }
    Json *json = config_parse(options->speculative_config, error);
    if (!json) {
        return error_prefix(error, FLAG);
    }
    Config config = config_begin(json, error);
    read_keys(&config, drafts);
    json_object_put(json);
    drafts->is_asked_for = true;
    return !config_failed(&config) || error_prefix(error, FLAG);
}

void settings_warn_of_drafts(const DraftSettings *drafts, const Log *log)
{
    if (drafts->is_unknown) {
        log_line(log, LOG_WARNING,
                 "ignoring " FLAG ": its method must be mtp, dflash, dspark or ngram");
    } else if (drafts->asked_for > STEP_MAX_DRAFTS) {
        log_line(log, LOG_WARNING, "num_speculative_tokens is cut from %d to %d, the most there is",
                 drafts->asked_for, STEP_MAX_DRAFTS);
    }
}

Speculation settings_speculation(const DraftSettings *drafts, int drafter_drafts)
{
    Speculation speculation = drafts->speculation;
    if (speculation.source == DRAFTS_FROM_REPEATS) {
        speculation.most = speculation.most ? speculation.most : STEP_MAX_DRAFTS;
        return speculation;
    }
    speculation.source = drafter_drafts > 0 ? DRAFTS_FROM_DEVICE : DRAFTS_NONE;
    speculation.most = drafter_drafts;
    return speculation;
}
