#include "cli/media_flags.h"

#include <limits.h>
#include <string.h>

/* NULL unless the text is a JSON object. */
static Json *parse_object(const char *text)
{
    Error ignored;
    Json *json = json_parse(text, strlen(text), &ignored);
    if (!json_object_is_type(json, json_type_object)) {
        json_object_put(json);
        return NULL;
    }
    return json;
}

/* Negative unless it is a whole number from 0 on. */
static int to_count(const Json *json)
{
    int64_t value = -1;
    return json && json_to_int64(json, &value) && value >= 0 ? (int)MIN(value, INT_MAX) : -1;
}

/* As {"image": 4} or {"image": {"count": 4}}. No other medium is taken, so any limit on it holds.
 */
static int read_max_images(const char *text, const Log *log)
{
    Json *limits = parse_object(text);
    Json *image = json_member(limits, "image");
    bool is_object = json_object_is_type(image, json_type_object);
    Json *given = is_object ? json_member(image, "count") : image;
    int count = to_count(given);
    if (!limits || (given && count < 0)) {
        log_line(log, LOG_WARNING,
                 "ignoring --limit-mm-per-prompt: it takes an object, such as {\"image\": 4}");
    }
    json_object_put(limits);
    return count;
}

/* Qwen's processors call the same number max_pixels and size.longest_edge. 0 if it has neither. */
static int read_max_pixels(const char *text, const Log *log)
{
    Json *settings = parse_object(text);
    Json *size = json_member(settings, "size");
    int pixels = to_count(json_member(settings, "max_pixels"));
    bool is_alone = pixels > 0;
    if (pixels <= 0) {
        pixels = to_count(json_member(size, "longest_edge"));
        is_alone = pixels > 0 && json_object_object_length(size) == 1;
    }
    if (!settings || json_object_object_length(settings) > (int)is_alone) {
        log_line(log, LOG_WARNING,
                 "ignoring %s--mm-processor-kwargs: only max_pixels, or size.longest_edge, changes "
                 "how images are resized",
                 pixels > 0 ? "the rest of " : "");
    }
    json_object_put(settings);
    return MAX(pixels, 0);
}

void media_flags_apply(Options *options)
{
    const Log *log = &options->runtime.log;
    const char *limits = options->serve.media_limits;
    options->serve.max_images = limits ? read_max_images(limits, log) : -1;
    if (options->serve.max_images == 0) {
        options->runtime.language_model_only = true;
    }
    if (options->processor_settings) {
        options->runtime.max_image_pixels = read_max_pixels(options->processor_settings, log);
    }
}
