/* Chooses each matrix's format on the device, from how it is stored, --quantization and
 * --module-format. */
#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "base/memory.h"
#include "model/load.h"
#include "weights/quantize.h"

static const struct {
    const char *name;
    Quantization quantization;
} QUANTIZATIONS[] = {
    {"nvfp4", QUANTIZATION_NVFP4},       {"mxfp4", QUANTIZATION_MXFP4},
    {"mxfp8", QUANTIZATION_MXFP8},       {"fp8", QUANTIZATION_FP8},
    {"modelopt", QUANTIZATION_MODELOPT}, {"modelopt_fp4", QUANTIZATION_MODELOPT},
};

bool quantization_parse(const char *name, Quantization *quantization, Error *error)
{
    for (size_t index = 0; index < COUNT_OF(QUANTIZATIONS); index++) {
        if (strcmp(QUANTIZATIONS[index].name, name) == 0) {
            *quantization = QUANTIZATIONS[index].quantization;
            return true;
        }
    }
    return error_field(
        error, "quantization",
        "--quantization must be nvfp4, mxfp4, mxfp8, fp8, modelopt or modelopt_fp4, not \"%s\"",
        name);
}

/* The format that --quantization asks for, or else `fallback`. */
static Format wanted_format(const Load *load, Format fallback)
{
    switch (load->options->quantization) {
    case QUANTIZATION_NVFP4:
        return FORMAT_NVFP4;
    case QUANTIZATION_MXFP4:
        return FORMAT_MXFP4;
    case QUANTIZATION_MXFP8:
        return FORMAT_MXFP8;
    default:
        return fallback;
    }
}

static bool refuse_requantizing(Format wanted, Format stored, Error *error)
{
    char name[16] = {0};
    for (size_t i = 0; format_name(stored)[i]; i++) {
        name[i] = (char)toupper(format_name(stored)[i]);
    }
    return error_field(error, "quantization",
                       "--quantization %s needs 16- or 32-bit weights, but this checkpoint is "
                       "already in %s: leave the flag out",
                       format_name(wanted), name);
}

bool load_is_projection(const Weight *weight, int part)
{
    WeightRole role = weight->spec.role;
    return (role == WEIGHT_MIXER_IN || role == WEIGHT_FFN_IN || role == WEIGHT_OUT) &&
           weight->spec.parts[part].kind != PART_CONTROL;
}

/* ---- A rule is one PATTERN=FORMAT ---- */

static bool read_rule_format(const char *rule, Format *format)
{
    const char *equals = strrchr(rule, '=');
    for (*format = 0; equals && equals > rule && *format < FORMAT_COUNT; ++*format) {
        if (strcasecmp(equals + 1, format_name(*format)) == 0) {
            return true;
        }
    }
    return false;
}

static bool rule_covers(const char *rule, const Weight *weight, PartIndex index)
{
    bool is_own_head = weight->spec.role == WEIGHT_HEAD && !weight->tied_to;
    if (!is_own_head && !load_is_projection(weight, index.part)) {
        return false;
    }
    char *pattern = memory_copy(rule, (size_t)(strrchr(rule, '=') - rule));
    bool matches = module_matches(pattern, weight_module(weight, index).text);
    free(pattern);
    return matches;
}

bool model_check_module_format(const char *rule, Error *error)
{
    Format format;
    if (!read_rule_format(rule, &format)) {
        return error_field(
            error, RULE_FIELD,
            "--module-format \"%s\" is not supported: give PATTERN=FORMAT, where "
            "FORMAT is nvfp4, mxfp4, mxfp8, or the fp8, bf16, f16 or f32 that is stored",
            rule);
    }
    return true;
}

bool load_rule_matches(const char *rule, const Blueprint *blueprint)
{
    for (const Weight *weight = blueprint->parameters.weights; weight; weight = weight->next) {
        for (int position = 0; position < weight_part_count(weight); position++) {
            if (rule_covers(rule, weight, weight_part_at(weight, position))) {
                return true;
            }
        }
    }
    return false;
}

/* NULL, or the part beside the language model that the rule is for. */
static const char *find_other_part(const Load *load, const char *rule)
{
    if (!load->description) {
        return NULL;
    }
    if (load_rule_is_for_tower(rule, load->description)) {
        return "vision tower";
    }
    return load_rule_is_for_drafter(rule, load) ? "drafter" : NULL;
}

static bool check_rule(const Load *load, const char *rule, Error *error)
{
    if (!model_check_module_format(rule, error)) {
        return false;
    }
    if (load_rule_matches(rule, load->blueprint)) {
        return true;
    }
    const char *part = find_other_part(load, rule);
    if (!part) {
        return error_field(
            error, RULE_FIELD,
            "--module-format \"%s\" matches no projection, nor an untied head: a "
            "pattern names whole parts of a module, such as self_attn or layers.0.mlp",
            rule);
    }
    Format format;
    read_rule_format(rule, &format);
    return !load->is_for_converting || !quantize_makes(format) ||
           error_field(error, RULE_FIELD,
                       "--module-format \"%s\" is for the %s, which convert copies as it is: "
                       "give that pattern when the model is loaded",
                       rule, part);
}

/* The last one that covers the part, or NULL. */
static const char *find_rule(const Load *load, const Weight *weight, PartIndex index)
{
    for (size_t i = load->options->module_format_count; i-- > 0;) {
        if (rule_covers(load->options->module_formats[i], weight, index)) {
            return load->options->module_formats[i];
        }
    }
    return NULL;
}

/* ---- Choosing ---- */

bool load_check_quantization(const Load *load, Error *error)
{
    const LoadOptions *options = load->options;
    Format wanted = wanted_format(load, FORMAT_BF16);
    bool is_foreign = format_is_quantized(wanted) && !recipe_uses(load->recipe, wanted);
    for (Format stored = 0; is_foreign && stored < FORMAT_COUNT; stored++) {
        if (recipe_uses(load->recipe, stored)) {
            return refuse_requantizing(wanted, stored, error);
        }
    }
    if (options->quantization == QUANTIZATION_FP8 && !recipe_exists(load->recipe)) {
        return error_field(error, "quantization",
                           "--quantization fp8 is for a checkpoint that is in FP8 already, and "
                           "this one has no quantization config: use --quantization mxfp8");
    }
    if (options->quantization == QUANTIZATION_MODELOPT && !recipe_exists(load->recipe)) {
        return error_field(error, "quantization",
                           "--quantization modelopt is for a checkpoint that ModelOpt quantized, "
                           "and this one has no quantization config: use --quantization nvfp4");
    }
    for (size_t i = 0; i < options->module_format_count; i++) {
        if (!check_rule(load, options->module_formats[i], error)) {
            return false;
        }
    }
    return true;
}

/* --quantization touches only the large projections: not embeddings and heads, not what routes or
 * gates, and not what a checkpoint's maker chose to leave in 16 bits. */
static bool device_format(const Load *load, const Weight *weight, PartIndex index, Format stored,
                          Format *format, Error *error)
{
    const char *rule = find_rule(load, weight, index);
    if (!rule) {
        bool is_touched = load_is_projection(weight, index.part) && !load->recipe->quantized;
        *format = is_touched ? wanted_format(load, stored) : stored;
        return *format == stored || !format_is_quantized(stored) ||
               refuse_requantizing(*format, stored, error);
    }
    read_rule_format(rule, format);
    return *format == stored || (quantize_makes(*format) && !format_is_quantized(stored)) ||
           error_field(error, RULE_FIELD,
                       "--module-format \"%s\" matches %s, which is stored as %s, and only 16 or "
                       "32 bits can be turned into nvfp4, mxfp4 or mxfp8: narrow the pattern, or "
                       "give that format",
                       rule, weight_module(weight, index).text, format_name(stored));
}

static bool refuse_mixing(const Load *load, const Weight *weight, PartIndex index, Format format,
                          Error *error)
{
    PartIndex first = {0};
    bool is_ruled = find_rule(load, weight, first) || find_rule(load, weight, index);
    return error_set(error, ERROR_INVALID,
                     "%s is %s but %s is %s: they run as one matrix, so %s them in one format",
                     weight_module(weight, first).text, format_name(weight->shape.format),
                     weight_module(weight, index).text, format_name(format),
                     is_ruled ? "--module-format must put" : "the checkpoint must hold");
}

bool load_choose_format(const Load *load, Weight *weight, PartIndex index, Format stored,
                        Error *error)
{
    Format format;
    if (!device_format(load, weight, index, stored, &format, error)) {
        return false;
    }
    if (format_is_quantized(format) && weight->spec.role == WEIGHT_EMBEDDING) {
        return error_set(error, ERROR_INVALID, "%s is %s, but embeddings must have 16 or 32 bits",
                         weight_module(weight, index).text, format_name(format));
    }
    if (index.expert == 0 && index.part == 0) {
        weight->shape.format = format;
    }
    if (format == weight->shape.format) {
        return true;
    }
    if (weight->spec.parts[index.part].kind == PART_JOINED) {
        return refuse_mixing(load, weight, index, format, error);
    }
    parameters_split_weight(&load->blueprint->parameters, weight, index.part);
    return true;
}
