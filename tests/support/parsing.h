/* Drives the reply parser, for its unit tests and its fuzzer. */
#pragma once

#include "base/random.h"
#include "text/chat/parser.h"

/* The tools `f` and `g`. The parameters of `f` are named after their types: s, n, b, a, o; s0 is a
 * string or null, and ref, choice and loop get theirs indirectly. */
Json *parsing_tools(void);

/* Those that go with the format, which may be NULL. */
const ThinkTags *parsing_tags(const CallFormat *format);

/* Parses a whole text, in random pieces if `random` is not NULL, and asserts what holds of any
 * parts. Appends them to `outline` as R[reasoning], C[content], name(arguments), and, for a broken
 * call, !name(arguments). Returns the number of calls. */
size_t parsing_run(const ParserOptions *options, const Buffer *text, Random *random,
                   Buffer *outline);

/* Asserts that random pieces give what the whole text gives, and returns the number of its calls.
 */
size_t parsing_check_cuts(const ParserOptions *options, const Buffer *text, Random *random);

ParserOptions parsing_random_options(Random *random, Json *tools);

/* Appends the member of the format, or the think tag, that `index` picks. */
void parsing_append_marker(const ParserOptions *options, size_t index, Buffer *text);
