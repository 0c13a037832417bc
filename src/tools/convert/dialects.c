/* How compressed-tensors and ModelOpt each describe quantized weights. We calibrate nothing, so
 * what we quantize is declared with activations that need no scales. */
#include <stdlib.h>

#include "base/memory.h"
#include "tools/convert/configs.h"

static const struct {
    const char *format; /* of compressed-tensors */
    const char *strategy;
    const char *scale_dtype;
    const char *algorithm; /* of ModelOpt */
} SPELLINGS[FORMAT_COUNT] = {
    [FORMAT_NVFP4] = {"nvfp4-pack-quantized", "tensor_group", "torch.float8_e4m3fn", "W4A16_NVFP4"},
    [FORMAT_MXFP4] = {"mxfp4-pack-quantized", "group", "torch.uint8", "W4A16_MXFP4"},
    [FORMAT_MXFP8] = {"mxfp8-quantized", "group", "torch.uint8", "MXFP8"},
};

static void set_text(Json *object, const char *key, const char *text)
{
    json_object_object_add(object, key, json_object_new_string(text));
}

static void append_text(Json *list, const char *text)
{
    json_object_array_add(list, json_object_new_string(text));
}

static Json *member_object(Json *object, const char *key)
{
    if (!json_object_is_type(json_member(object, key), json_type_object)) {
        json_object_object_add(object, key, json_object_new_object());
    }
    return json_member(object, key);
}

/* The module of a copied tensor that ends in `suffix`, for the caller to free, or else NULL. */
static char *module_with(const Item *item, const char *suffix)
{
    const char *name = item->tensor->name;
    const char *dot = strrchr(name, '.');
    bool matches = !item->weight && dot && strcmp(dot + 1, suffix) == 0;
    return matches ? memory_copy(name, (size_t)(dot - name)) : NULL;
}

static bool is_fp8(const Item *item)
{
    return strcmp(item->tensor->dtype, "F8_E4M3") == 0;
}

/* One expert stands for all. */
static bool begins_weight(const Item *item)
{
    return item->weight && item->expert == 0;
}

/* ---- compressed-tensors ---- */

/* The regex for the modules SCOPE.EXPERT.NAME. A scope holds no special character but dots. */
static void append_regex(Json *list, const char *scope, const char *name)
{
    Buffer regex = {0};
    buffer_append_text(&regex, "re:");
    for (const char *letter = scope; *letter; letter++) {
        buffer_printf(&regex, "%s%c", *letter == '.' ? "\\" : "", *letter);
    }
    buffer_printf(&regex, "\\.\\d+\\.%s$", name);
    append_text(list, regex.data);
    buffer_free(&regex);
}

static void append_experts(Json *list, const Plan *plan, const Weight *weight, int part)
{
    char *scope = checkpoint_stored_name(plan->reader->checkpoint, weight->spec.scope);
    char *module = checkpoint_stored_name(plan->reader->checkpoint,
                                          weight_module(weight, (PartIndex){0, part}).text);
    append_regex(list, scope, strrchr(module, '.') + 1);
    free(module);
    free(scope);
}

/* The modules of this format that no group of the source covers yet. */
static Json *list_targets(const Plan *plan, Format format, bool inherits)
{
    Json *targets = json_object_new_array();
    for (const Item *item = plan->items; item < plan->items + plan->count; item++) {
        if (!begins_weight(item) || item->weight->shape.format != format) {
            continue;
        }
        for (int index = 0; index < item->weight->shape.part_count; index++) {
            PlannedPart part = plan_part(plan, item->weight, (PartIndex){0, index});
            bool is_new = !inherits || part.source.stored.format != format;
            if (is_new && item->weight->spec.experts > 0) {
                append_experts(targets, plan, item->weight, index);
            } else if (is_new) {
                append_text(targets, part.module);
            }
            planned_part_free(&part);
        }
    }
    return targets;
}

/* Of a copied module in FP8. A tower's or a drafter's may be in a group of the source. */
static bool is_in_a_group(const Plan *plan, const char *module, bool inherits)
{
    char *scale = string_format("%s.weight_scale", module);
    bool is_in_one = !module_is_not_run(module);
    for (size_t i = 0; inherits && !is_in_one && i < plan->count; i++) {
        const Item *item = &plan->items[i];
        is_in_one = !item->weight && strcmp(item->tensor->name, scale) == 0;
    }
    free(scale);
    return is_in_one;
}

/* Every matrix that is not quantized, whether or not it is a linear module. */
static Json *list_ignored(const Plan *plan, bool inherits)
{
    Json *ignored = json_object_new_array();
    for (const Item *item = plan->items; item < plan->items + plan->count; item++) {
        char *module = module_with(item, "weight");
        if (module && item->tensor->shape.rank == 2 &&
            !(is_fp8(item) && is_in_a_group(plan, module, inherits))) {
            append_text(ignored, module);
        }
        char *stack = module_with(item, "gate_up_proj");
        if (stack && module_is_not_run(stack)) { /* a drafter's experts */
            append_regex(ignored, stack, ".*");
        }
        free(stack);
        free(module);
    }
    const Blueprint *blueprint = plan->reader->load->blueprint;
    const char *head = blueprint->head->spec.parts[0].name;
    if (!checkpoint_has_matrix(plan->reader->checkpoint, head)) {
        append_text(ignored, head);
    }
    for (const Weight *weight = blueprint->parameters.weights; weight; weight = weight->next) {
        bool is_plain = weight->spec.experts > 0 && !format_is_quantized(weight->shape.format);
        for (int part = 0; is_plain && part < weight->shape.part_count; part++) {
            append_experts(ignored, plan, weight, part); /* they may be stacked */
        }
    }
    return ignored;
}

static Json *add_group(Json *groups, Format format, Json *targets)
{
    Json *group = NULL;
    for (int number = 0; !group; number++) {
        char *name = string_format("group_%d", number);
        group = json_member(groups, name) ? NULL : member_object(groups, name);
        free(name);
    }
    json_object_object_add(group, "targets", targets);
    set_text(group, "format", SPELLINGS[format].format);
    Json *weights = member_object(group, "weights");
    set_text(weights, "type", "float");
    json_object_object_add(weights, "num_bits", json_object_new_int(format_is_fp4(format) ? 4 : 8));
    set_text(weights, "strategy", SPELLINGS[format].strategy);
    json_object_object_add(weights, "group_size", json_object_new_int(format_group(format)));
    json_object_object_add(weights, "symmetric", json_object_new_boolean(true));
    json_object_object_add(weights, "dynamic", json_object_new_boolean(false));
    set_text(weights, "scale_dtype", SPELLINGS[format].scale_dtype);
    return group;
}

/* The format at the top is every group's, or else each group has its own. */
static void settle_formats(Json *settings, Json *groups)
{
    Json *common = NULL;
    bool is_mixed = false;
    json_object_object_foreach(groups, name, group)
    {
        (void)name;
        if (!json_member(group, "weights")) {
            continue;
        }
        if (!json_member(group, "format")) {
            json_object_object_add(group, "format",
                                   json_object_get(json_member(settings, "format")));
        }
        is_mixed |= common && !json_object_equal(common, json_member(group, "format"));
        common = json_member(group, "format");
    }
    set_text(settings, "format",
             is_mixed || !common ? "mixed-precision" : json_object_get_string(common));
}

void describe_for_compressed_tensors(const Plan *plan, Json *settings)
{
    Json *groups = member_object(settings, "config_groups");
    bool inherits = json_object_object_length(groups) > 0;
    Json *last = NULL;
    for (Format format = 0; format < FORMAT_COUNT; format++) {
        Json *targets = list_targets(plan, format, inherits);
        if (json_object_array_length(targets) > 0) {
            last = add_group(groups, format, targets);
        } else {
            json_object_put(targets);
        }
    }
    if (!inherits && json_object_object_length(groups) == 1) {
        Json *all = json_object_new_array();
        append_text(all, "Linear");
        json_object_object_add(last, "targets", all);
    }
    settle_formats(settings, groups);
    json_object_object_add(settings, "ignore", list_ignored(plan, inherits));
    set_text(settings, "quant_method", "compressed-tensors");
    set_text(settings, "quantization_status", "compressed");
}

/* ---- ModelOpt ---- */

static void add_layer(Json *layers, const char *module, const char *algorithm, Format format)
{
    Json *entry = member_object(layers, module);
    set_text(entry, "quant_algo", algorithm);
    if (format != FORMAT_FP8) {
        json_object_object_add(entry, "group_size", json_object_new_int(format_group(format)));
    }
}

/* Whether all the projections of these experts have one format, so that one entry covers them. */
static bool experts_agree(const Plan *plan, const Weight *weight)
{
    const Weight *other = plan->reader->load->blueprint->parameters.weights;
    while (other && (other->spec.scope != weight->spec.scope ||
                     other->shape.format == weight->shape.format)) {
        other = other->next;
    }
    return weight->spec.experts > 0 && !other;
}

/* `stored_algorithm` is that of the weights that were quantized already, or NULL if they are
 * listed. */
static void add_weight(const Plan *plan, const Weight *weight, const char *stored_algorithm,
                       Json *layers)
{
    Format format = weight->shape.format;
    bool is_whole = experts_agree(plan, weight);
    for (int position = 0; position < (is_whole ? 1 : weight_part_count(weight)); position++) {
        PlannedPart part = plan_part(plan, weight, weight_part_at(weight, position));
        bool is_new = part.source.stored.format != format;
        const char *algorithm = is_new ? SPELLINGS[format].algorithm : stored_algorithm;
        char *module = is_whole
                           ? checkpoint_stored_name(plan->reader->checkpoint, weight->spec.scope)
                           : string_copy(part.module);
        if (algorithm) {
            add_layer(layers, module, algorithm, format);
        }
        free(module);
        planned_part_free(&part);
    }
}

void describe_for_modelopt(const Plan *plan, Json *settings)
{
    const char *whole = NULL; /* the algorithm of a recipe that does not list its modules */
    if (!json_member(settings, "quantized_layers")) {
        Json *algorithm = json_member(settings, "quant_algo");
        whole = algorithm ? json_object_get_string(algorithm) : SPELLINGS[FORMAT_NVFP4].algorithm;
    }
    Json *layers = member_object(settings, "quantized_layers");
    for (const Item *item = plan->items; item < plan->items + plan->count; item++) {
        char *module = module_with(item, "weight_scale_2");
        char *fp8_module = is_fp8(item) ? module_with(item, "weight") : NULL;
        bool is_quantized = is_fp8(item) || strcmp(item->tensor->dtype, "U8") == 0;
        char *stack = is_quantized ? module_with(item, "gate_up_proj") : NULL;
        if (begins_weight(item)) {
            add_weight(plan, item->weight, whole, layers);
        } else if (whole && stack) {
            add_layer(layers, stack, whole, is_fp8(item) ? FORMAT_FP8 : FORMAT_NVFP4);
        } else if (whole && module && module_is_not_run(module)) {
            add_layer(layers, module, whole, FORMAT_NVFP4);
        } else if (whole && fp8_module && !strcasestr(whole, "FP4")) {
            add_layer(layers, fp8_module, whole, FORMAT_FP8);
        }
        free(stack);
        free(fp8_module);
        free(module);
    }
    static const char *const STALE[] = {"config_groups", "group_size", "ignore", "exclude_modules"};
    for (size_t i = 0; i < COUNT_OF(STALE); i++) {
        json_object_object_del(settings, STALE[i]);
    }
    /* config.json has its own word for this setting of the separate file. */
    const char *cache = json_object_get_string(json_member(settings, "kv_cache_quant_algo"));
    if (cache && strcmp(cache, "FP8") == 0) {
        Json *scheme = member_object(settings, "kv_cache_scheme");
        set_text(scheme, "type", "float");
        json_object_object_add(scheme, "num_bits", json_object_new_int(8));
        json_object_object_add(scheme, "dynamic", json_object_new_boolean(false));
    }
    set_text(settings, "quant_method", "modelopt");
    set_text(settings, "quant_algo", "MIXED_PRECISION");
}
