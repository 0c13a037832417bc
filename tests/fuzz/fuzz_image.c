/* The first byte chooses what the rest is: an image file, base64, or changes to a sample file, of
 * three bytes each. A fuzzer would take long to find a valid file by itself. */
#include <stdlib.h>

#include "base/memory.h"
#include "image/source.h"
#include "support/images.h"

enum {
    CHANGE_BYTES = 3
};

static void check_copy(const void *data, size_t size, const uint8_t *changes, size_t change_count)
{
    uint8_t *copy = memory_new(size, 1); /* with nothing after it to hide a read past the end */
    memcpy(copy, data, size);
    for (size_t i = 0; i < change_count; i++, changes += CHANGE_BYTES) {
        copy[(changes[0] | changes[1] << 8) % size] = changes[2];
    }
    mend_png_checksums(copy, size);
    check_image_file((ImageFile){.data = copy, .size = size});
    free(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static Buffer samples[SAMPLE_IMAGES];
    if (size == 0) {
        return 0;
    }
    int choice = data[0] % (SAMPLE_IMAGES + 2);
    if (choice < SAMPLE_IMAGES) {
        Buffer *sample = &samples[choice];
        if (sample->size == 0) {
            write_sample_image(choice, sample);
        }
        check_copy(sample->data, sample->size, data + 1, (size - 1) / CHANGE_BYTES);
    } else if (choice == SAMPLE_IMAGES) {
        check_copy(data + 1, size - 1, NULL, 0);
    } else {
        const char *text = (const char *)data + 1;
        Buffer bytes = {0};
        Error error;
        if (image_is_data_url(text, size - 1)) {
            image_read_data_url(text, size - 1, &bytes, &error);
        } else {
            image_read_base64(text, size - 1, &bytes, &error);
        }
        buffer_free(&bytes);
    }
    return 0;
}
