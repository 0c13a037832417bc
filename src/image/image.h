/* From the bytes of a PNG, JPEG or WebP file to the patches that a vision tower reads.
 *
 *   image_plan()       the key and the grid of tokens, without decoding
 *   image_cut()        decodes, resizes and cuts into 8-bit patches, for an image that is needed
 *   image_normalize()  any run of those patches as the tower's input
 *
 * Any thread may call these. ERROR_INVALID means that the image is at fault. */
#pragma once

#include "base/digest.h"
#include "base/json.h"

enum {
    IMAGE_MAX_BYTES = 64 * 1024 * 1024,
    IMAGE_MAX_PIXELS = 64 * 1024 * 1024,
    IMAGE_MAX_SIDE = 65500, /* libjpeg's own */
    IMAGE_MAX_SCANS = 100,  /* of a progressive JPEG, each of which passes over the whole image */
    IMAGE_CHANNELS = 3,
};

/* Borrowed. */
typedef struct {
    const uint8_t *data;
    size_t size;
} ImageFile;

typedef enum {
    IMAGE_PNG,
    IMAGE_JPEG,
    IMAGE_WEBP,
} ImageFormat;

typedef struct {
    ImageFormat format;
    int width; /* once it is upright */
    int height;
    int orientation; /* EXIF's, from 1 to 8 */
} ImageInfo;

/* Whether its first bytes are those of a format that we know and do not read, such as GIF. */
bool image_is_of_other_format(ImageFile file);

/* Walks the file's structure and decodes nothing. It refuses another format, a huge image, a file
 * that is cut short anywhere, and a PNG with a wrong checksum. */
bool image_probe(ImageFile file, ImageInfo *info, Error *error);

typedef struct {
    int width;
    int height;
    uint8_t *bytes; /* [height][width][red, green, blue]; release with free() */
} Pixels;

/* The first frame, upright, on a white background. */
bool image_decode(ImageFile file, Pixels *pixels, Error *error);

/* How an image comes to fill whole tokens. */
typedef enum {
    IMAGE_FIT_STRETCH, /* Qwen: each side is stretched to the nearest multiple */
    IMAGE_FIT_PAD,     /* GLM: the shape is kept, with black to the right and below */
} ImageFit;

/* A model's image processor. */
typedef struct {
    ImageFit fit;
    int patch_size;             /* a patch's side, in pixels */
    int merge_size;             /* a token's side, in patches */
    int frames;                 /* a patch holds this many copies of a still image */
    int side_multiple;          /* of the result's sides, in pixels: a whole number of tokens */
    int min_pixels;             /* of the result */
    int max_pixels;             /* a caller may lower this, as far as min_pixels */
    float mean[IMAGE_CHANNELS]; /* a value is (byte - mean) / deviation */
    float deviation[IMAGE_CHANNELS];
} ImageSettings;

/* From the folder's processor_config.json or else preprocessor_config.json. ERROR_NOT_FOUND if
 * neither describes an image processor. */
bool image_settings_read(const char *folder, ImageSettings *settings, Error *error);

/* From the object that describes the image processor. */
bool image_settings_parse(const Json *json, ImageSettings *settings, Error *error);

typedef struct {
    Digest key; /* of the settings and the whole file */
    int rows;   /* of patches; both are multiples of merge_size */
    int columns;
    int tokens; /* rows * columns / merge_size^2 */
} ImagePlan;

bool image_plan(const ImageSettings *settings, ImageFile file, ImagePlan *plan, Error *error);

/* The plan's patches, or NULL; release with free(). Tokens run row by row, and so do the patches
 * within a token, so a run of tokens is a run of bytes:
 *
 *   [tokens][merge_size][merge_size][channel][patch_size][patch_size] */
uint8_t *image_cut(const ImageSettings *settings, ImageFile file, Error *error);

static inline size_t image_patch_bytes(const ImageSettings *settings)
{
    return (size_t)IMAGE_CHANNELS * settings->patch_size * settings->patch_size;
}

/* Writes [count][channel][frames][patch_size][patch_size], which are rows of transformers'
 * `pixel_values`. `patches` may point at any patch. */
void image_normalize(const ImageSettings *settings, const uint8_t *patches, size_t count,
                     float *values);

/* The keys of images that are known to decode. Only decoding finds all damage, and a server must
 * find it before it starts to answer. So it cuts an image that is not in this set at once, and adds
 * it. One that is in the set can wait until its patches are needed, which may be never. The set has
 * a fixed size and forgets the keys that were used longest ago. Threads may share it. */
typedef struct SoundImages SoundImages;

SoundImages *sound_images_new(void);
void sound_images_free(SoundImages *set);
bool sound_images_contain(SoundImages *set, const Digest *key);
void sound_images_add(SoundImages *set, const Digest *key);
