/* --limit-mm-per-prompt and --mm-processor-kwargs hold whatever vLLM and a model's processor take.
 * What has no meaning here gets a notice, and never stops a start. */
#pragma once

#include "cli/options.h"

/* Sets serve.max_images and runtime.max_image_pixels. */
void media_flags_apply(Options *options);
