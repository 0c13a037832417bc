/* What the two halves of the attention op share: attention.c stores a step's rows and hands out
 * tasks, and attend.c takes a task's queries through what they read. */
#pragma once

#include "kernels/cpu/head_page.h"
#include "kernels/cpu/indexer.h"

/* Rows of one sequence that lie in one page. */
typedef struct {
    int first_row;
    int row_count;
} Block;

/* The softmax of one query over the pages so far. */
typedef struct {
    float largest;
    float total;
} Running;

/* One thread's. Queries are ordered [row][head]. */
typedef struct {
    float *queries; /* [query][stride] */
    float *outputs; /* [query][stride], not yet divided by the total */
    float *scores;  /* [query][PAGE_TOKENS] */
    Running *running;
} Queries;

typedef struct {
    CpuDevice *cpu;
    const AttentionOp *op;
    Format format;       /* of the cache */
    CacheScales reading; /* multiply what multiply_float() reads of it */
    int group;           /* query heads for each KV head */
    int stride;          /* the wider of a key and a value, in whole panels */
    int most_queries;
    Block *blocks;
    int block_count;
    int heads_per_task;  /* divides the group */
    float *turns;        /* [row][rope.width]: the cosines, then the sines */
    Queries all_queries; /* of all threads, one after another */
    bool sparse;
    Indexing indexing;
    History window; /* of positions as they are stored: [kv head][key, value] */
    Pooling pooling;
    char *gathered;       /* one KV head's page for each thread */
    const Teamwork *team; /* NULL unless the cache is spread */
} Attention;

/* The queries of a block's rows, for some heads of one KV head. */
typedef struct {
    const Attention *attention;
    Block block;
    Queries queries;
    HeadCache cache;
    char *room; /* for a page that must be gathered */
} Task;

static inline int row_position(const Attention *attention, int row)
{
    return step_rows(attention->cpu->host.step)[row].position;
}

static inline Queries queries_from(const Attention *attention, Queries queries, size_t first)
{
    return (Queries){
        .queries = queries.queries + first * attention->stride,
        .outputs = queries.outputs + first * attention->stride,
        .scores = queries.scores + first * PAGE_TOKENS,
        .running = queries.running + first,
    };
}

char *pooled_row(const Attention *attention, const int32_t *pages, int group);

/* Adds all that the task's rows read to their running softmaxes. */
void attend(const Task *task);
