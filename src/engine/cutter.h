/* A thread that decodes images for a replica, one at a time. One other thread calls what is here.
 */
#pragma once

#include "engine/prompt_image.h"

typedef struct Cutter Cutter;

/* `wake` is called on the cutter's thread, after each image. */
Cutter *cutter_open(void (*wake)(void *context), void *context, Error *error);

/* Takes NULL. Waits for the image in hand. */
void cutter_close(Cutter *cutter);

/* Does nothing if it has one in hand, or a failure to tell of. */
void cutter_offer(Cutter *cutter, PromptImage *image);

/* NULL, or an image that has failed, for the caller to release. */
PromptImage *cutter_take_failure(Cutter *cutter, Error *error);
