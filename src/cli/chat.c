/* nybble chat: a conversation in the terminal, or one answer. Only answers go to stdout. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "cli/chat_images.h"
#include "cli/console.h"
#include "cli/line_reader.h"
#include "cli/options.h"
#include "engine/answer.h"

#define INTERRUPT_CHECK_SECONDS 0.05
#define IMAGE_COMMAND "/image "

enum {
    ANSWER_SHARE = 4, /* old turns go once less than this part of the context is free */
};

typedef struct {
    const ChatFlags *flags;
    const Log *log;
    Runtime *runtime;
    Conversation conversation;
    ChatImages images;
    size_t kept;   /* messages at the start that are never dropped: the system message */
    bool terminal; /* stdout is one */
} Chat;

/* A signal handler has no other way to speak. */
static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal_number)
{
    (void)signal_number;
    interrupted = 1;
}

/* An escape sequence from a model could retitle the window, hide text or write the clipboard. */
static void print_for_terminal(const Buffer *text)
{
    const uint8_t *bytes = (const uint8_t *)text->data;
    for (size_t i = 0; i < text->size; i++) {
        bool is_c0 = bytes[i] < ' ' && bytes[i] != '\n' && bytes[i] != '\t';
        if (bytes[i] == 0xC2 && bytes[i + 1] < 0xA0) { /* U+0080 to U+009F */
            printf("\\x%02x", bytes[++i]);
        } else if (!is_c0 && bytes[i] != 0x7F) {
            putchar(bytes[i]);
        } else if (bytes[i] != '\r') {
            printf("\\x%02x", bytes[i]);
        }
    }
}

static bool print(const Chat *chat, const Buffer *text, Error *error)
{
    if (chat->terminal) {
        print_for_terminal(text);
    } else {
        fwrite(buffer_text(text), 1, text->size, stdout);
    }
    /* Ctrl-C may break into a write to a slow terminal. */
    return fflush(stdout) == 0 || interrupted || error_errno(error, "cannot write the answer");
}

/* Prints the answer as it comes, and collects it in `whole`. */
static FinishReason show_answer(const Chat *chat, Answer *answer, Buffer *whole, Error *error)
{
    Buffer piece = {0};
    FinishReason finish = FINISH_NONE;
    bool ok = true;
    interrupted = 0;
    while (finish == FINISH_NONE && ok && !interrupted) {
        if (answer_ready(answer, INTERRUPT_CHECK_SECONDS)) {
            buffer_truncate(&piece, 0);
            finish = answer_read(answer, &piece);
            buffer_append(whole, piece.data, piece.size);
            ok = print(chat, &piece, error);
        }
    }
    buffer_truncate(&piece, 0);
    buffer_append_byte(&piece, '\n');
    ok = ok && print(chat, &piece, error);
    buffer_free(&piece);
    if (finish == FINISH_ERROR) {
        *error = *answer_error(answer);
    }
    return !ok ? FINISH_ERROR : (finish == FINISH_NONE ? FINISH_CANCELLED : finish);
}

static bool make_prompt(const Chat *chat, const Conversation *conversation, Prompt *prompt,
                        Error *error)
{
    const Runtime *runtime = chat->runtime;
    PromptOptions options = {.tokenizer = runtime->tokenizer,
                             .answers = runtime->answers,
                             .image_token = runtime->sight.image_token};
    prompt_free(prompt);
    return chat_prompt(runtime->chat_template, &options, conversation, prompt, error);
}

/* Checked first, so that a message that can never fit does not cost the earlier turns. */
static bool fits_alone(const Chat *chat, Prompt *prompt, Error *error)
{
    const Conversation *all = &chat->conversation;
    Message borrowed[2] = {all->messages[0]};
    borrowed[chat->kept] = all->messages[all->count - 1];
    Conversation alone = *all;
    alone.messages = borrowed;
    alone.count = chat->kept + 1;
    if (!make_prompt(chat, &alone, prompt, error)) {
        return false;
    }
    return prompt->tokens.count < (size_t)chat->runtime->max_model_len ||
           error_set(error, ERROR_INVALID,
                     "the prompt has %zu tokens, which leaves no room for an answer in a context "
                     "of %d (--max-model-len): send a shorter message",
                     prompt->tokens.count, chat->runtime->max_model_len);
}

static void forget(Chat *chat, size_t first, size_t count)
{
    for (size_t i = first; i < first + count; i++) {
        chat_images_forget(&chat->images, &chat->conversation.messages[i]);
    }
    conversation_remove(&chat->conversation, first, count);
}

/* Makes the prompt, after dropping as many of the oldest turns as an answer needs. */
static bool fit_prompt(Chat *chat, Prompt *prompt, Error *error)
{
    Conversation *conversation = &chat->conversation;
    int context = chat->runtime->max_model_len;
    int room = DIVIDE_UP(context, ANSWER_SHARE);
    if (chat->flags->max_tokens > 0) {
        room = MIN(room, chat->flags->max_tokens);
    }
    int dropped = 0;
    bool ok = fits_alone(chat, prompt, error) && make_prompt(chat, conversation, prompt, error);
    while (ok && prompt->tokens.count > (size_t)(context - room) &&
           conversation->count > chat->kept + 1) {
        forget(chat, chat->kept, 2);
        dropped++;
        ok = make_prompt(chat, conversation, prompt, error);
    }
    if (dropped > 0) {
        log_line(chat->log, LOG_INFO, "(the context is full: forgot %d old turn%s)", dropped,
                 dropped == 1 ? "" : "s");
    }
    return ok;
}

static Answer *start_answer(Chat *chat, Error *error)
{
    const ChatFlags *flags = chat->flags;
    Prompt prompt = {0};
    Answer *answer = NULL;
    if (fit_prompt(chat, &prompt, error)) {
        Request request = request_new(engine_rules(chat->runtime->engine));
        request_set_prompt(&request, &prompt);
        RequestImage *images = chat_images_place(&chat->images, &prompt);
        request.images = images;
        request.image_count = prompt.image_count;
        request.has_seed = flags->seed.given;
        request.seed = flags->seed.value;
        if (flags->temperature >= 0.0) {
            request.sampling.temperature = (float)flags->temperature;
        }
        if (flags->max_tokens > 0) {
            int room = chat->runtime->max_model_len - (int)prompt.tokens.count;
            request.max_tokens = MIN(flags->max_tokens, room);
        }
        ReplyOptions reply = {.skip_special_tokens = true};
        answer = answer_start(chat->runtime, &request, &prompt, &reply, error);
        free(images);
    }
    prompt_free(&prompt);
    return answer;
}

/* Adds the message and its answer to the conversation, or on an error neither. */
static bool take_turn(Chat *chat, const char *message, size_t size, Error *error)
{
    Conversation *conversation = &chat->conversation;
    Message *question = conversation_add(conversation, "user", "", 0);
    chat_images_send(&chat->images, question);
    buffer_append(&question->content, message, size);
    Answer *answer = start_answer(chat, error);
    Buffer text = {0};
    FinishReason finish = answer ? show_answer(chat, answer, &text, error) : FINISH_ERROR;
    answer_close(answer);
    if (finish == FINISH_ERROR) {
        forget(chat, conversation->count - 1, 1);
    } else {
        conversation_add(conversation, "assistant", text.data, text.size);
    }
    if (finish == FINISH_LENGTH) {
        log_line(chat->log, LOG_INFO,
                 "(the answer was cut off by --max-tokens or --max-model-len)");
    }
    buffer_free(&text);
    return finish != FINISH_ERROR;
}

/* A terminal puts quotes around the name of a file that is dropped on it, and a space after. */
static bool attach(Chat *chat, const char *typed, Error *error)
{
    const char *start = typed + strspn(typed, " '\"");
    int size = (int)strlen(start);
    while (size > 0 && strchr(" '\"", start[size - 1])) {
        size--;
    }
    char *path = string_format("%.*s", size, start);
    bool ok = chat_images_add(&chat->images, &chat->runtime->sight, path, error);
    free(path);
    if (ok) {
        log_line(chat->log, LOG_INFO, "(the image goes with your next message)");
    }
    return ok;
}

/* Only a terminal has commands. */
static bool take_line(Chat *chat, const Buffer *line, bool interactive, Error *error)
{
    if (interactive && strcmp(line->data, "/clear") == 0) {
        conversation_remove(&chat->conversation, chat->kept, chat->conversation.count - chat->kept);
        chat_images_free(&chat->images);
        return true;
    }
    if (interactive && strncmp(line->data, IMAGE_COMMAND, strlen(IMAGE_COMMAND)) == 0) {
        return attach(chat, line->data + strlen(IMAGE_COMMAND), error);
    }
    return take_turn(chat, line->data, line->size, error);
}

/* At a terminal, Ctrl-C and a message that cannot be answered end only the turn. In a script they
 * end the program. */
static bool converse(Chat *chat, LineReader *reader, Error *error)
{
    bool interactive = isatty(STDIN_FILENO);
    if (interactive) {
        sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt}, NULL);
        log_line(chat->log, LOG_INFO,
                 "Ctrl-C stops an answer, %s/clear starts over, Ctrl-D leaves.",
                 chat->runtime->sight.takes_images ? "/image FILE attaches one, " : "");
    }
    Buffer message = {0};
    bool ok = true;
    while (ok) {
        LineStatus status = line_reader_next(reader, &message);
        if (status == LINE_END) {
            break;
        }
        if (status == LINE_TOO_LONG) {
            ok = error_set(error, ERROR_INVALID, "a message is over %d bytes", LINE_MAX_BYTES);
        } else if (status == LINE_INTERRUPTED || message.size == 0) {
            continue;
        } else if (!take_line(chat, &message, interactive, error)) {
            ok = interactive && error->kind == ERROR_INVALID;
            if (ok) {
                console_fail(chat->log, error);
            }
        }
    }
    buffer_free(&message);
    return ok;
}

static bool run_chat(Chat *chat, LineReader *reader, Error *error)
{
    const ChatFlags *flags = chat->flags;
    if (!chat->runtime->tokenizer) {
        return error_set(error, ERROR_INVALID, "%s has no tokenizer.json, which a chat needs",
                         chat->runtime->folder);
    }
    for (size_t i = 0; i < flags->images.count; i++) {
        if (!chat_images_add(&chat->images, &chat->runtime->sight, flags->images.items[i], error)) {
            return error_prefix(error, "--image");
        }
    }
    if (flags->system) {
        conversation_add(&chat->conversation, "system", flags->system, strlen(flags->system));
        chat->kept = 1;
    }
    return flags->prompt ? take_turn(chat, flags->prompt, strlen(flags->prompt), error)
                         : converse(chat, reader, error);
}

int command_chat(const Options *options)
{
    Chat chat = {
        .flags = &options->chat,
        .log = &options->runtime.log,
        .conversation = {.add_generation_prompt = true},
        .terminal = isatty(STDOUT_FILENO),
    };
    LineReader *reader = options->chat.prompt ? NULL : line_reader_open();
    RuntimeOptions runtime = options->runtime;
    if (runtime.max_num_seqs == 0) {
        runtime.max_num_seqs = 1; /* so that the pool is sized for one conversation */
    }
    Error error = {0};
    chat.runtime = runtime_open(&runtime, &error);
    bool ok = chat.runtime && run_chat(&chat, reader, &error);
    conversation_free(&chat.conversation);
    runtime_close(chat.runtime);
    chat_images_free(&chat.images);
    if (reader) {
        line_reader_close(reader);
    }
    return ok ? EXIT_SUCCESS : console_fail(chat.log, &error);
}
