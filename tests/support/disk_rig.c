#include "support/disk_rig.h"

#include <glob.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "kernels/arithmetic.h"
#include "support/scratch.h"

enum {
    PATIENCE_SECONDS = 20,
};

static void keep_line(void *context, LogLevel level, const char *text)
{
    (void)level;
    DiskRig *rig = context;
    pthread_mutex_lock(&rig->lock);
    buffer_printf(&rig->logged, "%s\n", text);
    pthread_mutex_unlock(&rig->lock);
}

DiskRig *rig_create(void)
{
    DiskRig *rig = memory_new(1, sizeof *rig);
    rig->folder = scratch_create();
    rig->inner = string_format("%s/nybble-cache-v1", rig->folder);
    rig->options = (DiskOptions){
        .folder = rig->folder,
        .identity = {{1}},
        .arithmetic = ARITHMETIC_VERSION,
        .page_bytes = RIG_PAGE_BYTES,
        .snapshot_bytes = RIG_SNAPSHOT_BYTES,
        .log = {.line = keep_line, .context = rig},
    };
    pthread_mutex_init(&rig->lock, NULL);
    return rig;
}

void rig_destroy(DiskRig *rig)
{
    scratch_destroy(rig->folder);
    free(rig->inner);
    pthread_mutex_destroy(&rig->lock);
    buffer_free(&rig->logged);
    free(rig);
}

Disk *rig_open(const DiskRig *rig)
{
    Error error;
    Disk *disk = disk_open(&rig->options, &error);
    assert(disk);
    return disk;
}

/* A sixteenth is for notes. */
void rig_limit_blocks(DiskRig *rig, int blocks)
{
    rig->options.max_bytes = (size_t)blocks * RIG_FILE_BYTES * 16 / 15 + 16;
}

int rig_times_logged(DiskRig *rig, const char *text)
{
    int count = 0;
    pthread_mutex_lock(&rig->lock);
    for (const char *at = buffer_text(&rig->logged); (at = strstr(at, text)); at++) {
        count++;
    }
    pthread_mutex_unlock(&rig->lock);
    return count;
}

/* ---- Checkpoints ---- */

static void tell(const DiskRig *rig, Story story, int32_t *tokens, Chain *chain)
{
    for (int i = 0; i < RIG_MAX_ROWS; i++) {
        tokens[i] = (int32_t)(random_at(i < story.fork ? 0 : story.seed, i) % 50000);
    }
    chain_init(chain, tokens, story.prompt ? story.prompt : RIG_MAX_ROWS, RIG_MAX_ROWS);
    chain_seed(chain, rig->options.identity, NULL);
    chain_key_pages(chain, RIG_MAX_PAGES);
}

/* Each has its exact size, so that a sanitizer sees an overrun. A NULL ends the list. */
static void **make_blocks(const DiskRig *rig, const Manifest *manifest, size_t **sizes)
{
    size_t page_bytes = rig->options.page_bytes;
    int pages = manifest_page_count(manifest);
    int count = pages + (int)DIVIDE_UP(rig->options.snapshot_bytes, page_bytes);
    void **blocks = memory_new(count + 1, sizeof *blocks);
    *sizes = memory_new(count, sizeof **sizes);
    for (int i = 0; i < count; i++) {
        size_t left =
            i < pages ? page_bytes : rig->options.snapshot_bytes - (i - pages) * page_bytes;
        size_t size = MIN(left, page_bytes);
        const PageName *page = &manifest->pages[MIN(i, pages - 1)];
        Digest pattern = digest_extend((Digest){{i}}, page, sizeof *page);
        uint8_t *bytes = memory_new(size, 1);
        for (size_t k = 0; k < size; k++) {
            bytes[k] = pattern.bytes[k % sizeof pattern.bytes];
        }
        blocks[i] = bytes;
        (*sizes)[i] = size;
    }
    return blocks;
}

static void free_blocks(void **blocks, size_t *sizes)
{
    for (void **block = blocks; *block; block++) {
        free(*block);
    }
    free(blocks);
    free(sizes);
}

bool rig_write(const DiskRig *rig, Disk *disk, Story story, int rows, CheckpointLabel label)
{
    int32_t tokens[RIG_MAX_ROWS];
    Chain chain;
    tell(rig, story, tokens, &chain);
    PageName pages[RIG_MAX_PAGES];
    Manifest manifest = {rows, label, pages};
    for (int i = 0; i < manifest_page_count(&manifest); i++) {
        int end = manifest_page_end(&manifest, i);
        pages[i] = (PageName){chain_key(&chain, end), chain_last_types(&chain, end)};
    }
    chain_free(&chain);

    size_t *sizes = NULL;
    void **blocks = make_blocks(rig, &manifest, &sizes);
    bool ok = disk_write(disk, &manifest, blocks);
    free_blocks(blocks, sizes);
    return ok;
}

int rig_find(const DiskRig *rig, Disk *disk, Story story, CacheQuery query, Found *found)
{
    int32_t tokens[RIG_MAX_ROWS];
    Chain chain;
    tell(rig, story, tokens, &chain);
    query.chain = &chain;
    found->manifest = (Manifest){.pages = found->pages};
    if (!disk_find(disk, &query, &found->manifest)) {
        found->manifest.rows = 0;
    }
    chain_free(&chain);
    return found->manifest.rows;
}

int rig_read(const DiskRig *rig, Disk *disk, const Manifest *manifest)
{
    size_t *sizes = NULL;
    void **expected = make_blocks(rig, manifest, &sizes);
    free(sizes);
    void **blocks = make_blocks(rig, manifest, &sizes);
    for (int i = 0; blocks[i]; i++) {
        memset(blocks[i], 0, sizes[i]);
    }
    int result = disk_read(disk, manifest, blocks) ? manifest->rows : RIG_UNREADABLE;
    for (int i = 0; result > 0 && blocks[i]; i++) {
        result = memcmp(blocks[i], expected[i], sizes[i]) == 0 ? result : RIG_WRONG;
    }
    free_blocks(expected, NULL);
    free_blocks(blocks, sizes);
    return result;
}

int rig_restore(const DiskRig *rig, Disk *disk, Story story)
{
    Found found;
    story.prompt = 0;
    int rows = rig_find(rig, disk, story, (CacheQuery){.rows = RIG_MAX_ROWS - 1}, &found);
    return rows > 0 ? rig_read(rig, disk, &found.manifest) : 0;
}

/* ---- The folder ---- */

Files rig_files(const DiskRig *rig, const char *pattern)
{
    char *whole = string_format("%s/%s", rig->inner, pattern);
    glob_t matches = {0};
    glob(whole, 0, NULL, &matches);
    Files files = {memory_new(matches.gl_pathc + 1, sizeof *files.paths), matches.gl_pathc};
    for (size_t i = 0; i < files.count; i++) {
        files.paths[i] = string_copy(matches.gl_pathv[i]);
    }
    globfree(&matches);
    free(whole);
    return files;
}

void files_free(Files *files)
{
    for (size_t i = 0; i < files->count; i++) {
        free(files->paths[i]);
    }
    free(files->paths);
}

size_t rig_count(const DiskRig *rig, const char *pattern)
{
    Files files = rig_files(rig, pattern);
    files_free(&files);
    return files.count;
}

bool rig_count_becomes(const DiskRig *rig, const char *pattern, size_t count)
{
    double deadline = clock_seconds() + PATIENCE_SECONDS;
    while (rig_count(rig, pattern) != count) {
        if (clock_seconds() > deadline) {
            return false;
        }
        usleep(2000);
    }
    return true;
}

static int keep_number(void *number, int count, char **columns, char **names)
{
    (void)names;
    *(int64_t *)number = count > 0 && columns[0] ? strtoll(columns[0], NULL, 10) : 0;
    return 0;
}

int64_t rig_sql(const DiskRig *rig, const char *database, const char *sql)
{
    char *path = string_format("%s/%s", rig->inner, database);
    sqlite3 *sqlite = NULL;
    sqlite3_open(path, &sqlite);
    sqlite3_busy_timeout(sqlite, PATIENCE_SECONDS * 1000);
    sqlite3_exec(sqlite, "PRAGMA synchronous = OFF", NULL, NULL, NULL);
    int64_t number = 0;
    int result = sqlite3_exec(sqlite, sql, keep_number, &number, NULL);
    assert(result == SQLITE_OK);
    sqlite3_close(sqlite);
    free(path);
    return number;
}
