/* The vision tower of a fake device. A feature is a hash of its token's pixels and of the last
 * token's, and the tower asserts that every token passes every stage in turn. */
#pragma once

#include "engine/prompt_image.h"
#include "engine/request.h"

enum {
    FAKE_IMAGE_TOKEN = 199,
    FAKE_IMAGE_SIZES = 6, /* from a few tokens to some pages */
    FAKE_IMAGE_LOOKS = 2,
};

ImageRules fake_image_rules(void);

/* Images of one size have the same tokens. It is not cut yet. */
PromptImage *fake_image_open(int size, int look);

/* The feature of a prompt's row, or 0 outside its images. Its images are cut. */
uint64_t fake_feature_at(const Request *request, int position);

typedef struct {
    uint64_t *tokens; /* the hashes of their pixels */
    uint64_t *features;
    StepPiece next; /* where the image in hand goes on */
} FakeTower;

FakeTower fake_tower_new(StepCounts limits);
void fake_tower_free(FakeTower *tower);
void fake_tower_run(FakeTower *tower, const Step *step, StepCounts limits);
