/* Allocation for sizes that a limit already bounds. These never return NULL: a process that cannot
 * get a small block cannot report an error either, so they abort. Weights and pools come from the
 * device, which does report. Release everything here with free(). */
#pragma once

#include "base/common.h"

/* Zeroed. */
void *memory_new(size_t count, size_t size) __attribute__((malloc, returns_nonnull));

void *memory_resize(void *block, size_t count, size_t size) __attribute__((returns_nonnull));

/* A copy with a NUL after it. */
void *memory_copy(const void *data, size_t size) __attribute__((malloc, returns_nonnull));

/* Returns `items` with room for `needed` of them, doubling `*capacity` as required. */
void *memory_grow(void *items, size_t *capacity, size_t needed, size_t size);

/* Returns freed memory to the system. The allocator keeps it otherwise, for each thread apart. */
void memory_give_back(void);

/* NULL stays NULL. */
char *string_copy(const char *text);

char *string_format(const char *format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));
