/* The cached pages of logs, as a tree: a page's parent holds the 64 positions before it. They are
 * found by the digest of their tokens, which pages with other row types may have too. */
#pragma once

#include <sys/queue.h>

#include "cache/manifest.h"

typedef TAILQ_HEAD(EvictionQueue, CachedPage) EvictionQueue;

typedef struct CachedPage {
    CacheKey key;
    RowTypes types;
    /* The position after its last row, or 0 if the page is not in the tree. Only a response's last
     * page can be partial, and then it has no children. */
    int end;
    int child_count;
    uint64_t partial_children; /* bit i is set if a child with i rows has been added */
    struct CachedPage *parent;
    struct CachedPage *next_in_bucket;

    /* For cache.c: the checkpoint that ends here. */
    CheckpointLabel label;
    int32_t first_part;   /* of its snapshot */
    EvictionQueue *queue; /* or NULL */
    TAILQ_ENTRY(CachedPage) link;
    int pins;             /* it is not evicted while it has any */
    bool is_unsent;       /* the next tier should get it */
    bool write_failed;    /* at the last try */
    uint64_t taken_in_at; /* for spill.c */
    TAILQ_ENTRY(CachedPage) unsent_link;
} CachedPage;

typedef struct {
    CachedPage root;   /* the parent of first pages */
    CachedPage *pages; /* by their numbers in the pool */
    CachedPage **buckets;
    int bucket_count;
} Tree;

void tree_init(Tree *tree, int page_count);
void tree_free(Tree *tree);

static inline int32_t tree_page_number(const Tree *tree, const CachedPage *page)
{
    return (int32_t)(page - tree->pages);
}

/* Enters a page whose last row lies before `rows`. */
CachedPage *tree_add(Tree *tree, int32_t number, CachedPage *parent, const PageName *name,
                     int rows);

/* It has no children. */
void tree_remove(Tree *tree, CachedPage *page);

/* The pages with these tokens: the first if `after` is NULL. NULL after the last. */
CachedPage *tree_next(const Tree *tree, const Digest *tokens, const CachedPage *after);

/* The page with these tokens and row types, or NULL. */
CachedPage *tree_find(const Tree *tree, const CacheKey *key);
