/* The syntax tree of a regular expression or of an EBNF rule, over Unicode code points. Nodes live
 * in the workspace. */
#pragma once

#include "text/grammar/list.h"
#include "text/grammar/workspace.h"

enum {
    LAST_CODE_POINT = 0x10FFFF,
    FIRST_SURROGATE = 0xD800,
    FIRST_LOW_SURROGATE = 0xDC00,
    LAST_SURROGATE = 0xDFFF,
    EXPRESSION_MAX_REPEAT = 1000 * 1000,
};

typedef struct {
    int32_t low;
    int32_t high; /* inclusive */
} Range;

typedef LIST_OF(Range) Ranges;

/* Sorts and merges the ranges, and drops the surrogates, which no UTF-8 text holds. */
void ranges_normalize(Ranges *ranges);

/* Leaves them normalized. */
void ranges_invert(Ranges *ranges);

void ranges_append(Ranges *ranges, const Range *more, size_t count);

typedef enum {
    EXPRESSION_CHARACTER, /* any one of `ranges` */
    EXPRESSION_SEQUENCE,
    EXPRESSION_CHOICE,
    EXPRESSION_REPEAT,
    EXPRESSION_RULE,  /* stands for its one child, which may lead back to it */
    EXPRESSION_START, /* ^ */
    EXPRESSION_END,   /* $ */
} ExpressionKind;

typedef struct Expression Expression;

struct Expression {
    ExpressionKind kind;
    size_t count; /* of ranges or children */
    const Range *ranges;
    Expression **children;
    int min;
    int max;       /* negative for no bound */
    size_t weight; /* for ebnf.c: the size with every rule and repeat written out; 0 until known */
    int32_t part;  /* for ebnf.c: what a rule compiles to; 0 until known */
};

typedef LIST_OF(Expression *) Expressions;

Expression *expression_new(Workspace *workspace, ExpressionKind kind);

/* These two release their list. */
Expression *expression_class(Workspace *workspace, Ranges *ranges);
Expression *expression_group(Workspace *workspace, ExpressionKind kind, Expressions *children);

Expression *expression_range(Workspace *workspace, int32_t low, int32_t high);
Expression *expression_repeat(Workspace *workspace, Expression *child, int min, int max);

/* Of a UTF-8 text. */
size_t count_characters(const char *text, size_t size);

/* The characters of a UTF-8 text, in order. */
Expression *expression_text(Workspace *workspace, const char *text, size_t size);
