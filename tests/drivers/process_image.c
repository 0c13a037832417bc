/* process_image decode FILE             the size, and then the pixels
 * process_image plan FOLDER FILE        the grid of patches, the tokens and the key
 * process_image cut FOLDER FILE         the same, and then the normalized patches
 * process_image time FOLDER FILE        the least CPU milliseconds of each stage
 * process_image data FILE               the bytes of the data URL in the file
 * process_image fetch URL SECONDS BYTES CANCEL_AFTER HOST...
 *
 * Numbers come in one line of text, and bytes after it. An error goes to stderr. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "image/image.h"
#include "image/source.h"

enum {
    PATCHES_AT_ONCE = 7, /* so that runs begin inside tokens */
    TIMED_RUNS = 10,
};

static Error error;

static void require(bool ok)
{
    if (!ok) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static ImageFile read_file(const char *path)
{
    static Buffer contents;
    FILE *file = fopen(path, "rb");
    assert(file);
    char block[65536];
    for (size_t size; (size = fread(block, 1, sizeof block, file)) > 0;) {
        buffer_append(&contents, block, size);
    }
    fclose(file);
    return (ImageFile){.data = (const uint8_t *)buffer_text(&contents), .size = contents.size};
}

static void print_pixels(ImageFile file)
{
    ImageInfo info;
    Pixels pixels;
    require(image_probe(file, &info, &error));
    require(image_decode(file, &pixels, &error));
    assert(info.width == pixels.width && info.height == pixels.height);
    printf("%d %d\n", info.height, info.width);
    fwrite(pixels.bytes, IMAGE_CHANNELS, (size_t)pixels.width * pixels.height, stdout);
    free(pixels.bytes);
}

static void print_plan(const ImagePlan *plan)
{
    printf("%d %d %d ", plan->rows, plan->columns, plan->tokens);
    for (size_t i = 0; i < sizeof plan->key.bytes; i++) {
        printf("%02x", plan->key.bytes[i]);
    }
    printf("\n");
}

/* `out` may be NULL. */
static void normalize(const ImageSettings *settings, const ImagePlan *plan, const uint8_t *patches,
                      FILE *out)
{
    size_t bytes = image_patch_bytes(settings);
    size_t total = (size_t)plan->rows * plan->columns;
    float *values = memory_new(PATCHES_AT_ONCE * bytes * settings->frames, sizeof *values);
    for (size_t first = 0; first < total; first += PATCHES_AT_ONCE) {
        size_t count = MIN(PATCHES_AT_ONCE, total - first);
        image_normalize(settings, patches + first * bytes, count, values);
        if (out) {
            fwrite(values, sizeof *values, count * bytes * settings->frames, out);
        }
    }
    free(values);
}

static double cpu_seconds(void)
{
    return (double)clock() / CLOCKS_PER_SEC;
}

static void keep_least(double *least, double *since)
{
    double now = cpu_seconds();
    *least = MIN(*least, 1000 * (now - *since));
    *since = now;
}

static void print_times(const ImageSettings *settings, ImageFile file)
{
    double least[] = {1e9, 1e9, 1e9, 1e9};
    for (int run = 0; run < TIMED_RUNS; run++) {
        ImagePlan plan;
        Pixels pixels;
        double since = cpu_seconds();
        require(image_plan(settings, file, &plan, &error));
        keep_least(&least[0], &since);
        require(image_decode(file, &pixels, &error));
        free(pixels.bytes);
        keep_least(&least[1], &since);
        uint8_t *patches = image_cut(settings, file, &error);
        require(patches);
        keep_least(&least[2], &since);
        normalize(settings, &plan, patches, NULL);
        keep_least(&least[3], &since);
        free(patches);
    }
    printf("plan %.1f, decode %.1f, cut with decoding %.1f, normalize %.1f\n", least[0], least[1],
           least[2], least[3]);
}

static void process(const char *command, const char *folder, ImageFile file)
{
    ImageSettings settings;
    ImagePlan plan;
    require(image_settings_read(folder, &settings, &error));
    require(image_plan(&settings, file, &plan, &error));
    print_plan(&plan);
    if (strcmp(command, "cut") == 0) {
        uint8_t *patches = image_cut(&settings, file, &error);
        require(patches);
        normalize(&settings, &plan, patches, stdout);
        free(patches);
    } else if (strcmp(command, "time") == 0) {
        print_times(&settings, file);
    }
}

static atomic_bool cancelled;

static void *cancel_later(void *seconds)
{
    usleep((useconds_t)(1e6 * strtod(seconds, NULL)));
    atomic_store(&cancelled, true);
    return NULL;
}

static void fetch(int count, char **arguments, Buffer *bytes)
{
    assert(count >= 4);
    FetchRules rules = {
        .seconds = strtod(arguments[1], NULL),
        .max_bytes = strtoul(arguments[2], NULL, 10),
        .hosts = (const char *const *)arguments + 4,
        .host_count = count - 4,
    };
    ImageFetcher *fetcher = image_fetcher_open(&rules, &error);
    require(fetcher);
    pthread_t thread;
    pthread_create(&thread, NULL, cancel_later, arguments[3]);
    pthread_detach(thread);
    bool ok = image_fetch(fetcher, arguments[0], strlen(arguments[0]), &cancelled, bytes, &error);
    image_fetcher_close(fetcher);
    require(ok);
}

int main(int count, char **arguments)
{
    assert(count >= 3);
    const char *command = arguments[1];
    Buffer bytes = {0};
    if (strcmp(command, "decode") == 0) {
        print_pixels(read_file(arguments[2]));
    } else if (strcmp(command, "data") == 0) {
        ImageFile url = read_file(arguments[2]);
        require(image_read_data_url((const char *)url.data, url.size, &bytes, &error));
    } else if (strcmp(command, "fetch") == 0) {
        fetch(count - 2, arguments + 2, &bytes);
    } else {
        assert(count == 4);
        process(command, arguments[2], read_file(arguments[3]));
    }
    fwrite(buffer_text(&bytes), 1, bytes.size, stdout);
    buffer_free(&bytes);
    return 0;
}
