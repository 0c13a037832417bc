#include "engine/option_checks.h"

#include "engine/settings.h"
#include "model/generation.h"

static bool check_device(const DeviceOptions *device, Error *error)
{
    return device->kind != DEVICE_CUDA || !device->float32 ||
           error_field(error, "dtype", "--dtype float32 runs on the CPU only: use --device cpu");
}

static bool check_sampling(const RuntimeOptions *options, Error *error)
{
    SamplingDefaults sampling = {0};
    return generation_choose("vllm", &sampling, error) &&
           generation_choose(options->generation_config, &sampling, error) &&
           generation_override(options->generation_overrides, &(Log){0}, &sampling, error);
}

bool runtime_check_options(const RuntimeOptions *options, Error *error)
{
    Settings settings;
    bool ok = settings_read(options, &settings, error) && check_device(&settings.device, error) &&
              check_sampling(options, error) && chat_settings_check(&options->chat, error);
    for (size_t i = 0; ok && i < options->module_format_count; i++) {
        ok = model_check_module_format(options->module_formats[i], error);
    }
    /* Only the first rank reads the template, and the others' hosts may lack the file. */
    return ok && (options->launch.rank > 0 || chat_template_check(options->chat_template, error));
}
