/* RoPE's frequencies, and the ways of stretching them over a longer context. The formulas are those
 * of transformers, and in FP32 as there: an angle is a frequency times up to millions of positions,
 * so even the rounding of a frequency is part of the model. */
#include <math.h>

#include "model/blocks/blocks.h"

#define MAX_FACTOR 1e6

enum {
    AXES = 3,
    DOWN_PAIRS = 11, /* these two where mrope_section is absent */
    ACROSS_PAIRS = 10,
};

/* A scaling reads its settings, and changes the rest. */
typedef struct {
    const Config *settings;
    float theta;
    int original_positions; /* the context before it was stretched */
    int pairs;
    float *frequencies; /* [pairs] */
    bool keeps_scale;   /* at 1, unless the settings give it */
    float scale;
    double max_positions;
} Stretch;

static float required_factor(const Stretch *rope, const char *key)
{
    if (!config_has(rope->settings, key)) {
        config_refuse(rope->settings, "%s is missing", key);
    }
    return config_float(rope->settings, key, 1, 1 / MAX_FACTOR, MAX_FACTOR);
}

static void stretch_linear(Stretch *rope)
{
    float factor = required_factor(rope, "factor");
    for (int pair = 0; pair < rope->pairs; pair++) {
        rope->frequencies[pair] /= factor;
    }
    rope->max_positions *= factor;
}

/* Pairs that turn often within the original context stay, those that turn seldom slow down by the
 * factor, and those between are blended by how often they turn. */
static void stretch_llama3(Stretch *rope)
{
    float factor = required_factor(rope, "factor");
    float few_turns = required_factor(rope, "low_freq_factor");
    float many_turns = required_factor(rope, "high_freq_factor");
    if (many_turns < few_turns) {
        config_refuse(rope->settings, "high_freq_factor must not be below low_freq_factor");
    }
    for (int pair = 0; pair < rope->pairs; pair++) {
        float frequency = rope->frequencies[pair];
        float turns = (float)rope->original_positions / ((float)(2 * M_PI) / frequency);
        if (turns <= few_turns) {
            rope->frequencies[pair] = frequency / factor;
        } else if (turns < many_turns) {
            float kept = (turns - few_turns) / (many_turns - few_turns);
            rope->frequencies[pair] = (1 - kept) * frequency / factor + kept * frequency;
        }
    }
}

/* The pair, as a fraction, that turns this many times within the original context. */
static double yarn_pair(const Stretch *rope, const char *key, float default_turns)
{
    float given = config_float(rope->settings, key, 0, 0, MAX_FACTOR);
    double turns = given > 0 ? given : default_turns;
    return rope->pairs * log(rope->original_positions / (turns * 2 * M_PI)) /
           log((double)rope->theta);
}

static double yarn_gain(double factor, double strength)
{
    return factor <= 1 ? 1 : 0.1 * strength * log(factor) + 1;
}

static float yarn_scale(const Config *settings, float factor)
{
    float strength = config_float(settings, "mscale", 0, 0, MAX_FACTOR);
    float divisor_strength = config_float(settings, "mscale_all_dim", 0, 0, MAX_FACTOR);
    double scale = yarn_gain(factor, 1);
    if (strength > 0 && divisor_strength > 0) {
        scale = yarn_gain(factor, strength) / yarn_gain(factor, divisor_strength);
    }
    /* attn_factor is vLLM's, and multiplies; attention_factor is transformers', and replaces. */
    scale *= config_float(settings, "attn_factor", 1, 0, MAX_FACTOR);
    return config_float(settings, "attention_factor", (float)scale, 0, MAX_FACTOR);
}

/* Like llama3, but blended by the pair's index, and with a sharper softmax. */
static void stretch_yarn(Stretch *rope)
{
    float implied_factor = (float)(rope->max_positions / rope->original_positions);
    float factor =
        config_float(rope->settings, "factor", implied_factor, 1 / MAX_FACTOR, MAX_FACTOR);
    double first = yarn_pair(rope, "beta_fast", 32);
    double last = yarn_pair(rope, "beta_slow", 1);
    if (config_bool(rope->settings, "truncate", true)) {
        first = floor(first);
        last = ceil(last);
    }
    first = fmax(first, 0);
    last = fmin(last, 2 * rope->pairs - 1);
    float ramp_length = (float)(first == last ? 0.001 : last - first);

    for (int pair = 0; pair < rope->pairs; pair++) {
        float frequency = rope->frequencies[pair];
        float kept = 1 - fminf(fmaxf(((float)pair - (float)first) / ramp_length, 0), 1);
        rope->frequencies[pair] = frequency / factor * (1 - kept) + frequency * kept;
    }
    rope->scale = yarn_scale(rope->settings, rope->keeps_scale ? 1 : factor);
    rope->max_positions = (double)rope->original_positions * factor;
}

typedef struct {
    const char *type;
    void (*stretch)(Stretch *rope); /* or NULL */
    const char *keys[10];           /* besides COMMON_KEYS */
} Scaling;

static const char *const COMMON_KEYS[] = {
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings",
    NULL,
};

/* These share the pairs out among an image's three axes. In text all three are the position. */
static const char *const AXIS_KEYS[] = {"mrope_section", "mrope_interleaved", NULL};

static const Scaling SCALINGS[] = {
    {"default", NULL, {NULL}},
    {"linear", stretch_linear, {"factor"}},
    {"llama3", stretch_llama3, {"factor", "low_freq_factor", "high_freq_factor"}},
    {"yarn",
     stretch_yarn,
     {"factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim",
      "attention_factor", "attn_factor", "finetuned"}},
};

static bool is_listed(const char *const *keys, const char *key)
{
    while (*keys && strcmp(*keys, key) != 0) {
        keys++;
    }
    return *keys != NULL;
}

/* Whatever stands among these settings is meant to change the arithmetic. */
static void refuse_unknown_keys(const Config *settings, const Scaling *scaling, bool has_axes)
{
    if (!settings->json) {
        return;
    }
    json_object_object_foreach((Json *)settings->json, key, value)
    {
        bool is_known = is_listed(COMMON_KEYS, key) || is_listed(scaling->keys, key) ||
                        (has_axes && is_listed(AXIS_KEYS, key));
        if (value && !is_known) {
            config_refuse(settings, "%s is not a known setting of the RoPE type %s", key,
                          scaling->type);
        }
    }
}

static const Scaling *find_scaling(const Config *settings)
{
    const char *type =
        config_string(settings, "rope_type", config_string(settings, "type", "default"));
    for (size_t index = 0; index < COUNT_OF(SCALINGS); index++) {
        if (strcmp(SCALINGS[index].type, type) == 0) {
            return &SCALINGS[index];
        }
    }
    config_refuse(settings,
                  "rope_type \"%s\" is not supported: default, linear, llama3 and yarn are", type);
    return &SCALINGS[0];
}

/* For a setting that may stand at two levels. */
static float read_either(const Config *preferred, const Config *other, const char *key,
                         float fallback, double min, double max)
{
    return config_float(preferred, key, config_float(other, key, fallback, min, max), min, max);
}

/* How many of a head's channels turn. */
static int read_width(const Config *settings, const Config *config, RopeDefaults defaults)
{
    bool is_partial = defaults.rotary_share > 0;
    float share = read_either(settings, config, "partial_rotary_factor",
                              is_partial ? defaults.rotary_share : 1, 0, 1);
    int width = (int)((float)defaults.head_width * share);
    if (!is_partial && share != 1) {
        config_refuse(config, "partial_rotary_factor must be 1 in this family");
    } else if (width == 0 || width % 2 != 0) {
        config_refuse(config,
                      "head_dim * partial_rotary_factor is %d, but it must be even, from 2 up",
                      width);
    }
    return width;
}

static bool is_empty(const Config *settings)
{
    return !settings->json || json_object_object_length(settings->json) == 0;
}

/* `settings` holds the scaling, and maybe a theta. */
static RopeSettings read_rope(const Config *config, Config settings, RopeDefaults defaults,
                              Blueprint *blueprint)
{
    float theta = defaults.theta > 0 ? defaults.theta : 10000;
    theta = defaults.theta_key ? config_float(config, defaults.theta_key, theta, 2, 1e30)
                               : read_either(&settings, config, "rope_theta", theta, 2, 1e30);
    const Scaling *scaling = find_scaling(&settings);
    refuse_unknown_keys(&settings, scaling, defaults.rotary_share > 0);
    int width = read_width(&settings, config, defaults);

    Vector *frequencies = parameters_add_computed(&blueprint->parameters, width / 2);
    Stretch rope = {
        .settings = &settings,
        .theta = theta,
        .original_positions =
            (int)read_either(config, &settings, "original_max_position_embeddings",
                             (float)blueprint->unstretched_positions, 1, MODEL_MAX_POSITIONS),
        .pairs = frequencies->count,
        .frequencies = frequencies->computed,
        .keeps_scale = defaults.shared_scaling == ROPE_SCALES_FREQUENCIES,
        .scale = 1,
        .max_positions = blueprint->unstretched_positions,
    };
    for (int pair = 0; pair < rope.pairs; pair++) {
        double exponent = (float)pair / (float)rope.pairs;
        rope.frequencies[pair] = 1 / (float)pow(rope.theta, exponent);
    }
    if (scaling->stretch && defaults.shared_scaling != ROPE_IGNORES_SCALING) {
        scaling->stretch(&rope);
    }
    int stretched = (int)fmin(rope.max_positions, MODEL_MAX_POSITIONS);
    blueprint->max_positions = MAX(blueprint->max_positions, stretched);
    return (RopeSettings){.frequencies = frequencies, .width = width, .scale = rope.scale};
}

static Config find_settings(const Config *config)
{
    Config settings = config_section(config, "rope_scaling");
    return is_empty(&settings) ? config_section(config, "rope_parameters") : settings;
}

RopeSettings rope_read(const Config *config, RopeDefaults defaults, Blueprint *blueprint)
{
    Config settings = find_settings(config);
    if (defaults.kind && config_has(&settings, defaults.kind)) {
        settings = config_section(&settings, defaults.kind);
        defaults.theta_key = config_has(&settings, "rope_theta") ? NULL : defaults.theta_key;
        defaults.shared_scaling = ROPE_SCALES;
    }
    Error unused;
    Json *usual =
        defaults.scaling && !settings.json ? config_parse(defaults.scaling, &unused) : NULL;
    settings.json = usual ? usual : settings.json;
    RopeSettings rope = read_rope(config, settings, defaults, blueprint);
    json_object_put(usual);
    return rope;
}

/* Text does not depend on them, so a list that makes no sense is no reason to refuse a model. */
void rope_read_axes(const Config *config, RopeSettings *rope)
{
    Error ignored;
    Config settings = config_begin(find_settings(config).json, &ignored);
    bool is_given = config_count(&settings, "mrope_section") == AXES;
    rope->has_axes = true;
    rope->down_pairs = is_given ? config_int_at(&settings, "mrope_section", 1) : DOWN_PAIRS;
    rope->across_pairs = is_given ? config_int_at(&settings, "mrope_section", 2) : ACROSS_PAIRS;
}

Rope rope_describe(const RopeSettings *settings)
{
    return (Rope){
        .frequencies = settings->frequencies->values,
        .width = settings->width,
        .scale = settings->scale,
        .trailing = settings->trailing,
        .has_axes = settings->has_axes,
        .down_pairs = settings->down_pairs,
        .across_pairs = settings->across_pairs,
    };
}
