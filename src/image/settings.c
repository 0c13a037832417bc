/* Reads an image processor's settings, with the defaults that transformers has for them. */
#include <limits.h>
#include <math.h>

#include "image/image.h"

enum {
    MAX_PATCH_SIZE = 64,
    MAX_FACTOR = 8, /* for frames, merging and expanding */
    RESAMPLE_BICUBIC = 3,
};

static const double default_mean[IMAGE_CHANNELS] = {0.48145466, 0.4578275, 0.40821073};
static const double default_deviation[IMAGE_CHANNELS] = {0.26862954, 0.26130258, 0.27577711};

/* A name may go on with "Fast" or "Pil". */
static const struct {
    const char *name;
    ImageFit fit;
} processors[] = {
    {"Qwen2VLImageProcessor", IMAGE_FIT_STRETCH},
    {"Glm5NextImageProcessor", IMAGE_FIT_PAD},
};

static bool read_fit(const Json *json, ImageFit *fit, Error *error)
{
    const char *name = "missing";
    if (!json_read_string(json, "image_processor_type", &name, error)) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(processors); i++) {
        if (strncmp(name, processors[i].name, strlen(processors[i].name)) == 0) {
            *fit = processors[i].fit;
            return true;
        }
    }
    return error_field(error, "image_processor_type",
                       "image_processor_type is %s, and only %s and %s are supported", name,
                       processors[0].name, processors[1].name);
}

static bool check_steps(const Json *json, Error *error)
{
    static const struct {
        const char *key;
        bool supported;
    } steps[] = {{"do_resize", true}, {"do_center_crop", false}, {"do_pad", false}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        bool value = steps[i].supported;
        if (!json_read_bool(json, steps[i].key, &value, error)) {
            return false;
        }
        if (value != steps[i].supported) {
            return error_field(error, steps[i].key, "%s must be %s", steps[i].key,
                               value ? "false" : "true");
        }
    }
    int resample = RESAMPLE_BICUBIC;
    if (!json_read_int(json, "resample", 0, INT_MAX, &resample, error)) {
        return false;
    }
    return resample == RESAMPLE_BICUBIC ||
           error_field(error, "resample", "resample must be 3, which is bicubic");
}

/* Qwen's "edges" are numbers of pixels. The older names win. */
static bool read_pixel_limits(const Json *json, ImageSettings *settings, Error *error)
{
    const Json *size = json_member(json, "size");
    int *min = &settings->min_pixels;
    int *max = &settings->max_pixels;
    *min = size ? 0 : 56 * 56;
    *max = size ? 0 : 28 * 28 * 1280;
    if (!json_read_int(size, "shortest_edge", 1, IMAGE_MAX_PIXELS, min, error) ||
        !json_read_int(size, "longest_edge", 1, INT_MAX, max, error) ||
        !json_read_int(json, "min_pixels", 1, IMAGE_MAX_PIXELS, min, error) ||
        !json_read_int(json, "max_pixels", 1, INT_MAX, max, error)) {
        return false;
    }
    return (*min > 0 && *min <= *max) ||
           error_field(error, "size", "size needs a shortest_edge, and a longest_edge no less");
}

static bool read_token_limits(const Json *json, ImageSettings *settings, Error *error)
{
    int expansion = 1;
    if (!json_read_int(json, "patch_expand_factor", 1, MAX_FACTOR, &expansion, error)) {
        return false;
    }
    settings->side_multiple *= expansion;
    int pixels = settings->side_multiple * settings->side_multiple;
    int min = 16;
    int max = 8000;
    if (!json_read_int(json, "min_image_tokens", 1, INT_MAX, &min, error) ||
        !json_read_int(json, "max_image_tokens", 1, INT_MAX, &max, error)) {
        return false;
    }
    if (min > max || min > IMAGE_MAX_PIXELS / pixels) {
        return error_field(error, "min_image_tokens",
                           "min_image_tokens must be at most max_image_tokens, and at most %d",
                           IMAGE_MAX_PIXELS / pixels);
    }
    settings->min_pixels = min * pixels;
    settings->max_pixels = MIN(max, INT_MAX / pixels) * pixels;
    return true;
}

static bool to_number(const Json *json, double *value)
{
    *value = json_object_get_double(json);
    return json_object_is_type(json, json_type_double) || json_object_is_type(json, json_type_int);
}

/* One number for all channels, or one for each. */
static bool read_channels(const Json *json, const char *key, const double *defaults, float *values,
                          Error *error)
{
    const Json *given = json_member(json, key);
    bool is_list = json_object_is_type(given, json_type_array) &&
                   json_object_array_length(given) == IMAGE_CHANNELS;
    for (int i = 0; i < IMAGE_CHANNELS; i++) {
        double value = defaults[i];
        if (given && !to_number(is_list ? json_object_array_get_idx(given, i) : given, &value)) {
            return error_field(error, key, "%s must be a number or a list of three", key);
        }
        values[i] = (float)value;
    }
    return true;
}

/* As in transformers, the rescaling is folded into the mean and the deviation. */
static bool read_normalization(const Json *json, ImageSettings *settings, Error *error)
{
    bool rescale = true;
    bool normalize = true;
    if (!json_read_bool(json, "do_rescale", &rescale, error) ||
        !json_read_bool(json, "do_normalize", &normalize, error) ||
        !read_channels(json, "image_mean", default_mean, settings->mean, error) ||
        !read_channels(json, "image_std", default_deviation, settings->deviation, error)) {
        return false;
    }
    double factor = 1.0 / 255;
    const Json *given = json_member(json, "rescale_factor");
    if (given && !(to_number(given, &factor) && factor > 0)) {
        return error_field(error, "rescale_factor", "rescale_factor must be a number above 0");
    }
    float range = rescale ? (float)(1 / factor) : 1;
    for (int i = 0; i < IMAGE_CHANNELS; i++) {
        settings->mean[i] = normalize ? settings->mean[i] * range : 0;
        settings->deviation[i] = normalize ? settings->deviation[i] * range : range;
        if (!isfinite(settings->mean[i]) || !isnormal(settings->deviation[i])) {
            return error_field(error, "image_std",
                               "image_mean and image_std must be finite, and image_std not 0");
        }
    }
    return true;
}

bool image_settings_parse(const Json *json, ImageSettings *settings, Error *error)
{
    *settings = (ImageSettings){.patch_size = 14, .merge_size = 2, .frames = 2};
    if (!read_fit(json, &settings->fit, error) || !check_steps(json, error) ||
        !json_read_int(json, "patch_size", 1, MAX_PATCH_SIZE, &settings->patch_size, error) ||
        !json_read_int(json, "merge_size", 1, MAX_FACTOR, &settings->merge_size, error) ||
        !json_read_int(json, "temporal_patch_size", 1, MAX_FACTOR, &settings->frames, error) ||
        !read_normalization(json, settings, error)) {
        return false;
    }
    settings->side_multiple = settings->patch_size * settings->merge_size;
    return settings->fit == IMAGE_FIT_PAD ? read_token_limits(json, settings, error)
                                          : read_pixel_limits(json, settings, error);
}

bool image_settings_read(const char *folder, ImageSettings *settings, Error *error)
{
    static const struct {
        const char *name;
        const char *member; /* or NULL for the whole file */
    } places[] = {{"processor_config.json", "image_processor"}, {"preprocessor_config.json", NULL}};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        Json *file = NULL;
        if (!json_read_optional(folder, places[i].name, &file, error)) {
            return false;
        }
        const Json *json = places[i].member ? json_member(file, places[i].member) : file;
        bool found = json != NULL;
        bool ok = found && image_settings_parse(json, settings, error);
        json_object_put(file);
        if (found) {
            return ok || error_prefix(error, "%s/%s", folder, places[i].name);
        }
    }
    return error_set(error, ERROR_NOT_FOUND,
                     "%s has no preprocessor_config.json, nor a processor_config.json with an "
                     "image_processor: copy one from the original model",
                     folder);
}
