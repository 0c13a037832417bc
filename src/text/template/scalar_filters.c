/* Filters that take one string, number or other value as a whole. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/template/builtins.h"
#include "text/template/format.h"
#include "text/template/number.h"
#include "text/template/operators.h"
#include "text/template/print.h"
#include "text/template/str.h"
#include "text/template/unicode.h"

enum {
    MAX_ROUNDING_DIGITS = 15,
    ROUNDED_TEXT_BYTES = 320 + MAX_ROUNDING_DIGITS,
};

static Value filter_default(Run *run, const Call *call)
{
    (void)run;
    bool missing = call->self.kind == VALUE_UNDEFINED ||
                   (value_is_true(call->at[1]) && !value_is_true(call->self));
    return missing ? value_or(call->at[0], str_of("")) : call->self;
}

static Value filter_string(Run *run, const Call *call)
{
    return print_str(run, call->self);
}

static Value filter_safe(Run *run, const Call *call)
{
    Value string = print_str(run, call->self);
    string.safe = true;
    return string;
}

static Value filter_escape(Run *run, const Call *call)
{
    return str_escape_html(run, print_str(run, call->self));
}

static Value filter_trim(Run *run, const Call *call)
{
    return str_strip(run, print_str(run, call->self), call->at[0], SIDE_BOTH);
}

static Value filter_case(Run *run, const Call *call)
{
    return unicode_change_case(run, print_str(run, call->self), call->variant);
}

/* Unlike str.title(), a word starts only after white space, a hyphen or an opening bracket. */
static Value filter_title(Run *run, const Call *call)
{
    Value string = print_str(run, call->self);
    Value result = str_of("");
    for (size_t start = 0, end = 0; start < string.size; start = end) {
        bool ended = false;
        while (end < string.size && !ended) {
            int32_t code = str_code_at(string, end);
            ended = unicode_is_space(code) || (code > 0 && code < 0x80 && strchr("-({[<", code));
            end = str_after(string, end);
        }
        size_t second = str_after(string, start);
        str_append(run, &result,
                   unicode_change_case(run, str_view(string, start, second), CASE_UPPER));
        str_append(run, &result,
                   unicode_change_case(run, str_view(string, second, end), CASE_LOWER));
    }
    return result;
}

static Value filter_replace(Run *run, const Call *call)
{
    int64_t limit = value_is_given(call->at[2]) ? value_to_index(run, call->at[2]) : -1;
    return str_replace(run, print_str(run, call->self), print_str(run, call->at[0]),
                       print_str(run, call->at[1]), limit);
}

static Value filter_format(Run *run, const Call *call)
{
    Arguments arguments = call->arguments;
    if (arguments.positional.count > 0 && arguments.named.count > 0) {
        run_fail(run, "format takes arguments with names or without, not both");
    }
    return format_percent(run, print_str(run, call->self),
                          arguments.named.count > 0 ? arguments.named : arguments.positional);
}

/* A string stands for itself, and a number for that many spaces. */
static Value indent_from(Run *run, Value width)
{
    if (width.kind == VALUE_STRING) {
        return str_need_plain(run, width);
    }
    const Value spaces = str_of("        ");
    int64_t asked = value_to_index(run, width);
    int64_t count = MAX(0, asked);
    Value indent = str_view(spaces, 0, (size_t)count % spaces.size);
    str_append_repeated(run, &indent, spaces, count / (int64_t)spaces.size);
    return indent;
}

static Value filter_indent(Run *run, const Call *call)
{
    Value string = str_need_plain(run, call->self);
    Value indent = indent_from(run, value_or(call->at[0], value_int(4)));
    str_append(run, &string, str_of("\n"));
    Value lines = str_split_lines(run, string, false);
    Value result = value_is_true(call->at[1]) ? indent : str_of("");
    for (size_t i = 0; i < lines.count; i++) {
        Value line = lines.items[i];
        if (i > 0) {
            size_t line_break = (size_t)(line.bytes - string.bytes) - 1;
            str_append_text(run, &result, "\n", str_origin_at(string, line_break));
        }
        if (i > 0 && (line.size > 0 || value_is_true(call->at[2]))) {
            str_append(run, &result, indent);
        }
        str_append(run, &result, line);
    }
    return result;
}

static Value filter_truncate(Run *run, const Call *call)
{
    int64_t length = builtin_index_or(run, call->at[0], 255);
    Value ending = str_need_plain(run, value_or(call->at[2], str_of("...")));
    int64_t leeway = value_is_given(call->at[3]) ? value_to_index(run, call->at[3]) : 5;
    int64_t kept = length - (int64_t)str_length(run, ending);
    if (kept < 0 || leeway < 0) {
        run_fail(run, "truncate's length is shorter than its ending, or its leeway is negative");
    }
    if ((int64_t)value_length(run, call->self) <= length + leeway) {
        return call->self;
    }
    Value result = str_need_plain(run, call->self);
    result.size = str_offset(run, result, kept);
    if (!value_is_true(call->at[1])) {
        result = str_split(run, result, str_of(" "), 1, SIDE_RIGHT).items[0];
    }
    str_append(run, &result, ending);
    return result;
}

/* transformers' own, which is json.dumps() and escapes no HTML. */
static Value filter_tojson(Run *run, const Call *call)
{
    JsonStyle style = {
        .ensure_ascii = value_is_true(call->at[0]),
        .sort_keys = value_is_true(call->at[3]),
        .item_separator = str_of(", "),
        .key_separator = str_of(": "),
    };
    if (value_is_given(call->at[1]) && call->self.kind != VALUE_STRING) {
        style.indent = indent_from(run, call->at[1]);
        style.item_separator = str_of(",");
    }
    if (value_is_given(call->at[2])) {
        Value separators = list_from(run, call->at[2]);
        if (separators.count != 2) {
            run_fail(run, "tojson needs two separators");
        }
        style.item_separator = str_need_plain(run, separators.items[0]);
        style.key_separator = str_need_plain(run, separators.items[1]);
    }
    return print_json(run, call->self, &style);
}

static Value filter_int(Run *run, const Call *call)
{
    Value number = call->self;
    value_need_defined(run, number);
    if (number.kind == VALUE_STRING) {
        int64_t base = builtin_index_or(run, call->at[1], 10);
        if (base < 2 || base > 36) {
            run_fail(run, "only bases from 2 to 36 are supported");
        }
        bool parsed = number_parse_int(run, call->self, (int)base, &number) ||
                      (number_parse_float(run, call->self, &number) && isfinite(number.real));
        number = parsed ? number : call->self;
    }
    if (!value_is_number(number) || isnan(value_to_double(run, number))) {
        return value_or(call->at[0], value_int(0));
    }
    return number_truncate(run, number);
}

static Value filter_float(Run *run, const Call *call)
{
    Value number = call->self;
    value_need_defined(run, number);
    if (value_is_number(number)) {
        return value_with_origin(value_float(value_to_double(run, number)), number.origin);
    }
    if (number.kind == VALUE_STRING && number_parse_float(run, call->self, &number)) {
        return number;
    }
    return value_or(call->at[0], value_float(0));
}

static Value filter_abs(Run *run, const Call *call)
{
    return operator_sign(run, call->self, signbit(value_to_double(run, call->self)));
}

static Value filter_round(Run *run, const Call *call)
{
    Value number = call->self;
    double real = value_to_double(run, number);
    int64_t digits = builtin_index_or(run, call->at[0], 0);
    if (digits < 0 || digits > MAX_ROUNDING_DIGITS) {
        run_fail(run, "round supports a precision from 0 to %d", MAX_ROUNDING_DIGITS);
    }
    Value method = str_need(run, value_or(call->at[1], str_of("common")));
    if (str_is(method, "common")) {
        /* printf rounds the exact binary value, halves to even, as Python does. */
        char text[ROUNDED_TEXT_BYTES];
        run_spend(run, sizeof text);
        snprintf(text, sizeof text, "%.*f", (int)digits, real);
        return value_is_integer(number)
                   ? value_as(VALUE_INT, number)
                   : value_with_origin(value_float(strtod(text, NULL)), number.origin);
    }
    if (!str_is(method, "ceil") && !str_is(method, "floor")) {
        run_fail(run, "round's method must be common, ceil or floor");
    }
    Value scale = operator_apply(run, OPERATOR_POWER, value_int(10), value_int(digits));
    Value scaled = operator_apply(run, OPERATOR_MULTIPLY, number, scale);
    if (scaled.kind == VALUE_FLOAT) {
        scaled.real = str_is(method, "ceil") ? ceil(scaled.real) : floor(scaled.real);
    }
    return operator_apply(run, OPERATOR_DIVIDE, number_truncate(run, scaled), scale);
}

const Builtin builtin_scalar_filters[] = {
    {"default", filter_default, {"default_value", "boolean"}, .required = 0},
    {"d", filter_default, {"default_value", "boolean"}, .required = 0},
    {"string", filter_string, .required = 0},
    {"safe", filter_safe, .required = 0},
    {"escape", filter_escape, .required = 0},
    {"e", filter_escape, .required = 0},
    {"trim", filter_trim, {"chars"}, .required = 0},
    {"lower", filter_case, .variant = CASE_LOWER},
    {"upper", filter_case, .variant = CASE_UPPER},
    {"capitalize", filter_case, .variant = CASE_CAPITALIZED},
    {"title", filter_title, .required = 0},
    {"replace", filter_replace, {"old", "new", "count"}, .required = 2},
    {"format", filter_format, .variadic = true},
    {"indent", filter_indent, {"width", "first", "blank"}, .required = 0},
    {"truncate", filter_truncate, {"length", "killwords", "end", "leeway"}, .required = 0},
    {"tojson", filter_tojson, {"ensure_ascii", "indent", "separators", "sort_keys"}, .required = 0},
    {"int", filter_int, {"default", "base"}, .required = 0},
    {"float", filter_float, {"default"}, .required = 0},
    {"abs", filter_abs, .required = 0},
    {"round", filter_round, {"precision", "method"}, .required = 0},
    {0},
};
