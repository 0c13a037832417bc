#include "text/grammar/expression.h"

#include "text/grammar/scanner.h"

static int compare_ranges(const void *a, const void *b)
{
    return ((const Range *)a)->low - ((const Range *)b)->low;
}

static void push_without_surrogates(Ranges *ranges, Range range)
{
    if (range.low < FIRST_SURROGATE) {
        LIST_PUSH(*ranges, ((Range){range.low, MIN(range.high, FIRST_SURROGATE - 1)}));
    }
    if (range.high > LAST_SURROGATE) {
        LIST_PUSH(*ranges, ((Range){MAX(range.low, LAST_SURROGATE + 1), range.high}));
    }
}

void ranges_normalize(Ranges *ranges)
{
    if (ranges->count > 1) {
        qsort(ranges->items, ranges->count, sizeof *ranges->items, compare_ranges);
    }
    Ranges merged = {0};
    for (size_t i = 0; i < ranges->count;) {
        Range range = ranges->items[i++];
        for (; i < ranges->count && ranges->items[i].low <= range.high + 1; i++) {
            range.high = MAX(range.high, ranges->items[i].high);
        }
        push_without_surrogates(&merged, range);
    }
    free(ranges->items);
    *ranges = merged;
}

void ranges_invert(Ranges *ranges)
{
    ranges_normalize(ranges);
    Ranges gaps = {0};
    int32_t low = 0;
    for (size_t i = 0; i < ranges->count; i++) {
        if (ranges->items[i].low > low) {
            push_without_surrogates(&gaps, (Range){low, ranges->items[i].low - 1});
        }
        low = ranges->items[i].high + 1;
    }
    if (low <= LAST_CODE_POINT) {
        push_without_surrogates(&gaps, (Range){low, LAST_CODE_POINT});
    }
    free(ranges->items);
    *ranges = gaps;
}

void ranges_append(Ranges *ranges, const Range *more, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        LIST_PUSH(*ranges, more[i]);
    }
}

Expression *expression_new(Workspace *workspace, ExpressionKind kind)
{
    workspace_spend(workspace, 10);
    Expression *expression = arena_new(&workspace->arena, 1, sizeof *expression);
    expression->kind = kind;
    return expression;
}

Expression *expression_class(Workspace *workspace, Ranges *ranges)
{
    ranges_normalize(ranges);
    Expression *expression = expression_new(workspace, EXPRESSION_CHARACTER);
    expression->count = ranges->count;
    expression->ranges = arena_copy(&workspace->arena, ranges->items, LIST_BYTES(*ranges));
    free(ranges->items);
    return expression;
}

Expression *expression_group(Workspace *workspace, ExpressionKind kind, Expressions *children)
{
    Expression *expression = expression_new(workspace, kind);
    expression->count = children->count;
    expression->children = arena_copy(&workspace->arena, children->items, LIST_BYTES(*children));
    free(children->items);
    return expression;
}

Expression *expression_range(Workspace *workspace, int32_t low, int32_t high)
{
    Ranges ranges = {0};
    LIST_PUSH(ranges, ((Range){low, high}));
    return expression_class(workspace, &ranges);
}

Expression *expression_repeat(Workspace *workspace, Expression *child, int min, int max)
{
    Expressions children = {0};
    LIST_PUSH(children, child);
    Expression *expression = expression_group(workspace, EXPRESSION_REPEAT, &children);
    expression->min = min;
    expression->max = max;
    return expression;
}

static Expression *one_character(Workspace *workspace, int32_t character)
{
    if (character < 0 || character >= ASCII_CHARACTERS) {
        return expression_range(workspace, character, character);
    }
    if (!workspace->characters[character]) {
        workspace->characters[character] = expression_range(workspace, character, character);
    }
    return workspace->characters[character];
}

size_t count_characters(const char *text, size_t size)
{
    size_t count = 0;
    for (size_t i = 0; i < size; i++) {
        count += ((uint8_t)text[i] & 0xC0) != 0x80;
    }
    return count;
}

Expression *expression_text(Workspace *workspace, const char *text, size_t size)
{
    Scanner scanner = {.workspace = workspace, .text = text, .size = size};
    Expressions characters = {0};
    while (scanner_more(&scanner) && workspace_spend(workspace, 2) &&
           workspace_fits(workspace, 2 * LIST_BYTES(characters))) {
        Expression *character = one_character(workspace, scanner_next(&scanner));
        LIST_PUSH(characters, character);
    }
    return expression_group(workspace, EXPRESSION_SEQUENCE, &characters);
}
