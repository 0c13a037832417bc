/* Damaged image files and base64. tests/test_image_files.py holds sound ones to Pillow. */
#include <openssl/evp.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "image/formats.h"
#include "image/source.h"
#include "support/images.h"
#include "support/testing.h"

enum {
    DAMAGED_COPIES = 400
};

/* With nothing after it, so that a sanitizer sees a read past the end. */
static uint8_t *copy_exactly(const void *data, size_t size)
{
    return memcpy(memory_new(size, 1), data, size);
}

static void probing_finds_every_truncation(void **state)
{
    (void)state;
    for (int sample = 0; sample < SAMPLE_IMAGES; sample++) {
        Buffer file = {0};
        write_sample_image(sample, &file);
        assert_true(check_image_file((ImageFile){(uint8_t *)file.data, file.size}));
        for (size_t size = 0; size < file.size; size++) {
            uint8_t *copy = copy_exactly(file.data, size);
            ImageInfo info;
            Error error;
            assert_false(image_probe((ImageFile){copy, size}, &info, &error));
            assert_int_equal(error.kind, ERROR_INVALID);
            free(copy);
        }
        buffer_free(&file);
    }
}

static void flipped_bits_give_an_image_or_an_error(void **state)
{
    (void)state;
    Random random = {.seed = 1};
    for (int sample = 0; sample < SAMPLE_IMAGES; sample++) {
        Buffer file = {0};
        write_sample_image(sample, &file);
        int decoded = 0;
        for (int i = 0; i < DAMAGED_COPIES; i++) {
            uint8_t *copy = copy_exactly(file.data, file.size);
            size_t reach = i % 2 ? file.size : MIN(file.size, 256); /* headers matter most */
            for (int flips = 1 + i % 3; flips > 0; flips--) {
                copy[random_below(&random, reach)] ^= 1 << random_below(&random, 8);
            }
            mend_png_checksums(copy, file.size);
            decoded += check_image_file((ImageFile){copy, file.size});
            free(copy);
        }
        assert_in_range(decoded, 1, DAMAGED_COPIES - 1);
        buffer_free(&file);
    }
}

static void metadata_is_read_within_its_bounds(void **state)
{
    (void)state;
    static const char exif[] = "II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x07\0\0";
    static const char xmp[] = "<tiff:Orientation>3";
    for (size_t size = 0; size <= sizeof exif; size++) {
        uint8_t *copy = copy_exactly(exif, size);
        assert_int_equal(exif_orientation(copy, size), size == sizeof exif ? 7 : 0);
        free(copy);
    }
    for (size_t size = 0; size <= strlen(xmp); size++) {
        uint8_t *copy = copy_exactly(xmp, size);
        assert_int_equal(xmp_orientation(copy, size), size == strlen(xmp) ? 3 : 0);
        free(copy);
    }
}

static void base64_survives_any_spelling(void **state)
{
    (void)state;
    Random random = {.seed = 2};
    for (int round = 0; round < 2000; round++) {
        uint8_t bytes[48];
        uint8_t plain[65];
        int size = (int)random_below(&random, sizeof bytes + 1);
        for (int i = 0; i < size; i++) {
            bytes[i] = (uint8_t)random_next(&random);
        }
        int length = EVP_EncodeBlock(plain, bytes, size);
        Buffer text = {0};
        for (int i = 0; i < length && (round % 2 || plain[i] != '='); i++) {
            static const char *const spellings[] = {"%%%02X", "\r\n%c", "%c "};
            size_t spelling = random_below(&random, 20);
            buffer_printf(&text, spelling < 3 ? spellings[spelling] : "%c", plain[i]);
        }
        char *exact = (char *)copy_exactly(buffer_text(&text), text.size);
        Buffer decoded = {0};
        Error error;
        assert_ok(image_read_base64(exact, text.size, &decoded, &error), error);
        assert_int_equal(decoded.size, size);
        assert_memory_equal(decoded.data, bytes, size);
        free(exact);
        buffer_free(&decoded);
        buffer_free(&text);
    }
}

static Digest key_of(int number)
{
    return digest_extend((Digest){0}, &number, sizeof number);
}

static void sound_images_keep_what_is_in_use(void **state)
{
    (void)state;
    SoundImages *set = sound_images_new();
    Digest used = key_of(-1);
    Digest idle = key_of(-2);
    sound_images_add(set, &used);
    sound_images_add(set, &idle);
    for (int i = 0; i < 200000; i++) {
        Digest key = key_of(i);
        assert_false(sound_images_contain(set, &key));
        sound_images_add(set, &key);
        assert_true(sound_images_contain(set, &key));
        assert_true(sound_images_contain(set, &used));
    }
    assert_false(sound_images_contain(set, &idle));
    used.bytes[31] ^= 1;
    assert_false(sound_images_contain(set, &used));
    sound_images_free(set);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(probing_finds_every_truncation),
        cmocka_unit_test(flipped_bits_give_an_image_or_an_error),
        cmocka_unit_test(metadata_is_read_within_its_bounds),
        cmocka_unit_test(base64_survives_any_spelling),
        cmocka_unit_test(sound_images_keep_what_is_in_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
