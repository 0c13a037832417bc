/* The disk tier when nothing goes wrong: what is found, and what is evicted. */
#include "support/testing.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "cache/disk/disk.h"
#include "support/disk_testing.h"
#include "support/scratch.h"

static int longest(const DiskRig *rig, Disk *disk, Story story, int rows)
{
    Found found;
    return rig_find(rig, disk, story, (CacheQuery){.rows = rows}, &found);
}

/* ---- Finding ---- */

static void test_a_checkpoint_outlives_the_process(void **state)
{
    DiskRig *rig = *state;
    Disk *disk = rig_open(rig);
    CheckpointLabel label = {CHECKPOINT_RESPONSE, (uint64_t)1 << 62, 77, 100};
    write_ok(rig, disk, (Story){.seed = 1, .prompt = 100}, 200, label);
    disk_close(disk);

    disk = rig_open(rig);
    Found found;
    assert_int_equal(rig_find(rig, disk, A, (CacheQuery){.rows = 500}, &found), 200);
    assert_int_equal(found.manifest.label.kind, label.kind);
    assert_int_equal(found.manifest.label.request, label.request);
    assert_int_equal(found.manifest.label.previous_turn, 77);
    assert_int_equal(found.manifest.label.last_user, 100);
    assert_int_equal(found.pages[0].types, 0);
    assert_int_equal(found.pages[1].types, ~(RowTypes)0 << 36);
    assert_int_equal(found.pages[3].types, 0xFF);
    assert_int_equal(rig_read(rig, disk, &found.manifest), 200);
    assert_int_equal(rig_times_logged(rig, "disk cache:"), 2);
    disk_close(disk);
}

static void test_the_longest_checkpoint_in_range_is_found(void **state)
{
    DiskRig *rig = *state;
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, (Story){.seed = 1, .prompt = 10}, 20, RESPONSE);
    write_ok(rig, disk, A, PAGES(2), MESSAGE);
    write_ok(rig, disk, A, PAGES(9), MESSAGE);
    write_ok(rig, disk, (Story){.seed = 1, .prompt = 580}, 590, RESPONSE);
    write_ok(rig, disk, (Story){.seed = 2, .fork = 585, .prompt = 580}, 600, RESPONSE);

    const int cases[][3] = {{0, 2000, 590}, {0, 590, 590},   {0, 589, 576},   {0, 575, 128},
                            {0, 127, 20},   {0, 19, 0},      {589, 900, 590}, {590, 900, 0},
                            {128, 575, 0},  {127, 575, 128}, {900, 100, 0},   {0, 0, 0}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Found found;
        CacheQuery query = {.beyond = cases[i][0], .rows = cases[i][1]};
        assert_int_equal(rig_find(rig, disk, A, query, &found), cases[i][2]);
    }
    assert_int_equal(rig_restore(rig, disk, (Story){.seed = 3, .fork = 500}), 0);
    assert_int_equal(rig_restore(rig, disk, B), 0);
    disk_close(disk);
}

static void test_row_types_are_taken_from_whole_responses_only(void **state)
{
    DiskRig *rig = *state;
    Disk *disk = rig_open(rig);
    Story answered = {.seed = 1, .prompt = 70};
    write_ok(rig, disk, answered, PAGES(3), MESSAGE);
    write_ok(rig, disk, answered, 100, RESPONSE);
    Found found;
    CacheQuery by_types = {.rows = 500, .match = MATCH_TYPES};
    assert_int_equal(longest(rig, disk, A, 500), 100);
    assert_int_equal(rig_find(rig, disk, answered, by_types, &found), PAGES(3));
    assert_int_equal(rig_find(rig, disk, A, by_types, &found), 0);
    assert_int_equal(rig_find(rig, disk, (Story){.seed = 1, .prompt = 71}, by_types, &found), 0);
    disk_close(disk);
}

static void test_without_snapshots_every_page_is_a_checkpoint(void **state)
{
    DiskRig *rig = *state;
    rig->options.snapshot_bytes = 0;
    Disk *disk = rig_open(rig);
    Story answered = {.seed = 1, .fork = 150, .prompt = 200};
    write_ok(rig, disk, answered, 400, RESPONSE);
    assert_int_equal(rig_restore(rig, disk, answered), 400);
    assert_int_equal(rig_restore(rig, disk, (Story){.seed = 2, .fork = 150}), PAGES(2));

    Found found;
    assert_int_equal(rig_find(rig, disk, answered, (CacheQuery){.rows = 399}, &found), PAGES(3));
    assert_int_equal(found.manifest.label.kind, CHECKPOINT_NONE);
    CacheQuery query = {.rows = 399, .match = MATCH_TYPES};
    assert_int_equal(rig_find(rig, disk, answered, query, &found), PAGES(6));
    query.beyond = PAGES(6);
    assert_int_equal(rig_find(rig, disk, answered, query, &found), 0);
    disk_close(disk);
}

static void test_another_model_or_layout_never_hits(void **state)
{
    DiskRig *rig = *state;
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, A, PAGES(2), MESSAGE);
    disk_close(disk);

    DiskOptions same = rig->options;
    DiskOptions others[] = {same, same, same, same};
    others[0].identity.bytes[5]++;
    others[1].page_bytes++;
    others[2].snapshot_bytes++;
    others[3].snapshot_bytes = 0;
    for (size_t i = 0; i <= COUNT_OF(others); i++) {
        rig->options = i < COUNT_OF(others) ? others[i] : same;
        disk = rig_open(rig);
        assert_int_equal(rig_restore(rig, disk, A), i < COUNT_OF(others) ? 0 : PAGES(2));
        disk_close(disk);
    }
}

static void test_turns_share_pages_and_unwanted_blocks_are_not_read(void **state)
{
    DiskRig *rig = *state;
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, A, PAGES(3), (CheckpointLabel){CHECKPOINT_BRANCH, 1, 0, 0});
    write_ok(rig, disk, A, PAGES(5), MESSAGE);
    write_ok(rig, disk, A, PAGES(3), (CheckpointLabel){CHECKPOINT_MESSAGE, 9, 0, 0});
    assert_int_equal(rig_count(rig, RIG_BLOCKS), 5 + 2 * 2);

    Found found;
    assert_int_equal(rig_find(rig, disk, A, (CacheQuery){.rows = PAGES(4)}, &found), PAGES(3));
    assert_int_equal(found.manifest.label.kind, CHECKPOINT_BRANCH);
    assert_int_equal(found.manifest.label.request, 9);

    Files files = rig_files(rig, RIG_BLOCKS);
    for (size_t i = 0; i < files.count; i++) {
        unlink(files.paths[i]);
    }
    files_free(&files);
    assert_true(disk_read(disk, &found.manifest, (void *[5]){0}));
    write_ok(rig, disk, A, PAGES(5), MESSAGE);
    assert_int_equal(rig_restore(rig, disk, A), PAGES(5));
    disk_close(disk);
}

/* ---- Evicting ---- */

static void test_the_least_recently_used_goes_first(void **state)
{
    DiskRig *rig = *state;
    rig_limit_blocks(rig, 12);
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, A, PAGES(2), MESSAGE);
    write_ok(rig, disk, B, PAGES(2), MESSAGE);
    write_ok(rig, disk, C, PAGES(2), MESSAGE);
    assert_int_equal(rig_restore(rig, disk, A), PAGES(2));
    write_ok(rig, disk, B, PAGES(2), MESSAGE);
    write_ok(rig, disk, (Story){.seed = 4}, PAGES(2), MESSAGE);
    assert_int_equal(rig_count(rig, RIG_BLOCKS), 12);
    assert_int_equal(rig_restore(rig, disk, C), 0);
    assert_int_equal(rig_restore(rig, disk, A), PAGES(2));
    assert_int_equal(rig_restore(rig, disk, B), PAGES(2));
    disk_close(disk);
}

static void test_what_cannot_fit_evicts_nothing(void **state)
{
    DiskRig *rig = *state;
    rig_limit_blocks(rig, 8);
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, A, PAGES(6), MESSAGE);
    for (int i = 0; i < 3; i++) {
        assert_false(rig_write(rig, disk, B, PAGES(7), MESSAGE));
    }
    assert_int_equal(rig_times_logged(rig, "raise --cache-disk"), 1);
    assert_int_equal(rig_restore(rig, disk, A), PAGES(6));
    disk_close(disk);
}

static void test_without_snapshots_a_prefix_shrinks_from_its_end(void **state)
{
    DiskRig *rig = *state;
    rig->options.snapshot_bytes = 0;
    rig_limit_blocks(rig, 12);
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, A, PAGES(8), (CheckpointLabel){0});
    write_ok(rig, disk, B, PAGES(4), (CheckpointLabel){0});
    assert_int_equal(longest(rig, disk, A, PAGES(2)), PAGES(2));
    write_ok(rig, disk, C, PAGES(3), (CheckpointLabel){0});
    assert_int_equal(rig_count(rig, RIG_BLOCKS), 12);
    write_ok(rig, disk, C, PAGES(7), (CheckpointLabel){0});
    assert_int_equal(rig_restore(rig, disk, A), PAGES(2));
    assert_int_equal(rig_restore(rig, disk, B), PAGES(3));
    disk_close(disk);
}

static void test_one_limit_covers_all_models(void **state)
{
    DiskRig *rig = *state;
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, A, PAGES(4), MESSAGE);
    write_ok(rig, disk, B, PAGES(4), MESSAGE);
    disk_close(disk);

    rig->options.identity.bytes[0]++;
    rig_limit_blocks(rig, 8);
    disk = rig_open(rig);
    assert_true(rig_count_becomes(rig, RIG_BLOCKS, 6));
    write_ok(rig, disk, A, PAGES(1), MESSAGE);
    assert_int_equal(rig_count(rig, RIG_BLOCKS), 3);
    disk_close(disk);
}

/* The page counts of A's checkpoints, as bits. */
static unsigned checkpoints_of_a(const DiskRig *rig, Disk *disk)
{
    unsigned bits = 0;
    for (int rows = longest(rig, disk, A, PAGES(30)); rows > 0;
         rows = longest(rig, disk, A, rows - 1)) {
        bits |= 1U << (rows / PAGE_TOKENS);
    }
    return bits;
}

/* B is older than all of them, but superseded ones go before it. */
static void test_a_conversation_supersedes_what_it_has_left_behind(void **state)
{
    DiskRig *rig = *state;
    rig_limit_blocks(rig, 3 + 8 + 8 * 2);
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, B, PAGES(1), (CheckpointLabel){CHECKPOINT_MESSAGE, 99, 0, 0});
    const struct {
        CheckpointKind kind;
        int turn;
    } saved[] = {
        {CHECKPOINT_INSTRUCTIONS, 1}, {CHECKPOINT_SPACED, 1},   {CHECKPOINT_MESSAGE, 1},
        {CHECKPOINT_RESPONSE, 1},     {CHECKPOINT_BRANCH, 2},   {CHECKPOINT_RESPONSE, 2},
        {CHECKPOINT_RESPONSE, 3},     {CHECKPOINT_RESPONSE, 4},
    };
    for (int i = 0; i < 8; i++) {
        CheckpointLabel label = {saved[i].kind, saved[i].turn, saved[i].turn - 1, PAGES(3)};
        write_ok(rig, disk, A, PAGES(i + 1), label);
    }
    write_ok(rig, disk, C, PAGES(4), (CheckpointLabel){CHECKPOINT_MESSAGE, 98, 0, 0});
    assert_int_equal(rig_restore(rig, disk, B), PAGES(1));
    assert_int_equal(checkpoints_of_a(rig, disk), 1 << 1 | 1 << 3 | 1 << 5 | 1 << 7 | 1 << 8);

    /* With a new user message, the one before is no longer kept. */
    assert_int_equal(rig_restore(rig, disk, B), PAGES(1));
    write_ok(rig, disk, A, PAGES(9), (CheckpointLabel){CHECKPOINT_RESPONSE, 5, 4, PAGES(8)});
    assert_int_equal(checkpoints_of_a(rig, disk), 1 << 1 | 1 << 5 | 1 << 8 | 1 << 9);
    assert_int_equal(rig_restore(rig, disk, C), PAGES(4));
    disk_close(disk);
}

static void test_a_side_request_supersedes_nothing_that_the_main_one_needs(void **state)
{
    DiskRig *rig = *state;
    rig_limit_blocks(rig, 3 + 4 + 3);
    Disk *disk = rig_open(rig);
    Story main = {.seed = 1, .fork = PAGES(2)};
    write_ok(rig, disk, B, PAGES(1), (CheckpointLabel){CHECKPOINT_MESSAGE, 99, 0, 0});
    write_ok(rig, disk, main, PAGES(2), (CheckpointLabel){CHECKPOINT_RESPONSE, 2, 1, 0});
    write_ok(rig, disk, (Story){.seed = 5, .fork = PAGES(2)}, PAGES(3),
             (CheckpointLabel){CHECKPOINT_RESPONSE, 3, 2, 0});
    write_ok(rig, disk, C, PAGES(1), (CheckpointLabel){CHECKPOINT_MESSAGE, 98, 0, 0});
    assert_int_equal(rig_restore(rig, disk, main), PAGES(2));
    assert_int_equal(rig_restore(rig, disk, B), 0);
    disk_close(disk);
}

/* The main conversation's answer ends inside a page, so it is no block of the sub-agent's. */
static void test_a_sub_agent_supersedes_nothing_that_the_main_one_needs(void **state)
{
    DiskRig *rig = *state;
    rig_limit_blocks(rig, 3 + 4 + 4 + 3 * 2 + 3);
    Disk *disk = rig_open(rig);
    Story main = {.seed = 1, .fork = PAGES(2) - 1};
    Story agent = {.seed = 5, .fork = PAGES(2) - 1};
    write_ok(rig, disk, B, PAGES(1), (CheckpointLabel){CHECKPOINT_MESSAGE, 99, 0, 0});
    write_ok(rig, disk, main, PAGES(2) - 1, (CheckpointLabel){CHECKPOINT_RESPONSE, 2, 1, 0});
    for (int turn = 3; turn <= 6; turn++) {
        CheckpointLabel label = {CHECKPOINT_RESPONSE, turn, turn - 1, PAGES(2) + 1};
        write_ok(rig, disk, agent, PAGES(turn), label);
    }
    write_ok(rig, disk, C, PAGES(1), (CheckpointLabel){CHECKPOINT_MESSAGE, 98, 0, 0});
    assert_int_equal(rig_restore(rig, disk, main), PAGES(2) - 1);
    disk_close(disk);
}

static void test_instructions_in_use_are_kept(void **state)
{
    DiskRig *rig = *state;
    rig_limit_blocks(rig, 3 + 3 + 3);
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, A, PAGES(1), (CheckpointLabel){CHECKPOINT_INSTRUCTIONS, 1, 0, 0});
    write_ok(rig, disk, B, PAGES(1), (CheckpointLabel){CHECKPOINT_MESSAGE, 2, 0, 0});
    write_ok(rig, disk, A, PAGES(3), (CheckpointLabel){CHECKPOINT_MESSAGE, 3, 0, 0});
    assert_int_equal(checkpoints_of_a(rig, disk), 1 << 1 | 1 << 3);
    assert_int_equal(rig_restore(rig, disk, B), 0);
    disk_close(disk);
}

static void test_older_arithmetic_is_reclaimed_and_newer_left_alone(void **state)
{
    DiskRig *rig = *state;
    Disk *disk = rig_open(rig);
    for (int pages = 1; pages <= 4; pages++) {
        write_ok(rig, disk, (Story){.seed = pages}, PAGES(pages), MESSAGE);
    }
    disk_close(disk);
    rig_sql(rig, "index.sqlite",
            "UPDATE checkpoint SET arithmetic = arithmetic + iif(row_count < 192, -1, row_count = "
            "256)");
    disk = rig_open(rig);
    assert_true(rig_count_becomes(rig, RIG_BLOCKS, 5 + 6));
    assert_int_equal(rig_restore(rig, disk, A), 0);
    assert_int_equal(rig_restore(rig, disk, C), PAGES(3));
    disk_close(disk);
}

static void test_a_version_that_changed_other_devices_alone_keeps_the_cache(void **state)
{
    DiskRig *rig = *state;
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, A, PAGES(1), MESSAGE);
    write_ok(rig, disk, C, PAGES(3), MESSAGE);
    disk_close(disk);
    rig_sql(rig, "index.sqlite",
            "UPDATE checkpoint SET arithmetic = arithmetic - iif(row_count = 64, 2, 1)");
    rig->options.arithmetic--;
    disk = rig_open(rig);
    assert_true(rig_count_becomes(rig, RIG_BLOCKS, 5));
    assert_int_equal(rig_restore(rig, disk, A), 0);
    assert_int_equal(rig_restore(rig, disk, C), PAGES(3));
    disk_close(disk);
}

/* ---- The folder ---- */

static void test_all_files_are_private(void **state)
{
    DiskRig *rig = *state;
    mode_t mask = umask(0);
    assert_int_equal(mkdir(rig->inner, 0777), 0);
    Disk *disk = rig_open(rig);
    write_ok(rig, disk, A, PAGES(1), MESSAGE);
    disk_add_note(disk, "note", 4);
    disk_close(disk);
    umask(mask);

    const char *patterns[] = {".", "*", RIG_BLOCKS};
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        Files files = rig_files(rig, patterns[i]);
        assert_true(files.count > 0);
        for (size_t k = 0; k < files.count; k++) {
            struct stat status;
            assert_int_equal(stat(files.paths[k], &status), 0);
            assert_int_equal(status.st_mode & 0777, S_ISDIR(status.st_mode) ? 0700 : 0600);
        }
        files_free(&files);
    }
}

static void assert_refused(DiskOptions options, const char *folder, const char *reason)
{
    Error error;
    options.folder = folder;
    assert_null(disk_open(&options, &error));
    assert_error_mentions(error, "--cache-dir");
    assert_error_mentions(error, reason);
}

static void test_a_folder_that_cannot_be_ours_is_refused(void **state)
{
    DiskRig *rig = *state;
    char *file = scratch_write(rig->folder, "file", "", 0);
    assert_refused(rig->options, file, "cannot make");
    free(file);
    assert_refused(rig->options, "", "empty");
    char *long_name = string_format("%s/%0250d/%0250d", rig->folder, 0, 0);
    assert_refused(rig->options, long_name, "too long");
    free(long_name);

    assert_int_equal(symlink(rig->folder, rig->inner), 0);
    assert_refused(rig->options, rig->folder, "is a link");
    assert_int_equal(unlink(rig->inner), 0);

    /* Root can write anywhere, and only root can give a folder away. */
    assert_int_equal(mkdir(rig->inner, 0500), 0);
    if (geteuid() != 0) {
        assert_refused(rig->options, rig->folder, "cannot write");
    } else if (chown(rig->inner, 12345, 12345) == 0) {
        assert_refused(rig->options, rig->folder, "another user");
    }
}

static void test_missing_folders_are_made(void **state)
{
    DiskRig *rig = *state;
    char *deep = string_format("%s/one/two", rig->folder);
    rig->options.folder = deep;
    disk_close(rig_open(rig));
    assert_true(folder_exists(deep));
    free(deep);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIGGED(test_a_checkpoint_outlives_the_process),
        RIGGED(test_the_longest_checkpoint_in_range_is_found),
        RIGGED(test_row_types_are_taken_from_whole_responses_only),
        RIGGED(test_without_snapshots_every_page_is_a_checkpoint),
        RIGGED(test_another_model_or_layout_never_hits),
        RIGGED(test_turns_share_pages_and_unwanted_blocks_are_not_read),
        RIGGED(test_the_least_recently_used_goes_first),
        RIGGED(test_what_cannot_fit_evicts_nothing),
        RIGGED(test_without_snapshots_a_prefix_shrinks_from_its_end),
        RIGGED(test_one_limit_covers_all_models),
        RIGGED(test_a_conversation_supersedes_what_it_has_left_behind),
        RIGGED(test_a_side_request_supersedes_nothing_that_the_main_one_needs),
        RIGGED(test_a_sub_agent_supersedes_nothing_that_the_main_one_needs),
        RIGGED(test_instructions_in_use_are_kept),
        RIGGED(test_older_arithmetic_is_reclaimed_and_newer_left_alone),
        RIGGED(test_a_version_that_changed_other_devices_alone_keeps_the_cache),
        RIGGED(test_all_files_are_private),
        RIGGED(test_a_folder_that_cannot_be_ours_is_refused),
        RIGGED(test_missing_folders_are_made),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
