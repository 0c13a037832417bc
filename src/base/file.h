/* Small files, read whole. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

/* True for a regular file, or a link to one. */
bool file_exists(const char *path);

bool folder_exists(const char *path);

/* True if both exist, and lead to the same file or folder. */
bool paths_are_same(const char *left, const char *right);

/* For large temporary files: TMPDIR, or else /var/tmp, since /tmp is often in RAM. */
const char *file_temporary_folder(void);

/* Appends a text file to `text`, without the byte-order mark that some editors put first.
 * Refuses a file of more than `limit` bytes, and one saved as UTF-16. */
bool file_read_text(const char *path, size_t limit, Buffer *text, Error *error);
