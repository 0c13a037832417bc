/* Checks JSON a byte at a time, exactly as RFC 8259 has it. json-c takes more, such as NaN, and a
 * client must be able to parse whatever we pass on as a call's arguments. */
#pragma once

#include "base/common.h"

enum {
    JSON_SCAN_MAX_DEPTH = 64,
};

typedef enum {
    SCAN_VALUE,
    SCAN_FIRST_ITEM, /* or the end of an empty array */
    SCAN_FIRST_KEY,  /* or the end of an empty object */
    SCAN_KEY,
    SCAN_COLON,
    SCAN_AFTER_VALUE,
    SCAN_STRING,
    SCAN_ESCAPE,
    SCAN_HEX,
    SCAN_WORD,
    /* In a number, after these. */
    SCAN_MINUS,
    SCAN_ZERO,
    SCAN_DIGITS,
    SCAN_POINT,
    SCAN_FRACTION,
    SCAN_E,
    SCAN_E_SIGN,
    SCAN_EXPONENT,
} ScanState;

/* A zeroed one expects a value. */
typedef struct {
    ScanState state;
    int depth;
    uint64_t objects; /* a bit for each open container, the innermost lowest: is it an object? */
    bool in_key;
    int hex_left;
    const char *word; /* the rest of true, false or null */
} JsonScan;

/* False if no JSON goes on with this byte. The bytes are taken to be UTF-8. */
bool json_scan_byte(JsonScan *scan, char byte);

/* Whether a whole value has been read. A number is whole only once a space has followed. */
static inline bool json_scan_is_whole(const JsonScan *scan)
{
    return scan->state == SCAN_AFTER_VALUE && scan->depth == 0;
}

static inline bool is_blank(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

/* The text without the blanks round it, whose size replaces `*size`. */
static inline const char *trim_blanks(const char *text, size_t *size)
{
    for (; *size > 0 && is_blank(*text); (*size)--) {
        text++;
    }
    while (*size > 0 && is_blank(text[*size - 1])) {
        (*size)--;
    }
    return text;
}
