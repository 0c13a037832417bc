#include "server/prometheus.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"

void histogram_observe(Histogram *histogram, const Bounds bounds, double value)
{
    int bucket = 0;
    while (bounds[bucket] != 0 && value > bounds[bucket]) {
        bucket++;
    }
    histogram->counts[bucket]++;
    histogram->sum += value;
}

/* One byte that is not UTF-8 would make Prometheus drop the whole page. */
void labels_add(Buffer *labels, const char *name, const char *value)
{
    buffer_printf(labels, "%s%s=\"", labels->size > 0 ? "," : "", name);
    for (size_t left = strlen(value); left > 0;) {
        utf8proc_int32_t character = 0;
        utf8proc_ssize_t size =
            utf8proc_iterate((const uint8_t *)value, (utf8proc_ssize_t)left, &character);
        if (size < 1) {
            size = 1;
            buffer_append_text(labels, "\xEF\xBF\xBD");
        } else if (character == '\n' || character == '"' || character == '\\') {
            buffer_printf(labels, "\\%c", character == '\n' ? 'n' : character);
        } else {
            buffer_append(labels, value, (size_t)size);
        }
        value += size;
        left -= (size_t)size;
    }
    buffer_append_byte(labels, '"');
}

void expose_metric(Exposition *out, const char *name, const char *type, const char *help)
{
    for (size_t i = 0; i < out->family_count; i++) {
        if (strcmp(out->families[i].name, name) == 0) {
            out->current = &out->families[i];
            return;
        }
    }
    out->families = memory_grow(out->families, &out->family_capacity, out->family_count + 1,
                                sizeof *out->families);
    out->current = &out->families[out->family_count++];
    *out->current = (Family){.name = name};
    buffer_printf(&out->current->text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_sample(const Exposition *out, const char *suffix, const char *label,
                         const char *label_value, double value)
{
    Buffer *text = &out->current->text;
    Buffer labels = {0};
    buffer_append_text(&labels, out->labels);
    if (label) {
        labels_add(&labels, label, label_value);
    }
    buffer_printf(text, "%s%s", out->current->name, suffix);
    if (labels.size > 0) {
        buffer_printf(text, "{%s}", labels.data);
    }
    buffer_printf(text, " %.15g\n", value);
    buffer_free(&labels);
}

void expose_sample(Exposition *out, const char *label, const char *label_value, double value)
{
    write_sample(out, "", label, label_value, value);
}

void expose_histogram(Exposition *out, const char *name, const char *help,
                      const Histogram *histogram, const Bounds bounds)
{
    expose_metric(out, name, "histogram", help);
    uint64_t count = 0;
    int bucket = 0;
    for (; bounds[bucket] != 0; bucket++) {
        /* A whole number has ".0", as in vLLM, since queries match the label as text. */
        char bound[32];
        bool is_whole = bounds[bucket] == (double)(int64_t)bounds[bucket];
        snprintf(bound, sizeof bound, is_whole ? "%.1f" : "%g", bounds[bucket]);
        count += histogram->counts[bucket];
        write_sample(out, "_bucket", "le", bound, (double)count);
    }
    count += histogram->counts[bucket];
    write_sample(out, "_bucket", "le", "+Inf", (double)count);
    write_sample(out, "_sum", NULL, NULL, histogram->sum);
    write_sample(out, "_count", NULL, NULL, (double)count);
}

void exposition_finish(Exposition *out, Buffer *text)
{
    for (size_t i = 0; i < out->family_count; i++) {
        Buffer *samples = &out->families[i].text;
        buffer_append(text, samples->data, samples->size);
        buffer_free(samples);
    }
    free(out->families);
    *out = (Exposition){0};
}
