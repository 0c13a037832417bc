#include "engine/sight.h"

bool sight_vet(const Sight *sight, PromptImage *image, Error *error)
{
    const Digest *key = &prompt_image_plan(image)->key;
    if (sound_images_contain(sight->sound, key)) {
        return true;
    }
    if (!prompt_image_cut(image, error)) {
        return false;
    }
    sound_images_add(sight->sound, key);
    return true;
}
