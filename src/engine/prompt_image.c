#include "engine/prompt_image.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"

struct PromptImage {
    atomic_int references;
    ImageSettings settings;
    ImagePlan plan;
    pthread_mutex_t cutting;
    uint8_t *file; /* under that lock; NULL once there are patches */
    size_t file_size;
    uint8_t *_Atomic patches;
};

PromptImage *prompt_image_open(const ImageSettings *settings, ImageFile file, Error *error)
{
    ImagePlan plan;
    if (!image_plan(settings, file, &plan, error)) {
        return NULL;
    }
    PromptImage *image = memory_new(1, sizeof *image);
    image->references = 1;
    image->settings = *settings;
    image->plan = plan;
    image->file = memory_copy(file.data, file.size);
    image->file_size = file.size;
    pthread_mutex_init(&image->cutting, NULL);
    return image;
}

PromptImage *prompt_image_retain(PromptImage *image)
{
    image->references++;
    return image;
}

void prompt_image_release(PromptImage *image)
{
    if (image && --image->references == 0) {
        pthread_mutex_destroy(&image->cutting);
        free(image->patches);
        free(image->file);
        free(image);
    }
}

const ImagePlan *prompt_image_plan(const PromptImage *image)
{
    return &image->plan;
}

bool prompt_image_cut(PromptImage *image, Error *error)
{
    pthread_mutex_lock(&image->cutting);
    if (!image->patches) {
        ImageFile file = {image->file, image->file_size};
        image->patches = image_cut(&image->settings, file, error);
    }
    bool is_cut = image->patches != NULL;
    if (is_cut) {
        free(image->file);
        image->file = NULL;
    }
    pthread_mutex_unlock(&image->cutting);
    return is_cut;
}

const uint8_t *prompt_image_patches(const PromptImage *image)
{
    return image->patches;
}
