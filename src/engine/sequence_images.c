#include "engine/sequence_images.h"

#include <stdlib.h>

#include "base/memory.h"

static_assert((int)REQUEST_MAX_IMAGES <= (int)CHAIN_MAX_MARKS, "a chain has a mark for each");

SequenceImages sequence_images_new(const Request *request, const ImageRules *rules, Chain *chain)
{
    SequenceImages images = {.count = (int)request->image_count};
    if (images.count == 0) {
        return images;
    }
    images.items = memory_new(images.count, sizeof *images.items);
    ChainMark *marks = memory_new(images.count, sizeof *marks);
    for (int i = 0; i < images.count; i++) {
        int position = (int)request->images[i].position;
        const ImagePlan *plan = prompt_image_plan(request->images[i].image);
        images.items[i] = (SequenceImage){
            .image = prompt_image_retain(request->images[i].image),
            .position = position,
            .end = position + plan->tokens,
            .columns = plan->columns / rules->merge_size,
            .drift = images.last_drift,
        };
        images.last_drift += MAX(plan->rows, plan->columns) / rules->merge_size - plan->tokens;
        marks[i] =
            (ChainMark){position, digest_extend(rules->identity, &plan->key, sizeof plan->key)};
    }
    chain_mark(chain, marks, images.count);
    free(marks);
    return images;
}

void sequence_images_free(SequenceImages *images)
{
    for (int i = 0; i < images->count; i++) {
        prompt_image_release(images->items[i].image);
    }
    free(images->items);
}

const SequenceImage *sequence_images_from(const SequenceImages *images, int position)
{
    int low = 0;
    for (int high = images->count; low < high;) {
        int middle = (low + high) / 2;
        if (images->items[middle].end <= position) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < images->count ? &images->items[low] : NULL;
}

void sequence_images_place(const SequenceImages *images, int features, StepRow *row)
{
    const SequenceImage *image = sequence_images_from(images, row->position);
    int drift = image ? image->drift : images->last_drift;
    if (!image || row->position < image->position) {
        row->drift = (Drift){drift, drift, drift};
        return;
    }
    int token = row->position - image->position;
    int time = drift - token;
    row->drift = (Drift){time, time + token / image->columns, time + token % image->columns};
    row->feature = 1 + row->position % features;
}
