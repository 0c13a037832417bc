#include "base/memory.h"

#include <malloc.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    KEPT_BYTES = 4 * 1024 * 1024,
    LARGE_BLOCK_BYTES = 64 * 1024,
};

void *memory_new(size_t count, size_t size)
{
    void *block = calloc(MAX(count, 1), MAX(size, 1));
    assert(block && "out of memory");
    return block;
}

void *memory_resize(void *block, size_t count, size_t size)
{
    void *resized = reallocarray(block, MAX(count, 1), MAX(size, 1));
    assert(resized && "out of memory");
    return resized;
}

void *memory_copy(const void *data, size_t size)
{
    char *copy = memory_resize(NULL, size + 1, 1);
    if (size > 0) {
        memcpy(copy, data, size);
    }
    copy[size] = '\0';
    return copy;
}

void *memory_grow(void *items, size_t *capacity, size_t needed, size_t size)
{
    if (items && needed <= *capacity) {
        return items;
    }
    *capacity = MAX(needed, 2 * *capacity + 8);
    return memory_resize(items, *capacity, size);
}

void memory_give_back(void)
{
#ifdef __GLIBC__
    /* malloc_trim() leaves out the end of a thread's heap. Only freeing a large block shortens
     * that, and only past a threshold that would grow to 64 MiB. Fixing it fixes the other one too.
     */
    mallopt(M_TRIM_THRESHOLD, KEPT_BYTES);
    mallopt(M_MMAP_THRESHOLD, KEPT_BYTES / 2);
    malloc_trim(0);
    void *volatile block = malloc(LARGE_BLOCK_BYTES);
    free(block);
#endif
}

char *string_copy(const char *text)
{
    return text ? memory_copy(text, strlen(text)) : NULL;
}

char *string_format(const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    assert(length >= 0 && "out of memory");
    return text;
}
