#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

bool file_exists(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

bool folder_exists(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool paths_are_same(const char *left, const char *right)
{
    struct stat one;
    struct stat other;
    return stat(left, &one) == 0 && stat(right, &other) == 0 && one.st_dev == other.st_dev &&
           one.st_ino == other.st_ino;
}

const char *file_temporary_folder(void)
{
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/var/tmp";
}

static bool starts_with(const char *bytes, size_t size, const char *mark)
{
    return size >= strlen(mark) && memcmp(bytes, mark, strlen(mark)) == 0;
}

static bool read_text(FILE *file, const char *path, size_t limit, Buffer *text, Error *error)
{
    char chunk[64 * 1024];
    size_t size = fread(chunk, 1, sizeof chunk, file);
    if (starts_with(chunk, size, "\xFF\xFE") || starts_with(chunk, size, "\xFE\xFF")) {
        return error_set(error, ERROR_INVALID, "%s is saved as UTF-16: save it as UTF-8", path);
    }
    size_t skip = starts_with(chunk, size, "\xEF\xBB\xBF") ? 3 : 0;
    for (size_t total = size; size > 0; total += size) {
        if (total > limit) {
            return error_set(error, ERROR_INVALID, "%s is over the limit of %zu bytes", path,
                             limit);
        }
        buffer_append(text, chunk + skip, size - skip);
        skip = 0;
        size = fread(chunk, 1, sizeof chunk, file);
    }
    return !ferror(file) || error_errno(error, "cannot read %s", path);
}

bool file_read_text(const char *path, size_t limit, Buffer *text, Error *error)
{
    FILE *file = fopen(path, "rbe");
    if (!file) {
        return error_errno(error, "cannot open %s", path);
    }
    bool ok = read_text(file, path, limit, text, error);
    fclose(file);
    return ok;
}
