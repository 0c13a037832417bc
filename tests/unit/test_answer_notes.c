/* Notes on the disk, and what they carry over a restart: remembered answers, and which images
 * decode. */
#include "support/testing.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "cache/disk/disk.h"
#include "engine/answer_notes.h"
#include "engine/sight.h"
#include "support/byte_tokenizer.h"
#include "support/disk_testing.h"
#include "support/fake_tower.h"

#define PROMPT "A prompt that is longer than one block of text, which has 64 bytes in it: "

static const int32_t SAMPLED[] = {'a', 'b', 'c', BYTE_TOKENIZER_END};

static void append(void *buffer, const void *bytes, size_t size)
{
    buffer_append(buffer, bytes, size);
}

static bool has_notes(Disk *disk, size_t max_bytes, const char *expected)
{
    Buffer notes = {0};
    disk_read_notes(disk, max_bytes, append, &notes);
    bool is_equal = strcmp(buffer_text(&notes), expected) == 0;
    buffer_free(&notes);
    return is_equal;
}

/* ---- Notes ---- */

static void test_the_newest_notes_come_back_in_order(void **state)
{
    DiskRig *rig = *state;
    rig->options.max_bytes = 16 * 4 * (64 + 1);
    Disk *disk = rig_open(rig);
    for (const char *letter = "abcdef"; *letter; letter++) {
        disk_add_note(disk, letter, 1);
    }
    disk_close(disk);
    disk = rig_open(rig);
    assert_true(has_notes(disk, SIZE_MAX, "cdef"));
    assert_true(has_notes(disk, 2, "ef"));
    rig_sql(rig, "notes.sqlite", "UPDATE note SET content = x'58' WHERE content = x'64'");
    assert_true(has_notes(disk, SIZE_MAX, "cef"));
    disk_close(disk);

    rig->options.identity.bytes[0]++;
    disk = rig_open(rig);
    assert_true(has_notes(disk, SIZE_MAX, ""));
    disk_close(disk);
}

static void test_a_note_is_stored_without_a_close(void **state)
{
    DiskRig *rig = *state;
    pid_t child = fork();
    if (child == 0) {
        disk_add_note(rig_open(rig), "kept", 4);
        sleep(30);
        _exit(0);
    }
    Disk *disk = rig_open(rig);
    for (int tries = 0; tries < 2000 && !has_notes(disk, SIZE_MAX, "kept"); tries++) {
        usleep(5000);
    }
    disk_close(disk);
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    disk = rig_open(rig);
    assert_true(has_notes(disk, SIZE_MAX, "kept"));
    disk_close(disk);
}

/* ---- Answers ---- */

static AnswerMemory *new_memory(const Tokenizer *tokenizer)
{
    return answer_memory_create(tokenizer, (AnswerLimits){.max_bytes = 1 << 20});
}

static Recall recall_in(AnswerMemory *memory, const char *text)
{
    return answers_recall(memory, &(RecallQuery){.text = text, .size = strlen(text)});
}

static void remember(AnswerMemory *memory)
{
    Recall recall = recall_in(memory, PROMPT);
    answer_remember(&recall.next,
                    &(SampledAnswer){SAMPLED, COUNT_OF(SAMPLED), .skip_special_tokens = true});
    recall_free(&recall);
}

static bool recalls(AnswerMemory *memory)
{
    Recall recall = recall_in(memory, PROMPT "abc, and so on");
    bool is_found = recall.count == 1;
    if (is_found) {
        assert_int_equal(recall.answers[0].start, strlen(PROMPT));
        assert_int_equal(recall.answers[0].end, strlen(PROMPT "abc"));
        assert_int_equal(recall.answers[0].tokens.count, 3);
        assert_memory_equal(recall.answers[0].tokens.ids, SAMPLED, 3 * sizeof *SAMPLED);
    }
    recall_free(&recall);
    return is_found;
}

static void test_an_answer_outlives_the_process_and_is_stored_once(void **state)
{
    DiskRig *rig = *state;
    Tokenizer *tokenizer = byte_tokenizer_create();
    for (int run = 0; run < 3; run++) {
        AnswerMemory *memory = new_memory(tokenizer);
        Disk *disk = rig_open(rig);
        answer_notes_connect(memory, disk);
        assert_int_equal(recalls(memory), run > 0);
        remember(memory);
        disk_close(disk);
        answer_memory_free(memory);
    }
    assert_int_equal(rig_sql(rig, "notes.sqlite", "SELECT count(*) FROM note"), 1);
    tokenizer_free(tokenizer);
}

/* By docs/disk-format.md, which every later release must read. */
static Buffer version_1_record(const Tokenizer *tokenizer)
{
    Buffer tokens = {0};
    for (int32_t id = 0; id < BYTE_TOKENIZER_SIZE; id++) {
        size_t size = 0;
        const char *bytes = tokenizer_bytes(tokenizer, id, &size);
        buffer_append(&tokens, (uint32_t[]){size, tokenizer_is_special(tokenizer, id)}, 8);
        buffer_append(&tokens, bytes, size);
    }
    Digest vocabulary = digest_extend((Digest){0}, tokens.data, tokens.size);
    buffer_free(&tokens);

    const char text[128] = PROMPT "abc";
    Digest blocks = digest_extend(digest_extend((Digest){0}, "", 0), text, 64);
    Buffer record = {0};
    buffer_append(&record, &(uint64_t){1}, 8);
    buffer_append(&record, &vocabulary, 32);
    buffer_append(&record, &blocks, 32);
    buffer_append(&record, text + 64, 64);
    buffer_append(&record, (uint64_t[]){strlen(text), strlen(PROMPT), 0}, 24);
    buffer_append(&record, (char[8 + 32]){0}, 8 + 32);
    buffer_append(&record, SAMPLED, 3 * sizeof *SAMPLED);
    return record;
}

static void test_version_1_of_an_answer_is_read(void **state)
{
    (void)state;
    Tokenizer *tokenizer = byte_tokenizer_create();
    AnswerMemory *memory = new_memory(tokenizer);
    Buffer exported = {0};
    answer_memory_export(memory, append, &exported);
    Buffer record = version_1_record(tokenizer);

    const size_t version = 0;
    const size_t vocabulary = 8;
    const size_t refused[] = {version, vocabulary};
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        record.data[refused[i]]++;
        assert_false(answer_memory_import(memory, record.data, record.size));
        record.data[refused[i]]--;
    }
    assert_false(recalls(memory));
    assert_true(answer_memory_import(memory, record.data, record.size));
    assert_true(recalls(memory));
    assert_int_equal(exported.size, 0);
    buffer_free(&record);
    answer_memory_free(memory);
    tokenizer_free(tokenizer);
}

static void test_no_bytes_give_an_answer_outside_the_text(void **state)
{
    (void)state;
    Tokenizer *tokenizer = byte_tokenizer_create();
    AnswerMemory *memory = new_memory(tokenizer);
    answer_memory_export(memory, append, NULL);
    Buffer record = version_1_record(tokenizer);
    for (size_t size = 0; size < record.size; size++) {
        char *start = memory_copy(record.data, size);
        assert_int_equal(answer_memory_import(memory, start, size), size > 200 && size % 4 == 0);
        free(start);
    }
    for (size_t bit = 0; bit < 8 * record.size; bit++) {
        record.data[bit / 8] ^= 1 << bit % 8;
        answer_memory_import(memory, record.data, record.size);
        record.data[bit / 8] ^= 1 << bit % 8;
    }
    Recall recall = recall_in(memory, PROMPT "abc");
    assert_true(recall.count > 1);
    for (size_t i = 0; i < recall.count; i++) {
        const RecalledAnswer *answer = &recall.answers[i];
        assert_true(answer->start < answer->end && answer->end <= strlen(PROMPT "abc"));
        assert_true(answer->tokens.count > 0);
    }
    recall_free(&recall);
    buffer_free(&record);
    answer_memory_free(memory);
    tokenizer_free(tokenizer);
}

/* ---- Images ---- */

/* In a process of its own, as it were. */
static bool vetting_decodes(DiskRig *rig, int look)
{
    Sight sight = {.sound = sound_images_new()};
    sight_connect(&sight, rig_open(rig));
    PromptImage *image = fake_image_open(0, look);
    Error error;
    assert_true(sight_vet(&sight, image, &error));
    bool is_decoded = prompt_image_patches(image) != NULL;
    prompt_image_release(image);
    disk_close(sight.disk);
    sound_images_free(sight.sound);
    return is_decoded;
}

static void test_an_image_is_not_decoded_again_after_a_restart(void **state)
{
    assert_true(vetting_decodes(*state, 0));
    assert_false(vetting_decodes(*state, 0));
    assert_true(vetting_decodes(*state, 1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIGGED(test_the_newest_notes_come_back_in_order),
        RIGGED(test_a_note_is_stored_without_a_close),
        RIGGED(test_an_answer_outlives_the_process_and_is_stored_once),
        RIGGED(test_version_1_of_an_answer_is_read),
        RIGGED(test_no_bytes_give_an_answer_outside_the_text),
        RIGGED(test_an_image_is_not_decoded_again_after_a_restart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
