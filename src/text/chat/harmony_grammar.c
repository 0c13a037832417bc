#include "text/chat/harmony_grammar.h"

#include <string.h>

#include "text/chat/call_grammar.h"
#include "text/chat/harmony.h"

#define PARTS(...) (const GrammarPart[]){__VA_ARGS__}, COUNT_OF(((GrammarPart[]){__VA_ARGS__}))

GrammarPart grammar_harmony_header(GrammarBuilder *builder, const Tokenizer *tokenizer,
                                   const char *name)
{
    static const char BEFORE_NAME[] = " " HARMONY_RECIPIENT HARMONY_FUNCTIONS;
    GrammarPart recipient =
        grammar_sequence(builder, PARTS(grammar_literal(builder, BEFORE_NAME, strlen(BEFORE_NAME)),
                                        grammar_literal(builder, name, strlen(name))));
    GrammarPart channel = grammar_choice(
        builder, PARTS(grammar_markup(builder, tokenizer, HARMONY_CHANNEL HARMONY_COMMENTARY),
                       grammar_markup(builder, tokenizer, HARMONY_CHANNEL HARMONY_ANALYSIS)));
    GrammarPart address =
        grammar_choice(builder, PARTS(grammar_sequence(builder, PARTS(channel, recipient)),
                                      grammar_sequence(builder, PARTS(recipient, channel))));

    GrammarPart type = grammar_choice(
        builder, PARTS(grammar_markup(builder, tokenizer, " " HARMONY_CONSTRAIN "json"),
                       grammar_markup(builder, tokenizer, HARMONY_CONSTRAIN "json"),
                       grammar_markup(builder, tokenizer, " json")));
    return grammar_sequence(builder, PARTS(address, grammar_repeat(builder, type, 0, 1),
                                           grammar_markup(builder, tokenizer, HARMONY_MESSAGE)));
}

/* A header that the parser would take needs this marker, so a text without it stays one body. */
static GrammarPart free_body(GrammarBuilder *builder)
{
    return grammar_text_before(builder, HARMONY_MESSAGE, strlen(HARMONY_MESSAGE));
}

/* From a header to the answer's end. `rest` is a free body, with what leads to the next header. */
static GrammarPart messages(GrammarBuilder *builder, const HarmonyWish *wish, GrammarPart rest,
                            const GrammarPart *content)
{
    const GrammarPart headers[] = {
        grammar_markup(builder, wish->tokenizer, HARMONY_TAGS.open),
        grammar_markup(builder, wish->tokenizer,
                       HARMONY_CHANNEL HARMONY_COMMENTARY HARMONY_MESSAGE),
    };
    GrammarPart header = grammar_choice(builder, headers, wish->content_is_free ? 2 : 1);
    GrammarPart earlier = grammar_sequence(builder, PARTS(header, rest));

    GrammarPart lasts[2];
    size_t count = 0;
    if (wish->call) {
        lasts[count++] = *wish->call;
    }
    if (content) {
        GrammarPart final =
            grammar_markup(builder, wish->tokenizer, HARMONY_CHANNEL HARMONY_FINAL HARMONY_MESSAGE);
        lasts[count++] = grammar_sequence(builder, PARTS(final, *content));
    }
    return grammar_sequence(builder, PARTS(grammar_repeat(builder, earlier, 0, GRAMMAR_UNBOUNDED),
                                           grammar_choice(builder, lasts, count)));
}

GrammarPart grammar_harmony_answer(GrammarBuilder *builder, const HarmonyWish *wish)
{
    GrammarPart body = free_body(builder);
    const GrammarPart *content = wish->content_is_free ? &body : wish->content;
    GrammarPart close = grammar_markup(builder, wish->tokenizer, HARMONY_TAGS.close);
    GrammarPart rest = grammar_sequence(builder, PARTS(body, close));
    GrammarPart from_header = messages(builder, wish, rest, content);
    if (wish->reasoning == REASONING_POSSIBLE) {
        return from_header;
    }
    if (wish->reasoning == REASONING_OPEN) {
        return grammar_sequence(builder, PARTS(rest, from_header));
    }
    /* The prompt ends inside the content. The parser looks for nothing after one with a form. */
    if (wish->content) {
        return *wish->content;
    }
    GrammarPart further =
        grammar_sequence(builder, PARTS(wish->content_is_free ? rest : close, from_header));
    return wish->content_is_free ? grammar_choice(builder, PARTS(body, further)) : further;
}
