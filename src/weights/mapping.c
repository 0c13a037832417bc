#include "weights/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* A multiple of every page size, and as much as Linux maps around a page that faults. */
    WINDOW_BYTES = 64 * 1024,
};

static bool map_file(int file, const char *path, int flags, Mapping *mapping, Error *error)
{
    struct stat status;
    if (fstat(file, &status) != 0) {
        return error_errno(error, "cannot read %s", path);
    }
    if (!S_ISREG(status.st_mode)) {
        return error_set(error, ERROR_INVALID, "%s is not a regular file", path);
    }
    if (status.st_size == 0) {
        return true;
    }
    void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, flags, file, 0);
    if (bytes == MAP_FAILED) {
        return error_errno(error, "cannot map %s into memory", path);
    }
    *mapping = (Mapping){
        .bytes = bytes,
        .size = (size_t)status.st_size,
        .inode = status.st_ino,
        .modified = status.st_mtim,
        .changed = status.st_ctim,
    };
    return true;
}

static bool map_path(const char *path, int flags, Mapping *mapping, Error *error)
{
    *mapping = (Mapping){0};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not block us */
    if (file < 0) {
        return error_errno(error, "cannot open %s", path);
    }
    bool ok = map_file(file, path, flags, mapping, error);
    close(file);
    return ok;
}

bool mapping_open(const char *path, Mapping *mapping, Error *error)
{
    return map_path(path, MAP_PRIVATE, mapping, error);
}

void mapping_close(Mapping *mapping)
{
    if (mapping->bytes) {
        munmap((void *)mapping->bytes, mapping->size);
    }
    *mapping = (Mapping){0};
}

bool mapping_open_for_lookups(const char *path, const Mapping *original, Mapping *mapping,
                              Error *error)
{
    /* Some network file systems allow only private mappings, which serve as well for reading. */
    if (!map_path(path, MAP_SHARED, mapping, error) && !mapping_open(path, mapping, error)) {
        return false;
    }
    if (mapping->size != original->size || mapping->inode != original->inode) {
        return error_set(error, ERROR_INVALID, "%s was replaced while it was being loaded", path);
    }
    /* This stops the reading ahead. A fault still maps those neighbours that are in memory. */
    (void)madvise((void *)mapping->bytes, mapping->size, MADV_RANDOM);
    return true;
}

void mapping_request(const uint8_t *start, size_t size)
{
    size_t before = (uintptr_t)start % (size_t)getpagesize();
    (void)madvise((void *)(start - before), before + size, MADV_WILLNEED);
}

bool mapping_holds(const Mapping *mapping, const void *address)
{
    return (uintptr_t)address - (uintptr_t)mapping->bytes < mapping->size;
}

/* Advises on the whole windows that a range touches, as far as they lie inside the mapping. */
static int advise(const Mapping *mapping, const uint8_t *start, size_t size, int advice)
{
    size_t offset = (size_t)(start - mapping->bytes);
    assert(offset <= mapping->size && size <= mapping->size - offset);
    size_t before = MIN((uintptr_t)start % WINDOW_BYTES, offset);
    size_t after = MIN(-(uintptr_t)(start + size) % WINDOW_BYTES, mapping->size - offset - size);
    return madvise((void *)(start - before), before + size + after, advice);
}

bool mapping_fetch(const Mapping *mapping, const void *start, size_t size)
{
    advise(mapping, start, size, MADV_WILLNEED);
    if (advise(mapping, start, size, MADV_POPULATE_READ) == 0 || errno != EFAULT) {
        return true; /* where that is refused, as before Linux 5.14, pages come in when touched */
    }
    errno = EIO;
    return false;
}

void mapping_release(const Mapping *mapping, const void *start, size_t size)
{
    advise(mapping, start, size, MADV_DONTNEED);
}
