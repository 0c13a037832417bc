/* Finds a model's drafter, and loads it. */
#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "kernels/group/group.h"
#include "model/model_internal.h"

/* A drafter while it is being loaded. */
typedef struct {
    Drafter *drafter;
    Load load;
    Recipe own_recipe;
    char *own_folder;
} Finding;

static bool is_apart(const DrafterOptions *options)
{
    return options->folder || options->method == DRAFTER_DFLASH;
}

bool drafter_may_ship(const DrafterOptions *options)
{
    return options->method != DRAFTER_NONE && !is_apart(options);
}

/* MiMo has its DFlash in a folder within its own. */
static bool has_subfolder(const Load *load)
{
    char *path = string_format("%s/" DRAFTER_SUBFOLDER "/config.json", load->folder);
    bool exists = file_exists(path);
    free(path);
    return exists;
}

static void finding_free(Finding *finding, Device *device)
{
    drafter_free(finding->drafter, device);
    recipe_free(&finding->own_recipe);
    free(finding->own_folder);
}

static bool describe_apart(Finding *finding, Error *error)
{
    Load *load = &finding->load;
    const Blueprint *model = &load->description->blueprint;
    const char *folder = load->options->drafter.folder;
    finding->own_folder =
        folder ? string_copy(folder) : string_format("%s/" DRAFTER_SUBFOLDER, load->folder);
    load->folder = finding->own_folder;
    load->recipe = &finding->own_recipe;

    char *path = string_format("%s/config.json", load->folder);
    Json *json = json_read_file(path, error);
    if (json && recipe_read(load->folder, json, &finding->own_recipe, error)) {
        buffer_printf(load->sources, "%s\n", json_object_to_json_string(json));
        finding->drafter = dflash_describe(json, model, load->folder, error);
        if (!finding->drafter) {
            error_prefix(error, "%s", path);
        }
    }
    json_object_put(json);
    free(path);
    return finding->drafter != NULL;
}

/* With no tensors to go by, it is the kind that was asked for. */
static const ShippedDrafter *choose_dummy(const ShippedDrafter *kinds, DrafterMethod method)
{
    for (const ShippedDrafter *kind = kinds; kind && kind->describe; kind++) {
        if (kind->method == method || method == DRAFTER_ANY) {
            return kind;
        }
    }
    return NULL;
}

/* The model may have one for another method, which need not even have been downloaded. */
static void report_none(const Load *load, Error *error)
{
    DrafterMethod method = load->options->drafter.method;
    error_set(error, ERROR_NOT_FOUND, "found no %sdrafter in the model's folder: %s",
              method == DRAFTER_ANY   ? ""
              : method == DRAFTER_MTP ? "mtp "
                                      : "dspark ",
              has_subfolder(load) ? "leave the method out to use the one in " DRAFTER_SUBFOLDER "/"
                                  : "name a dflash or dspark drafter as \"model\" in "
                                    "--speculative-config, or use the method ngram");
}

static bool describe_shipped(Finding *finding, const ShippedDrafter *kind, Error *error)
{
    const Description *description = finding->load.description;
    Json *json = config_parse(description->config_text, error);
    if (!json) {
        return false;
    }
    Config whole = config_begin(json, error);
    Config text = description_text_config(description->family, &whole);
    finding->drafter = kind->describe(&text, &description->blueprint);
    json_object_put(json);
    return !config_failed(&whole) || error_prefix(error, "%s/config.json", finding->load.folder);
}

/* Of that kind from the model's checkpoint, or with NULL from a folder of its own. */
static bool describe(Finding *finding, const ShippedDrafter *kind, Error *error)
{
    return kind ? describe_shipped(finding, kind, error) : describe_apart(finding, error);
}

static bool rule_matches_kind(const char *rule, const Load *load, const ShippedDrafter *kind)
{
    Buffer sources = {0};
    Finding finding = {.load = *load};
    finding.load.sources = &sources;
    describe(&finding, kind, &(Error){0});
    bool matches = finding.drafter && load_rule_matches(rule, &finding.drafter->blueprint);
    finding_free(&finding, NULL);
    buffer_free(&sources);
    return matches;
}

bool load_rule_is_for_drafter(const char *rule, const Load *load)
{
    const ShippedDrafter *kinds = load->description->blueprint.drafters;
    for (const ShippedDrafter *kind = kinds; kind && kind->describe; kind++) {
        if (rule_matches_kind(rule, load, kind)) {
            return true;
        }
    }
    return rule_matches_kind(rule, load, NULL);
}

/* What is said of the model's own weights need not be said again. */
static LoadOptions options_for_drafter(const LoadOptions *given)
{
    LoadOptions options = *given;
    options.log = (Log){0};
    options.embeddings_on_host = false;
    options.prefill_bits = 0;
    return options;
}

/* Each draft reads the whole head, which in 16 bits is most of its cost. The copy is loaded from
 * the model's checkpoint as if --module-format had named it. It touches no state, and so is no part
 * of the model's identity. */
static bool copy_head(Drafter *drafter, const Load *model_load, Format plain, Error *error)
{
    Blueprint blueprint = *model_load->blueprint;
    const Weight *head = blueprint.head->tied_to ? blueprint.head->tied_to : blueprint.head;
    if (!model_load->options->drafter.copies_head || format_is_quantized(head->shape.format)) {
        return true;
    }
    WeightSpec spec = head->spec;
    spec.role = WEIGHT_HEAD;
    blueprint.parameters = (Parameters){0};
    blueprint.head = parameters_add_weight(&blueprint.parameters, &spec);

    ModuleName module = weight_module(head, (PartIndex){0});
    char *rule = string_format("%s=nvfp4", module.text);
    LoadOptions options = options_for_drafter(model_load->options);
    options.module_formats = (const char *const[]){rule};
    options.module_format_count = 1;
    Buffer sources = {0};
    Load load = *model_load;
    load.blueprint = &blueprint;
    load.options = &options;
    load.sources = &sources;
    load.drafter_tensors = parameters_name(&blueprint.parameters, module.text, "weight");
    load.copies_from_model = true;
    bool loaded = load_parameters(&load, plain, error);
    drafter->head_copy = blueprint.parameters;
    drafter->blueprint.head = blueprint.head;
    buffer_free(&sources);
    free(rule);
    return loaded;
}

/* A fault may lie in one rank's slice, and one card alone may lack the room. */
static bool all_ranks_have_it(const Device *device, bool has_it, Error *error)
{
    if (!device->peers) {
        return has_it;
    }
    uint64_t all[MAX_RANKS] = {0};
    if (!group_gather(device, &(uint64_t){has_it}, all, sizeof *all, error)) {
        return false;
    }
    for (int rank = 0; has_it && rank < device->peers->count; rank++) {
        has_it = all[rank] || error_set(error, ERROR_INVALID,
                                        "rank %d could not load its share of the drafter", rank);
    }
    return has_it;
}

static bool try_drafter(Model *model, const Load *model_load, const ShippedDrafter *kind,
                        Error *error)
{
    const Description *description = &model->description;
    LoadOptions options = options_for_drafter(model_load->options);
    Buffer sources = {0};
    Finding finding = {.load = *model_load};
    Load *load = &finding.load;
    load->options = &options;
    load->sources = &sources;
    bool ok = describe(&finding, kind, error);
    if (ok) {
        load->blueprint = &finding.drafter->blueprint;
        load->drafter_tensors = finding.drafter->tensors;
        ok = load_parameters(load, description->plain_format, error) &&
             copy_head(finding.drafter, model_load, description->plain_format, error);
    }
    ok = all_ranks_have_it(model_load->device, ok, error) && ok;
    if (ok) {
        model->drafter = finding.drafter;
        model->drafter_is_apart = !kind;
        finding.drafter = NULL;
        buffer_printf(model_load->sources, "%s\n%s", model->drafter->name, buffer_text(&sources));
    }
    buffer_free(&sources);
    finding_free(&finding, model_load->device);
    return ok;
}

/* Where there are both, a block drafter comes before MTP: one pass makes all its drafts, and it is
 * what MiMo is usually served with. */
static bool try_drafters(Model *model, const Load *load, const ShippedDrafter *shipped,
                         Error *error)
{
    const DrafterOptions *wish = &load->options->drafter;
    if (is_apart(wish)) {
        return try_drafter(model, load, NULL, error);
    }
    if (wish->method == DRAFTER_ANY && has_subfolder(load)) {
        bool loaded = try_drafter(model, load, NULL, error);
        if (loaded || !shipped || !load_goes_on(load, error)) {
            return loaded;
        }
        log_line(&load->options->log, LOG_WARNING, "skipping " DRAFTER_SUBFOLDER "/: %s",
                 error->message);
        *error = (Error){0};
    }
    if (!shipped) {
        report_none(load, error);
        return false;
    }
    return try_drafter(model, load, shipped, error);
}

bool model_load_drafter(Model *model, const Load *model_load, const ShippedDrafter *shipped,
                        Error *error)
{
    const LoadOptions *options = model_load->options;
    const DrafterOptions *wish = &options->drafter;
    bool comes_unasked = !options->dummy && (shipped || has_subfolder(model_load));
    if (wish->method == DRAFTER_NONE || (!wish->is_asked_for && !comes_unasked)) {
        return true;
    }
    if (options->dummy) {
        shipped = choose_dummy(model->description.blueprint.drafters, wish->method);
    }
    Error obstacle = {0};
    bool loaded = try_drafters(model, model_load, shipped, &obstacle);
    if (!load_goes_on(model_load, error)) {
        return false;
    }
    if (!loaded) {
        log_line(&options->log, LOG_WARNING, "speculation is off: %s", obstacle.message);
        return true;
    }
    Drafter *drafter = model->drafter;
    drafter->drafts = MIN(wish->drafts ? wish->drafts : drafter->drafts, STEP_MAX_DRAFTS);
    log_line(&options->log, LOG_INFO, "speculation: %s, up to %d draft%s a step", drafter->name,
             drafter->drafts, drafter->drafts == 1 ? "" : "s");
    return true;
}
