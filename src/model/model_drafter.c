/* Finds a model's drafter, and loads it. */
#include <stdlib.h>

#include "base/memory.h"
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
static bool describe_apart(Finding *finding, const Blueprint *model, Error *error)
{
    Load *load = &finding->load;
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

static bool describe_shipped(Finding *finding, const Description *description,
                             const ShippedDrafter *kind, Error *error)
{
    const LoadOptions *options = finding->load.options;
    if (options->dummy) {
        kind = choose_dummy(description->blueprint.drafters, options->drafter.method);
    }
    if (!kind) {
        error_set(error, ERROR_NOT_FOUND,
                  "the model has no drafter of its own: name one as \"model\" in "
                  "--speculative-config, or use the method ngram");
        return false;
    }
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

static bool find_and_load(Finding *finding, const Description *description,
                          const ShippedDrafter *shipped, Error *error)
{
    Load *load = &finding->load;
    if (is_apart(&load->options->drafter)
            ? !describe_apart(finding, &description->blueprint, error)
            : !describe_shipped(finding, description, shipped, error)) {
        return false;
    }
    load->blueprint = &finding->drafter->blueprint;
    load->drafter_tensors = finding->drafter->tensors;
    return load_parameters(load, description->plain_format, error);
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

bool model_load_drafter(Model *model, const Load *model_load, const ShippedDrafter *shipped,
                        Error *error)
{
    const DrafterOptions *wish = &model_load->options->drafter;
    if (wish->method == DRAFTER_NONE || (!wish->is_asked_for && !shipped)) {
        return true;
    }
    LoadOptions options = options_for_drafter(model_load->options);
    Buffer sources = {0};
    Finding finding = {.load = *model_load};
    finding.load.options = &options;
    finding.load.sources = &sources;
    const Log *log = &model_load->options->log;
    Error obstacle = {0};
    if (find_and_load(&finding, &model->description, shipped, &obstacle) &&
        copy_head(finding.drafter, model_load, model->description.plain_format, &obstacle)) {
        Drafter *drafter = finding.drafter;
        drafter->drafts = MIN(wish->drafts ? wish->drafts : drafter->drafts, STEP_MAX_DRAFTS);
        model->drafter = drafter;
        buffer_printf(model_load->sources, "%s\n%s", drafter->name, buffer_text(&sources));
        log_line(log, LOG_INFO, "speculation: %s, up to %d draft%s a step", drafter->name,
                 drafter->drafts, drafter->drafts == 1 ? "" : "s");
    } else {
        drafter_free(finding.drafter, model_load->device);
    }
    buffer_free(&sources);
    recipe_free(&finding.own_recipe);
    free(finding.own_folder);
    if (!load_goes_on(model_load, error)) {
        return false;
    }
    if (!model->drafter) {
        log_line(log, LOG_WARNING, "speculation is off: %s", obstacle.message);
    }
    return true;
}
