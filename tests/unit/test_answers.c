/* Remembered answers: where sampled tokens stand in for text, and where they must not. */
#include "support/testing.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "support/byte_tokenizer.h"
#include "text/chat/chat.h"

enum {
    END = BYTE_TOKENIZER_END,
    AB = BYTE_TOKENIZER_AB,
    THREADS = 4,
};

#define TEMPLATE                                                             \
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}" \
    "{% if add_generation_prompt %}assistant:{% endif %}"

#define IDS(...) \
    ((Tokens){(int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t), 0})

/* The roles and contents of messages. */
#define CHAT(...) ((const char *const[]){__VA_ARGS__, NULL})

typedef struct {
    Tokenizer *tokenizer;
    ChatTemplate *chat;
    PromptOptions options;
} Rig;

static int open_rig(void **state)
{
    Rig *rig = memory_new(1, sizeof *rig);
    Error error;
    rig->tokenizer = byte_tokenizer_create();
    rig->chat = chat_template_load("/no/such/folder", TEMPLATE, &error);
    rig->options.tokenizer = rig->tokenizer;
    rig->options.answers =
        answer_memory_create(rig->tokenizer, (AnswerLimits){.max_bytes = 1 << 24});
    *state = rig;
    return 0;
}

static int close_rig(void **state)
{
    Rig *rig = *state;
    answer_memory_free(rig->options.answers);
    chat_template_free(rig->chat);
    tokenizer_free(rig->tokenizer);
    free(rig);
    return 0;
}

static Prompt plain(const Rig *rig, const char *text)
{
    Prompt prompt = {0};
    Error error;
    assert_ok(text_prompt(&rig->options, text, strlen(text), true, &prompt, &error), error);
    return prompt;
}

static Prompt chat(const Rig *rig, const char *const *words, bool continued)
{
    Conversation conversation = {.add_generation_prompt = !continued,
                                 .continue_final_message = continued};
    for (; *words; words += 2) {
        conversation_add(&conversation, words[0], words[1], strlen(words[1]));
    }
    Prompt prompt = {0};
    Error error;
    assert_ok(chat_prompt(rig->chat, &rig->options, &conversation, &prompt, &error), error);
    conversation_free(&conversation);
    return prompt;
}

/* These three free the prompt. */
static void answer(Prompt prompt, Tokens sampled, bool skip_special_tokens)
{
    answer_remember(&prompt.place, &(SampledAnswer){sampled.ids, sampled.count,
                                                    .skip_special_tokens = skip_special_tokens});
    prompt_free(&prompt);
}

static bool holds(Prompt prompt, Tokens part)
{
    size_t size = part.count * sizeof *part.ids;
    bool found = false;
    for (size_t i = 0; i + part.count <= prompt.tokens.count; i++) {
        found = found || memcmp(prompt.tokens.ids + i, part.ids, size) == 0;
    }
    prompt_free(&prompt);
    return found;
}

static void assert_tokens(Prompt prompt, Tokens expected)
{
    assert_int_equal(prompt.tokens.count, expected.count);
    assert_true(holds(prompt, expected));
}

static void test_an_answer_belongs_to_its_salt_and_its_text(void **state)
{
    Rig *rig = *state;
    answer(plain(rig, "x"), IDS('a', 'b', END), true);
    assert_tokens(plain(rig, "xabab"), IDS('x', 'a', 'b', AB));
    assert_tokens(plain(rig, "yab"), IDS('y', AB));
    rig->options.salt = "other";
    assert_tokens(plain(rig, "xab"), IDS('x', AB));

    answer(plain(rig, "user:q<|end|>assistant:"), IDS('a', 'b', END), true);
    assert_true(holds(chat(rig, CHAT("user", "q", "assistant", "ab"), false), IDS(':', AB, END)));
}

static void test_the_longest_answer_wins_and_then_the_oldest(void **state)
{
    Rig *rig = *state;
    answer(plain(rig, "x"), IDS('a', 'b', END), true);
    answer(plain(rig, "x"), IDS(AB, 'a', 'b', END), true);
    answer(plain(rig, "x"), IDS('a', 'b', AB, END), true);
    assert_tokens(plain(rig, "xabab"), IDS('x', AB, 'a', 'b'));
    assert_tokens(plain(rig, "xab."), IDS('x', 'a', 'b', '.'));
}

static void test_the_last_token_counts_only_inside_a_character(void **state)
{
    Rig *rig = *state;
    answer(plain(rig, "x"), IDS('a', 'b', ' '), true);
    assert_tokens(plain(rig, "xab"), IDS('x', 'a', 'b'));
    answer(plain(rig, "y"), IDS('a', 'b', 0xC3, 0xA9), true);
    assert_tokens(plain(rig, "yab\u00e9"), IDS('y', 'a', 'b', 0xC3, 0xA9));
    answer(plain(rig, "z"), IDS('a', 'b', 0xE2, 0x82), true);
    assert_tokens(plain(rig, "zab\uFFFD"), IDS('z', 'a', 'b', 0xE2, 0x82));
}

static void test_special_tokens_come_back_only_to_an_assistant(void **state)
{
    Rig *rig = *state;
    Tokens sampled = IDS('a', END, 'b', END);
    answer(chat(rig, CHAT("user", "q"), false), sampled, true);
    assert_true(holds(chat(rig, CHAT("user", "q", "assistant", "ab"), false), sampled));
    const char *const *spelled = CHAT("user", "q", "assistant", "a<|end|>b");
    assert_false(holds(chat(rig, spelled, false), sampled));
    answer(chat(rig, CHAT("user", "q"), false), sampled, false);
    assert_true(holds(chat(rig, spelled, false), sampled));

    static const char *const ROLES[] = {"user", "system", "tool"};
    for (size_t i = 0; i < COUNT_OF(ROLES); i++) {
        answer(chat(rig, CHAT(ROLES[i], "p"), true), sampled, true);
        assert_true(holds(chat(rig, CHAT(ROLES[i], "pab"), false), IDS('p', AB, END)));
    }
    answer(plain(rig, "x"), sampled, true);
    answer(plain(rig, "x"), IDS('a', BYTE_TOKENIZER_SIZE, 'b', END), false);
    assert_tokens(plain(rig, "xab"), IDS('x', AB));
    answer(plain(rig, "x"), IDS('a', 'b', END, END), false);
    assert_tokens(plain(rig, "xab<|end|>"), IDS('x', 'a', 'b', END));
}

static void test_an_answer_leaves_the_rest_of_the_prompt_alone(void **state)
{
    Rig *rig = *state;
    const Tokens answers[] = {
        IDS('a', 'b', '<', '|', END),
        IDS('a', 'b', '<', '|', 'e', 'n', 'd', '|', '>', END),
        IDS('a', 'b', END, 'u', 's', 'e', 'r', ':', 'r', END),
    };
    for (size_t i = 0; i < COUNT_OF(answers); i++) {
        answer(chat(rig, CHAT("user", "q"), false), answers[i], false);
        Prompt next = chat(rig, CHAT("user", "q", "assistant", "ab", "user", "r"), false);
        assert_true(holds(next, IDS(':', AB, END, 'u')));
    }
    /* One that lies wholly in the template's own text. */
    answer(chat(rig, CHAT("user", "q"), true), IDS(END, 'a', BYTE_TOKENIZER_SIZE, 's', END), false);
    assert_true(holds(chat(rig, CHAT("user", "q"), false), IDS(END, 'a', 's')));

    answer(plain(rig, "x<|e"), IDS('n', 'd', '|', '>', 'a', 'b', END), true);
    assert_tokens(plain(rig, "x<|end|>ab"), IDS('x', END, AB));
}

static void test_the_least_recently_used_answer_is_forgotten(void **state)
{
    Rig *rig = *state;
    answer_memory_free(rig->options.answers);
    rig->options.answers = answer_memory_create(rig->tokenizer, (AnswerLimits){.max_bytes = 1024});
    answer(plain(rig, "x"), IDS('a', 'b', END), true);
    answer(plain(rig, "y"), IDS('a', 'b', END), true);
    for (int letter = 'A'; letter <= 'Z'; letter++) {
        answer(plain(rig, (char[]){(char)letter, '\0'}), IDS('a', 'b', END), true);
        assert_tokens(plain(rig, "xab"), IDS('x', 'a', 'b'));
    }
    assert_tokens(plain(rig, "yab"), IDS('y', AB));

    int32_t too_long[1024] = {'a', 'b'};
    answer(plain(rig, "z"), (Tokens){too_long, COUNT_OF(too_long), 0}, true);
    assert_tokens(plain(rig, "Zab"), IDS('Z', 'a', 'b'));
}

static void test_a_short_answer_counts_only_in_a_chat(void **state)
{
    Rig *rig = *state;
    answer_memory_free(rig->options.answers);
    rig->options.answers = answer_memory_create(rig->tokenizer, ANSWER_LIMITS);
    answer(plain(rig, "x"), IDS('a', ' '), true);
    assert_tokens(plain(rig, "xab"), IDS('x', AB));
    answer(chat(rig, CHAT("user", "q"), false), IDS('a', 'b', END), true);
    assert_true(holds(chat(rig, CHAT("user", "q", "assistant", "ab"), false), IDS('a', 'b', END)));

    int32_t sixteen[16];
    for (size_t i = 0; i < COUNT_OF(sixteen); i++) {
        sixteen[i] = i % 2 ? 'b' : 'a';
    }
    answer(plain(rig, "x"), (Tokens){sixteen, COUNT_OF(sixteen), 0}, true);
    assert_true(holds(plain(rig, "xabababababababab"), (Tokens){sixteen, COUNT_OF(sixteen), 0}));
}

typedef struct {
    const Rig *rig;
    Random random;
    int misses;
} Talker;

/* Random answers, of every length and at every place in a block. Each prompt must begin with the
 * one before and all of its answer but the last token. */
static void *talk(void *context)
{
    static const int32_t DRAWN[] = {'a', 'b', AB, ' ', '-', '>', 0xC3, 0xA9, 0xCC, 0x81, END};
    Talker *talker = context;
    const Rig *rig = talker->rig;
    Conversation conversation = {.add_generation_prompt = true};
    Tokens saved = {0};
    for (int turn = 0; turn < 150; turn++) {
        char *question = string_format("%llu", (unsigned long long)random_next(&talker->random));
        conversation_add(&conversation, "user", question, strlen(question));
        free(question);
        Prompt prompt = {0};
        Error error;
        bool ok = chat_prompt(rig->chat, &rig->options, &conversation, &prompt, &error);
        talker->misses += !ok || prompt.tokens.count < saved.count ||
                          (turn > 0 && memcmp(prompt.tokens.ids, saved.ids,
                                              saved.count * sizeof *saved.ids) != 0);
        saved.count = 0;
        tokens_append(&saved, prompt.tokens.ids, prompt.tokens.count);
        tokens_push(&saved, 'a');
        for (size_t left = 1 + random_below(&talker->random, 100); left > 0; left--) {
            tokens_push(&saved, DRAWN[random_below(&talker->random, COUNT_OF(DRAWN))]);
        }
        Tokens sampled = {saved.ids + prompt.tokens.count, saved.count - prompt.tokens.count, 0};
        bool skip = random_below(&talker->random, 2);
        Message *message = conversation_add(&conversation, "assistant", "", 0);
        tokenizer_decode(rig->tokenizer, sampled.ids, sampled.count, skip, &message->content);
        answer(prompt, sampled, skip);
        saved.count--;
    }
    tokens_free(&saved);
    conversation_free(&conversation);
    return NULL;
}

static void test_conversations_side_by_side_keep_every_answer(void **state)
{
    Talker talkers[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        talkers[i] = (Talker){.rig = *state, .random = {random_at(1, i)}};
        assert_int_equal(pthread_create(&threads[i], NULL, talk, &talkers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    for (int i = 0; i < THREADS; i++) {
        assert_int_equal(talkers[i].misses, 0);
    }
}

#define RIGGED(test) cmocka_unit_test_setup_teardown(test, open_rig, close_rig)

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIGGED(test_an_answer_belongs_to_its_salt_and_its_text),
        RIGGED(test_the_longest_answer_wins_and_then_the_oldest),
        RIGGED(test_the_last_token_counts_only_inside_a_character),
        RIGGED(test_special_tokens_come_back_only_to_an_assistant),
        RIGGED(test_an_answer_leaves_the_rest_of_the_prompt_alone),
        RIGGED(test_the_least_recently_used_answer_is_forgotten),
        RIGGED(test_a_short_answer_counts_only_in_a_chat),
        RIGGED(test_conversations_side_by_side_keep_every_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
