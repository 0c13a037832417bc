/* Base64 and data URLs. Each turn of a conversation brings all of its images again. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "image/source.h"

/* What a character is, if not a digit from 0 to 63. */
enum {
    SPACE = 64,
    PADDING,
    WRONG,
};

typedef struct {
    uint8_t digits[256];
    uint8_t *next;
    uint32_t bits; /* the lowest `bit_count` are not yet written */
    int bit_count;
} Decoder;

static void list_digits(uint8_t digits[256])
{
    static const char alphabet[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    memset(digits, WRONG, 256);
    for (int i = 0; i < 64; i++) {
        digits[(uint8_t)alphabet[i]] = (uint8_t)i;
    }
    for (const char *space = " \t\r\n"; *space; space++) {
        digits[(uint8_t)*space] = SPACE;
    }
    digits['-'] = digits['+'];
    digits['_'] = digits['/'];
    digits['='] = PADDING;
}

/* Takes groups of four digits for as long as there is nothing else. Returns the characters used. */
static size_t take_groups(Decoder *decoder, const uint8_t *text, size_t size)
{
    uint8_t *next = decoder->next;
    size_t at = 0;
    for (; at + 4 <= size; at += 4) {
        uint32_t first = decoder->digits[text[at]];
        uint32_t second = decoder->digits[text[at + 1]];
        uint32_t third = decoder->digits[text[at + 2]];
        uint32_t fourth = decoder->digits[text[at + 3]];
        if ((first | second | third | fourth) >= SPACE) {
            break;
        }
        uint32_t group = first << 18 | second << 12 | third << 6 | fourth;
        *next++ = (uint8_t)(group >> 16);
        *next++ = (uint8_t)(group >> 8);
        *next++ = (uint8_t)group;
    }
    decoder->next = next;
    return at;
}

/* Takes one character or percent escape. Returns the characters used, or 0 for a wrong one. */
static size_t take_one(Decoder *decoder, const uint8_t *text, size_t size)
{
    bool escaped = size >= 3 && text[0] == '%' && isxdigit(text[1]) && isxdigit(text[2]);
    long character = escaped ? strtol((char[]){text[1], text[2], '\0'}, NULL, 16) : text[0];
    uint8_t digit = decoder->digits[character];
    if (digit == WRONG) {
        return 0;
    }
    if (digit == PADDING) {
        decoder->bit_count = 0; /* more may follow, from a client that encodes piece by piece */
    } else if (digit != SPACE) {
        decoder->bits = decoder->bits << 6 | digit;
        decoder->bit_count += 6;
    }
    if (decoder->bit_count >= 8) {
        decoder->bit_count -= 8;
        *decoder->next++ = (uint8_t)(decoder->bits >> decoder->bit_count);
    }
    return escaped ? 3 : 1;
}

bool image_read_base64(const char *text, size_t size, Buffer *bytes, Error *error)
{
    assert(bytes->size == 0);
    bytes->data = memory_grow(bytes->data, &bytes->capacity, size / 4 * 3 + 3, 1);
    Decoder decoder = {.next = (uint8_t *)bytes->data};
    list_digits(decoder.digits);
    size_t at = 0;
    for (size_t used = 1; used > 0 && at < size; at += used) {
        const uint8_t *rest = (const uint8_t *)text + at;
        used = decoder.bit_count == 0 ? take_groups(&decoder, rest, size - at) : 0;
        if (used == 0) {
            used = take_one(&decoder, rest, size - at);
        }
    }
    *decoder.next = '\0';
    bytes->size = (size_t)(decoder.next - (uint8_t *)bytes->data);
    return at == size || error_set(error, ERROR_INVALID,
                                   "the image is not valid base64, from character %zu on", at + 1);
}

bool image_is_data_url(const char *url, size_t size)
{
    return size >= strlen("data:") && strncasecmp(url, "data:", strlen("data:")) == 0;
}

bool image_read_data_url(const char *url, size_t size, Buffer *bytes, Error *error)
{
    const size_t length = strlen("base64");
    const char *comma = image_is_data_url(url, size) ? memchr(url, ',', size) : NULL;
    size_t head = comma ? (size_t)(comma - url) : 0;
    if (head < length || strncasecmp(url + head - length, "base64", length) != 0) {
        return error_set(error, ERROR_INVALID,
                         "an image's data URL must be like data:image/png;base64,DATA and hold a "
                         "PNG, JPEG or WebP file");
    }
    return image_read_base64(url + head + 1, size - head - 1, bytes, error);
}
