/* Histograms, and the writing of Prometheus's text format. */
#pragma once

#include "base/buffer.h"

#define PROMETHEUS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

enum {
    HISTOGRAM_MAX_BOUNDS = 31,
};

/* Rising, and ended by a 0. */
typedef double Bounds[HISTOGRAM_MAX_BOUNDS + 1];

/* A zeroed one is empty. It is always used with the same bounds. */
typedef struct {
    uint64_t counts[HISTOGRAM_MAX_BOUNDS + 1]; /* above the bound before, and up to this one */
    double sum;
} Histogram;

void histogram_observe(Histogram *histogram, const Bounds bounds, double value);

/* Appends `name="value"` to a list of labels. The value may hold any bytes. */
void labels_add(Buffer *labels, const char *name, const char *value);

/* A metric's samples, which must lie together. */
typedef struct {
    const char *name;
    Buffer text;
} Family;

/* A zeroed one is empty. */
typedef struct {
    const char *labels; /* of the samples that follow; may be empty */
    Family *families;
    size_t family_count;
    size_t family_capacity;
    Family *current;
} Exposition;

/* `type` is "counter", "gauge" or "untyped". Its samples follow. It may come again, for more. */
void expose_metric(Exposition *out, const char *name, const char *type, const char *help);

/* With one more label, unless that is NULL. */
void expose_sample(Exposition *out, const char *label, const char *label_value, double value);

void expose_histogram(Exposition *out, const char *name, const char *help,
                      const Histogram *histogram, const Bounds bounds);

/* Appends all that was exposed, and frees it. */
void exposition_finish(Exposition *out, Buffer *text);
