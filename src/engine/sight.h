/* Whether and how a runtime takes images. Any thread may use it. */
#pragma once

#include "cache/disk/disk.h"
#include "engine/prompt_image.h"

typedef struct {
    bool takes_images; /* if not, only `why_not` is set */
    char why_not[256]; /* such as "this model has no vision tower" */
    ImageSettings settings;
    int max_tokens; /* of one image; the settings shrink a larger one */
    /* A template writes these three for an image. The prompt repeats the middle one for each of
     * the image's tokens. */
    int32_t start_token;
    int32_t image_token;
    int32_t end_token;

    SoundImages *sound;
    Disk *disk; /* or NULL; it remembers those over a restart */
} Sight;

/* Has the disk remember which images decode, and recalls those that it does. */
void sight_connect(Sight *sight, Disk *disk);

/* Finds out whether an image decodes, by decoding it unless it is known to. */
bool sight_vet(const Sight *sight, PromptImage *image, Error *error);
