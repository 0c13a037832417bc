/* The images in a sequence's prompt, and what they do to its rows.
 *
 * RoPE with axes gives an image's tokens one time, and their row and column counted on from that.
 * The text after it goes on where the longer side ends, and so lags behind its position. */
#pragma once

#include "cache/chain.h"
#include "engine/prompt_image.h"
#include "engine/request.h"

typedef struct {
    PromptImage *image;
    int position;
    int end;
    int columns; /* of tokens */
    int drift;   /* of the text before it */
} SequenceImage;

/* A zeroed one has none. */
typedef struct {
    SequenceImage *items;
    int count;
    int last_drift; /* of the text after them all */
} SequenceImages;

/* Retains the request's images, and marks them in the chain. */
SequenceImages sequence_images_new(const Request *request, const ImageRules *rules, Chain *chain);
void sequence_images_free(SequenceImages *images);

/* The one that holds the position, or else the next; or NULL. */
const SequenceImage *sequence_images_from(const SequenceImages *images, int position);

/* Sets a row's drift and its feature, by its position. Features lie in a ring of so many. */
void sequence_images_place(const SequenceImages *images, int features, StepRow *row);
