#include "text/chat/answers.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/memory.h"
#include "text/chat/answer_entry.h"
#include "text/chat/meaning.h"

enum {
    BUCKET_COUNT = 1 << 16,
};

typedef LIST_HEAD(Bucket, AnswerEntry) Bucket;

struct AnswerMemory {
    const Tokenizer *tokenizer;
    AnswerLimits limits;
    AnswerSink *sink; /* or NULL */
    void *sink_context;
    Digest vocabulary; /* made with the sink */

    pthread_mutex_t lock;
    size_t bytes;
    TAILQ_HEAD(, AnswerEntry) entries; /* the least recently used first */
    Bucket buckets[BUCKET_COUNT];
};

AnswerMemory *answer_memory_create(const Tokenizer *tokenizer, AnswerLimits limits)
{
    if (!tokenizer_can_resume(tokenizer)) {
        return NULL;
    }
    AnswerMemory *memory = memory_new(1, sizeof *memory);
    memory->tokenizer = tokenizer;
    memory->limits = limits;
    pthread_mutex_init(&memory->lock, NULL);
    TAILQ_INIT(&memory->entries);
    return memory;
}

static void forget_down_to(AnswerMemory *memory, size_t bytes)
{
    for (AnswerEntry *entry = TAILQ_FIRST(&memory->entries), *next = NULL; memory->bytes > bytes;
         entry = next) {
        next = TAILQ_NEXT(entry, by_use);
        TAILQ_REMOVE(&memory->entries, entry, by_use);
        LIST_REMOVE(entry, in_bucket);
        memory->bytes -= answer_entry_bytes(entry->count);
        free(entry);
    }
}

void answer_memory_free(AnswerMemory *memory)
{
    if (memory) {
        forget_down_to(memory, 0);
        pthread_mutex_destroy(&memory->lock);
        free(memory);
    }
}

static void key_extend(TextKey *key, const char *text, size_t size)
{
    for (size_t done = 0; done < size;) {
        size_t held = key->size % TEXT_BLOCK_BYTES;
        size_t taken = MIN(size - done, TEXT_BLOCK_BYTES - held);
        memcpy(key->rest + held, text + done, taken);
        key->size += taken;
        done += taken;
        if (held + taken == TEXT_BLOCK_BYTES) {
            key->blocks = digest_extend(key->blocks, key->rest, TEXT_BLOCK_BYTES);
        }
    }
}

/* Whether the key names a start of a text, given as some whole blocks and what follows them. */
static bool key_starts(const TextKey *key, const Digest *blocks, const char *after, size_t size)
{
    size_t rest = key->size % TEXT_BLOCK_BYTES;
    return rest <= size && digest_equal(&key->blocks, blocks) &&
           memcmp(key->rest, after, rest) == 0;
}

static Bucket *bucket_of(AnswerMemory *memory, const Digest *blocks)
{
    uint32_t hash = 0;
    memcpy(&hash, blocks->bytes, sizeof hash);
    return &memory->buckets[hash % BUCKET_COUNT];
}

static void touch(AnswerMemory *memory, AnswerEntry *entry)
{
    TAILQ_REMOVE(&memory->entries, entry, by_use);
    TAILQ_INSERT_TAIL(&memory->entries, entry, by_use);
}

/* ---- Remembering ---- */

static bool is_shown(const Tokenizer *tokenizer, const SampledAnswer *answer, int32_t token)
{
    return !answer->skip_special_tokens || !tokenizer_is_special(tokenizer, token) ||
           tokens_contain(&answer->markers, token);
}

static void decode(const Tokenizer *tokenizer, const SampledAnswer *answer, size_t first,
                   size_t end, Buffer *text)
{
    Tokens shown = {0};
    for (size_t i = first; i < end; i++) {
        if (is_shown(tokenizer, answer, answer->ids[i])) {
            tokens_push(&shown, answer->ids[i]);
        }
    }
    tokenizer_decode(tokenizer, shown.ids, shown.count, false, text);
    tokens_free(&shown);
}

/* Saved state ends before the last token, so that one is left out, and a client need not keep its
 * text. It stays only if it goes on with a character that the others began. Gives the text of the
 * tokens that count, and returns their number. */
static size_t decode_needed(const Tokenizer *tokenizer, const SampledAnswer *answer, Buffer *text)
{
    size_t count = answer->count;
    Buffer apart = {0};
    decode(tokenizer, answer, 0, count - 1, &apart);
    size_t before_last = apart.size;
    decode(tokenizer, answer, count - 1, count, &apart);
    decode(tokenizer, answer, 0, count, text);
    bool splits_character = apart.size != text->size;
    buffer_free(&apart);
    if (splits_character) {
        return count;
    }
    buffer_truncate(text, before_last);
    return count - 1;
}

/* With the first `count` tokens, and the prompt's key. */
static AnswerEntry *new_entry(const AnswerPlace *place, const SampledAnswer *answer, size_t count)
{
    const Tokenizer *tokenizer = place->memory->tokenizer;
    AnswerEntry *entry = memory_new(1, answer_entry_bytes(count));
    entry->key = place->key;
    entry->start = place->key.size;
    entry->count = count;
    for (size_t i = 0; i < count; i++) {
        int32_t token = answer->ids[i];
        entry->ids[i] = token;
        entry->shown_specials +=
            tokenizer_is_special(tokenizer, token) && is_shown(tokenizer, answer, token);
    }
    return entry;
}

/* NULL for an answer that must not be recalled. */
static AnswerEntry *entry_by_text(const AnswerPlace *place, const SampledAnswer *answer)
{
    const Tokenizer *tokenizer = place->memory->tokenizer;
    Buffer text = {0};
    AnswerEntry *entry = new_entry(place, answer, decode_needed(tokenizer, answer, &text));
    key_extend(&entry->key, text.data, text.size);
    buffer_free(&text);

    bool hides_tokens = false;
    for (size_t i = 0; i < entry->count; i++) {
        size_t size = 0;
        tokenizer_bytes(tokenizer, entry->ids[i], &size);
        hides_tokens = hides_tokens || size == 0 || !is_shown(tokenizer, answer, entry->ids[i]);
    }
    /* Nothing marks an answer in a plain prompt, whose author decides on its control tokens. */
    if (entry->key.size == entry->start || (hides_tokens && !place->is_chat)) {
        free(entry);
        return NULL;
    }
    return entry;
}

/* NULL unless the answer has calls, all of which the client got. */
static AnswerEntry *entry_by_meaning(const AnswerPlace *place, const SampledAnswer *answer)
{
    if (!answer->parts || answer->parts->call_count == 0 || answer->parts->dropped_calls) {
        return NULL;
    }
    AnswerEntry *entry = new_entry(place, answer, answer->count - 1);
    entry->by_meaning = true;
    entry->meaning = meaning_of(answer->parts, answer->think_tags);
    entry->reasoning = answer->reasoning;
    return entry;
}

static AnswerEntry *find_same(Bucket *bucket, const AnswerEntry *entry)
{
    const TextKey *key = &entry->key;
    AnswerEntry *other = NULL;
    LIST_FOREACH(other, bucket, in_bucket)
    {
        if (other->start == entry->start && other->key.size == key->size &&
            digest_equal(&other->meaning, &entry->meaning) &&
            key_starts(&other->key, &key->blocks, key->rest, TEXT_BLOCK_BYTES)) {
            break;
        }
    }
    return other;
}

/* Takes over the entry. False if it had one for the same text. */
static bool insert(AnswerMemory *memory, AnswerEntry *entry)
{
    pthread_mutex_lock(&memory->lock);
    Bucket *bucket = bucket_of(memory, &entry->key.blocks);
    /* The older tokens stand, since a conversation may have gone on from them. */
    AnswerEntry *older = find_same(bucket, entry);
    if (older) {
        touch(memory, older);
        free(entry);
    } else {
        forget_down_to(memory, memory->limits.max_bytes - answer_entry_bytes(entry->count));
        LIST_INSERT_HEAD(bucket, entry, in_bucket);
        TAILQ_INSERT_TAIL(&memory->entries, entry, by_use);
        memory->bytes += answer_entry_bytes(entry->count);
    }
    pthread_mutex_unlock(&memory->lock);
    return !older;
}

/* Takes over the entry, which may be NULL. */
static void keep(AnswerMemory *memory, AnswerEntry *entry)
{
    if (!entry) {
        return;
    }
    /* Once the entry is in, another thread may forget it. */
    Buffer bytes = {0};
    if (memory->sink) {
        answer_entry_write(entry, &memory->vocabulary, &bytes);
    }
    if (insert(memory, entry) && memory->sink) {
        memory->sink(memory->sink_context, bytes.data, bytes.size);
    }
    buffer_free(&bytes);
}

void answer_remember(const AnswerPlace *place, const SampledAnswer *answer)
{
    AnswerMemory *memory = place->memory;
    if (!memory || answer->count < 2 ||
        answer_entry_bytes(answer->count) > memory->limits.max_bytes) {
        return;
    }
    if (place->is_chat || answer->count >= memory->limits.min_plain_tokens) {
        keep(memory, entry_by_text(place, answer));
        keep(memory, entry_by_meaning(place, answer));
    }
}

/* ---- Beyond the process ---- */

void answer_memory_export(AnswerMemory *memory, AnswerSink *sink, void *context)
{
    memory->sink = sink;
    memory->sink_context = context;
    memory->vocabulary = vocabulary_digest(memory->tokenizer);
}

bool answer_memory_import(AnswerMemory *memory, const void *bytes, size_t size)
{
    assert(memory->sink);
    AnswerEntry *entry = answer_entry_read(bytes, size, &memory->vocabulary);
    if (!entry || answer_entry_bytes(entry->count) > memory->limits.max_bytes) {
        free(entry);
        return false;
    }
    insert(memory, entry);
    return true;
}

/* ---- Recalling ---- */

/* Those that end in the block after the whole ones `before`, with which `after` begins. */
static void recall_in_block(AnswerMemory *memory, const TextKey *before, const char *after,
                            size_t size, Recall *recall)
{
    pthread_mutex_lock(&memory->lock);
    AnswerEntry *entry = NULL;
    LIST_FOREACH(entry, bucket_of(memory, &before->blocks), in_bucket)
    {
        /* An imported entry's size need not agree with its digest. */
        bool ends_here = entry->key.size / TEXT_BLOCK_BYTES == before->size / TEXT_BLOCK_BYTES;
        if (!ends_here || !key_starts(&entry->key, &before->blocks, after, size)) {
            continue;
        }
        recall->answers = memory_grow(recall->answers, &recall->capacity, recall->count + 1,
                                      sizeof *recall->answers);
        RecalledAnswer *answer = &recall->answers[recall->count++];
        *answer = (RecalledAnswer){
            .start = entry->start,
            .end = entry->key.size,
            .shown_specials = entry->shown_specials,
            .by_meaning = entry->by_meaning,
            .meaning = entry->meaning,
            .reasoning = entry->reasoning,
        };
        tokens_append(&answer->tokens, entry->ids, entry->count);
        touch(memory, entry);
    }
    pthread_mutex_unlock(&memory->lock);
}

static int compare_answers(const void *left, const void *right)
{
    const RecalledAnswer *a = left;
    const RecalledAnswer *b = right;
    if (a->start != b->start) {
        return a->start < b->start ? -1 : 1;
    }
    return a->end != b->end ? (a->end < b->end) - (a->end > b->end) : a->by_meaning - b->by_meaning;
}

static void sort_answers(Recall *recall)
{
    if (recall->count > 1) {
        qsort(recall->answers, recall->count, sizeof *recall->answers, compare_answers);
    }
}

/* Of the answers that were found by their prompt alone, keeps those that the text goes on to mean,
 * and gives them their ends. They are sorted, so each place is read once. */
static void match_meanings(const RecallQuery *query, Recall *recall)
{
    size_t kept = 0;
    size_t read_at = SIZE_MAX;
    size_t size = 0;
    Digest meaning = {0};
    for (size_t i = 0; i < recall->count; i++) {
        RecalledAnswer answer = recall->answers[i];
        if (answer.by_meaning && answer.start != read_at && query->read_meaning) {
            read_at = answer.start;
            size = query->read_meaning(query->context, read_at, answer.reasoning, &meaning);
        }
        if (answer.by_meaning && (size == 0 || !digest_equal(&meaning, &answer.meaning))) {
            tokens_free(&answer.tokens);
            continue;
        }
        answer.end += answer.by_meaning ? size : 0;
        recall->answers[kept++] = answer;
    }
    recall->count = kept;
}

Recall answers_recall(AnswerMemory *memory, const RecallQuery *query)
{
    Recall recall = {.next = {.memory = memory, .is_chat = query->is_chat}};
    if (!memory) {
        return recall;
    }
    /* The first link starts from a value that no hash gives, so no salt can pose as text. */
    TextKey *key = &recall.next.key;
    const char *salt = query->salt ? query->salt : "";
    key->blocks = digest_extend((Digest){{query->is_chat}}, salt, strlen(salt));
    for (size_t start = 0; start <= query->size; start += TEXT_BLOCK_BYTES) {
        size_t size = MIN(query->size - start, (size_t)TEXT_BLOCK_BYTES);
        recall_in_block(memory, key, query->text + start, size, &recall);
        key_extend(key, query->text + start, size);
    }
    sort_answers(&recall);
    match_meanings(query, &recall);
    sort_answers(&recall);
    return recall;
}

void recall_free(Recall *recall)
{
    for (size_t i = 0; i < recall->count; i++) {
        tokens_free(&recall->answers[i].tokens);
    }
    free(recall->answers);
    *recall = (Recall){0};
}
