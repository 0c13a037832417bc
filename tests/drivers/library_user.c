/* Uses every function of nybble.h, and nothing else of the project, on the tiny model in the folder
 * that it is given. Prints a seeded completion for pytest to compare with the server's. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>

#include <nybble.h>

enum {
    CONTEXT = 512,
    END_TOKEN = 319,
    THREADS = 4,
};

#define PROMPT "Once upon a time"

typedef struct {
    nyb_model *model;
    nyb_stream_options options;
    char text[4 * CONTEXT];
    size_t size;
    nyb_finish finish;
} Completion;

static void read_all(nyb_stream *stream, Completion *completion)
{
    assert(stream);
    const char *piece = NULL;
    size_t size = 0;
    completion->size = 0;
    while ((piece = nyb_stream_next(stream, &size))) {
        assert(size > 0 && completion->size + size < sizeof completion->text);
        assert(nyb_stream_finish(stream, NULL) == NYB_FINISH_NONE);
        memcpy(completion->text + completion->size, piece, size + 1);
        completion->size += size;
    }
    assert(!nyb_stream_next(stream, NULL));
    completion->finish = nyb_stream_finish(stream, NULL);
    nyb_stream_close(stream);
}

static void *complete(void *argument)
{
    Completion *completion = argument;
    read_all(nyb_complete(completion->model, PROMPT, &completion->options, NULL), completion);
    return NULL;
}

static bool same_text(const Completion *a, const Completion *b)
{
    return a->size == b->size && memcmp(a->text, b->text, a->size) == 0;
}

static void check_bad_calls(const char *folder, nyb_model *model)
{
    nyb_error error;
    assert(!nyb_model_open("/no/such/folder", NULL, &error) && error.code == NYB_ERROR_NOT_FOUND);
    assert(!nyb_model_open(NULL, NULL, NULL));
    nyb_model_options options = nyb_model_defaults();
    options.quantization = "nvfp5";
    assert(!nyb_model_open(folder, &options, &error) && strstr(error.message, "nvfp5"));
    options.size = 0;
    assert(!nyb_model_open(folder, &options, &error) && strstr(error.message, "options.size"));
    options.size = sizeof options + 8;
    assert(!nyb_model_open(folder, &options, &error) && strstr(error.message, "newer"));

    nyb_stream_options sampling = nyb_stream_defaults();
    sampling.top_p = 2.0F;
    assert(!nyb_complete(model, PROMPT, &sampling, &error) && strstr(error.message, "top_p"));
    assert(!nyb_complete(model, "", NULL, &error) && error.code == NYB_ERROR_INVALID);
    assert(nyb_tokenize(model, "\xFF", NULL, 0, &error) == -1 && strstr(error.message, "UTF-8"));
}

static void check_tokenize(const nyb_model *model)
{
    int32_t tokens[2] = {-1, -1};
    assert(nyb_tokenize(model, "<|im_end|>12", tokens, 1, NULL) == 3);
    assert(tokens[0] == END_TOKEN && tokens[1] == -1);
}

static void check_threads(const Completion *alone)
{
    Completion others[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        others[i] = *alone;
        int status = pthread_create(&threads[i], NULL, complete, &others[i]);
        assert(status == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        assert(same_text(&others[i], alone));
    }
}

static void check_stop(const Completion *whole)
{
    size_t first = 0;
    while (whole->text[first] < 'a' || whole->text[first] > 'z') {
        first++;
        assert(first < whole->size);
    }
    const char letter[] = {whole->text[first], '\0'};
    const char *const stop[] = {"never written", letter, NULL};
    Completion stopped = *whole;
    stopped.options.stop = stop;
    complete(&stopped);
    assert(stopped.finish == NYB_FINISH_STOP && stopped.size == first);
}

static void check_chat(const Completion *settings)
{
    nyb_conversation *conversation = nyb_conversation_new();
    assert(!nyb_chat(settings->model, conversation, NULL, NULL));
    nyb_conversation_add(conversation, "user", "Hi");
    nyb_stream *stream = nyb_chat(settings->model, conversation, &settings->options, NULL);
    nyb_conversation_free(conversation);
    Completion chat = {0};
    read_all(stream, &chat);

    const char *prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    Completion by_hand = {0};
    read_all(nyb_complete(settings->model, prompt, &settings->options, NULL), &by_hand);
    assert(chat.size > 0 && same_text(&chat, &by_hand));
}

/* A random model's answer is mostly broken characters, so only its salt gets its tokens back. */
static void check_salts(const Completion *settings)
{
    const char *const salts[] = {"mine", "mine", "another", "a third"};
    Completion answers[4];
    nyb_conversation *conversation = nyb_conversation_new();
    nyb_conversation_add(conversation, "user", "Hi");
    for (int i = 0; i < 4; i++) {
        nyb_stream_options options = settings->options;
        options.cache_salt = salts[i];
        options.seed = 8; /* whose first answer has no NUL, which a message could not hold */
        read_all(nyb_chat(settings->model, conversation, &options, NULL), &answers[i]);
        if (i == 0) {
            assert(strlen(answers[0].text) == answers[0].size);
            nyb_conversation_add(conversation, "assistant", answers[0].text);
            nyb_conversation_add(conversation, "user", "Go on");
        }
    }
    nyb_conversation_free(conversation);
    assert(!same_text(&answers[1], &answers[2]) && same_text(&answers[2], &answers[3]));
}

/* An answer may always end before the cancel arrives, but not twenty times in a row. */
static void check_cancel(nyb_model *model)
{
    Completion cancelled = {0};
    for (int i = 0; i < 20 && cancelled.finish != NYB_FINISH_CANCELLED; i++) {
        nyb_stream *unread = nyb_complete(model, PROMPT, NULL, NULL);
        nyb_stream *stream = nyb_complete(model, PROMPT, NULL, NULL);
        nyb_stream_cancel(stream);
        read_all(stream, &cancelled);
        nyb_stream_close(unread);
    }
    assert(cancelled.finish == NYB_FINISH_CANCELLED);
}

static void count_line(void *context, const char *line)
{
    *(size_t *)context += strlen(line) > 0;
}

static void check_replicas(const char *folder, nyb_model_options options, Completion alone)
{
    options.data_parallel_size = -1;
    nyb_error error;
    assert(!nyb_model_open(folder, &options, &error) && strstr(error.message, "data-parallel"));
    options.data_parallel_size = 2;
    options.log = NULL;
    alone.model = nyb_model_open(folder, &options, NULL);
    assert(alone.model);
    check_threads(&alone);
    nyb_model_close(alone.model);
}

int main(int count, char **arguments)
{
    assert(count == 2 && strchr(nyb_version(), '.'));
    size_t lines = 0;
    nyb_model_options options = nyb_model_defaults();
    options.device = "cpu";
    options.max_model_len = CONTEXT;
    options.max_num_seqs = 2;
    options.log = count_line;
    options.log_context = &lines;
    nyb_model *model = nyb_model_open(arguments[1], &options, NULL);
    assert(model && nyb_model_max_len(model) == CONTEXT && lines > 0);

    Completion alone = {.model = model, .options = nyb_stream_defaults()};
    alone.options.max_tokens = 40;
    alone.options.seed = 7;
    alone.options.temperature = 0.9F;
    alone.options.top_k = 50;
    alone.options.top_p = 0.9F;
    alone.options.min_p = 0.02F;
    alone.options.repetition_penalty = 1.3F;
    complete(&alone);
    assert(alone.finish == NYB_FINISH_LENGTH);
    fwrite(alone.text, 1, alone.size, stdout);

    check_bad_calls(arguments[1], model);
    check_tokenize(model);
    check_threads(&alone);
    check_stop(&alone);
    check_chat(&alone);
    check_salts(&alone);
    check_cancel(model);
    check_replicas(arguments[1], options, alone);
    nyb_model_close(model);
    return 0;
}
