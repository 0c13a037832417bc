/* Small image files of every kind, and what must hold of any bytes that claim to be one. */
#pragma once

#include "base/buffer.h"
#include "image/image.h"

enum {
    SAMPLE_IMAGES = 9
};

/* Appends sample `index`, which has 37x21 pixels as stored. */
void write_sample_image(int index, Buffer *file);

/* Sets a PNG's checksums right, so that damage reaches the decoder. Other files stay as they are.
 */
void mend_png_checksums(uint8_t *data, size_t size);

/* Probes, plans and cuts, and asserts that they agree. Returns whether it decoded; an image of many
 * pixels is only planned. */
bool check_image_file(ImageFile file);
