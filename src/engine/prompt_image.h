/* An image of a prompt: its file, its plan, and its patches once somebody has needed them. Requests
 * share it by counting references. Any thread may call what is here. */
#pragma once

#include "image/image.h"

typedef struct PromptImage PromptImage;

/* Copies the file and plans it, without decoding. The caller has one reference. */
PromptImage *prompt_image_open(const ImageSettings *settings, ImageFile file, Error *error);

PromptImage *prompt_image_retain(PromptImage *image);

/* Takes NULL. */
void prompt_image_release(PromptImage *image);

const ImagePlan *prompt_image_plan(const PromptImage *image);

/* Decodes it, unless that has been done. This is slow, and so never for an engine's thread. */
bool prompt_image_cut(PromptImage *image, Error *error);

/* As image_cut() gives them, or NULL until it is cut. They last as long as the image. */
const uint8_t *prompt_image_patches(const PromptImage *image);
