#include "tools/convert/convert.h"

#include "base/clock.h"
#include "model/description.h"
#include "tools/convert/configs.h"
#include "tools/convert/folder.h"
#include "tools/convert/write.h"

bool convert_check_target(const char *target, Error *error)
{
    Draft draft;
    bool ok = draft_locate(target, &draft, error);
    draft_close(&draft);
    return ok;
}

static void report(const ConvertOptions *options, const Written *written, double seconds)
{
    const Log *log = &options->load.log;
    if (written->scales > 0) {
        double share = 100 * (double)written->compressed_bytes / (double)written->scales;
        log_line(log, share < 100 ? LOG_INFO : LOG_WARNING,
                 "CSF: the experts' scales take %.1f%% of their %.1f MB, with %.3f%% exceptions%s",
                 share, (double)written->scales / 1e6,
                 100 * (double)written->exceptions / (double)written->scales,
                 share < 100 ? "" : "; --no-csf would be smaller");
    }
    log_line(log, LOG_INFO, "wrote %s: %.2f GiB of tensors in %.1f s", options->target,
             (double)written->bytes / (1 << 30), seconds);
}

static void warn_of_no_change(const ConvertOptions *options, const Plan *plan)
{
    const LoadOptions *load = &options->load;
    bool asks_for_formats =
        load->quantization != QUANTIZATION_NONE || load->module_format_count > 0;
    if (asks_for_formats && plan->dialect == RECIPE_NONE) {
        log_line(&load->log, LOG_WARNING,
                 "no weight changes its format: in a quantized checkpoint, only --module-format "
                 "quantizes what was left in 16 bits");
    }
    if (options->scales == SCALES_PLAIN && !plan->had_streams && !asks_for_formats) {
        log_line(&load->log, LOG_WARNING, "%s has no compressed scales, so this makes a copy",
                 options->source);
    }
}

static bool write_target(const ConvertOptions *options, const Plan *plan, Error *error)
{
    double began = clock_seconds();
    Written written = {0};
    Draft draft;
    bool ok = draft_locate(options->target, &draft, error) &&
              draft_check_apart(&draft, options->source, error) &&
              draft_check_apart(&draft, checkpoint_folder(plan->reader->checkpoint), error) &&
              draft_create(&draft, error) &&
              folder_copy_companions(options->source, draft.path, error) &&
              write_shards(plan, draft.path, &written, error) &&
              write_configs(plan, draft.path, error) && draft_commit(&draft, error);
    draft_close(&draft);
    if (ok) {
        folder_warn_of_omissions(options->source, &options->load.log);
        report(options, &written, clock_seconds() - began);
    }
    return ok;
}

/* The loader's notices, such as that it skips a vision tower, are not true of a conversion. */
static void pass_warnings(void *context, LogLevel level, const char *text)
{
    if (level != LOG_INFO) {
        log_line(context, level, "%s", text);
    }
}

static bool convert_described(const ConvertOptions *options, Description *description,
                              Device *device, Error *error)
{
    LoadOptions quiet = options->load;
    quiet.log = (Log){.line = pass_warnings, .context = (void *)&options->load.log};
    Load load = {
        .folder = options->source,
        .blueprint = &description->blueprint,
        .device = device,
        .recipe = &description->recipe,
        .options = &quiet,
        .description = description,
        .is_for_converting = true,
    };
    if (!load_check_quantization(&load, error)) {
        return false;
    }
    Reader reader = {.load = &load, .checkpoint = checkpoint_open(options->source, error)};
    Plan plan = {0};
    bool ok = reader.checkpoint && reader_find_all(&reader, error) &&
              plan_make(&reader, options->scales, &plan, error);
    if (ok) {
        load.options = &options->load;
        warn_of_no_change(options, &plan);
        ok = write_target(options, &plan, error);
    }
    plan_free(&plan);
    checkpoint_close(reader.checkpoint);
    return ok;
}

bool convert_run(const ConvertOptions *options, Error *error)
{
    /* The loader's first pass needs a place for the vectors that it reads. */
    Device *device = device_open(&(DeviceOptions){.kind = DEVICE_REFERENCE}, error);
    Description description = {0};
    bool ok = device && description_read(options->source, &description, error) &&
              convert_described(options, &description, device, error);
    description_free(&description, device);
    device_close(device);
    return ok;
}
