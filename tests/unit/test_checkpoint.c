#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "support/scratch.h"
#include "support/tensor_file.h"
#include "support/testing.h"
#include "weights/checkpoint.h"
#include "weights/quantize.h"

typedef struct {
    char *folder;
    TensorFile file;
    Checkpoint *checkpoint;
    Error error;
    /* What stream() has received. */
    Buffer values;
    Buffer scales;
    float global_scale;
    int rows;
    int pieces;
} Fixture;

static int set_up(void **state)
{
    Fixture *fixture = memory_new(1, sizeof *fixture);
    fixture->folder = scratch_create();
    *state = fixture;
    return 0;
}

static int tear_down(void **state)
{
    Fixture *fixture = *state;
    checkpoint_close(fixture->checkpoint);
    scratch_destroy(fixture->folder);
    buffer_free(&fixture->values);
    buffer_free(&fixture->scales);
    free(fixture);
    return 0;
}

static void write_text(const Fixture *fixture, const char *name, const char *text)
{
    free(scratch_write(fixture->folder, name, text, strlen(text)));
}

static void write_shard(Fixture *fixture, const char *name, const char *tensor)
{
    tensor_file_add(&fixture->file, tensor, "F32", "[1]", NULL, 4);
    tensor_file_write(&fixture->file, fixture->folder, name);
}

static bool try_open(Fixture *fixture)
{
    checkpoint_close(fixture->checkpoint);
    fixture->checkpoint = checkpoint_open(fixture->folder, &fixture->error);
    return fixture->checkpoint != NULL;
}

static void open_single(Fixture *fixture)
{
    tensor_file_write(&fixture->file, fixture->folder, "model.safetensors");
    assert_ok(try_open(fixture), fixture->error);
}

static void assert_refused(const Fixture *fixture, bool result, const char *message)
{
    assert_false(result);
    assert_error_mentions(fixture->error, message);
}

static bool collect(void *context, int first_row, const StoredRows *piece, Error *error)
{
    (void)error;
    Fixture *fixture = context;
    assert_int_equal(first_row, fixture->rows);
    assert_int_equal(first_row % STREAM_ROW_UNIT, 0);
    assert_true(first_row == 0 || piece->global_scale == fixture->global_scale);
    size_t elements = (size_t)piece->rows * (size_t)piece->columns;
    buffer_append(&fixture->values, piece->values, format_value_bytes(piece->format, elements));
    if (piece->scales) {
        buffer_append(&fixture->scales, piece->scales, format_scale_bytes(piece->format, elements));
    }
    fixture->global_scale = piece->global_scale;
    fixture->rows += piece->rows;
    fixture->pieces++;
    return true;
}

static bool stream(Fixture *fixture, const StoredMatrix *matrix, Format format)
{
    float largest = 0;
    if (format == FORMAT_NVFP4 && matrix->stored.format != format &&
        !checkpoint_measure(fixture->checkpoint, matrix, &largest, &fixture->error)) {
        return false;
    }
    RowSink sink = {
        .format = format,
        .global_scale = quantize_global_scale(format, largest),
        .write = collect,
        .context = fixture,
    };
    return checkpoint_stream(fixture->checkpoint, matrix, &sink, &fixture->error);
}

static bool find(Fixture *fixture, int rows, int columns, StoredMatrix *matrix)
{
    return checkpoint_find_matrix(fixture->checkpoint, "m", rows, columns, matrix, &fixture->error);
}

static void the_index_chooses_the_shards(void **state)
{
    Fixture *fixture = *state;
    write_shard(fixture, "one.safetensors", "a");
    write_shard(fixture, "blob", "b");
    write_shard(fixture, "consolidated.safetensors", "a");
    assert_refused(fixture, try_open(fixture), "tensor a is in both");

    write_text(fixture, "model.safetensors.index.json",
               "{\"weight_map\": {\"a\": \"one.safetensors\", \"b\": \"two.safetensors\"}}");
    assert_refused(fixture, try_open(fixture), "two.safetensors is missing");

    char *link = string_format("%s/two.safetensors", fixture->folder);
    assert_int_equal(symlink("blob", link), 0);
    free(link);
    assert_ok(try_open(fixture), fixture->error);
    assert_true(checkpoint_has(fixture->checkpoint, "a"));
    assert_true(checkpoint_has(fixture->checkpoint, "b"));

    write_shard(fixture, "model.safetensors", "c"); /* now the index is stale */
    assert_ok(try_open(fixture), fixture->error);
    assert_false(checkpoint_has(fixture->checkpoint, "a"));
    assert_true(checkpoint_has(fixture->checkpoint, "c"));
}

static void refuses_a_bad_index(void **state)
{
    Fixture *fixture = *state;
    static const char *const files[] = {"\"../x\"", "\"/x\"", "\"a/../../x\"", "\"\"", "3", "null"};
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        char *index = string_format("{\"weight_map\": {\"a\": %s}}", files[i]);
        write_text(fixture, "model.safetensors.index.json", index);
        free(index);
        assert_refused(fixture, try_open(fixture), "inside the model's folder");
    }
    write_text(fixture, "model.safetensors.index.json", "{}");
    assert_refused(fixture, try_open(fixture), "index.json: weight_map");
}

static void says_what_a_folder_has_instead(void **state)
{
    Fixture *fixture = *state;
    assert_refused(fixture, try_open(fixture), "--load-format dummy");
    write_text(fixture, "pytorch_model-00001-of-00002.bin", "");
    assert_refused(fixture, try_open(fixture), "PyTorch pickle");
    write_text(fixture, "model-q4.gguf", "");
    assert_refused(fixture, try_open(fixture), "model-q4.gguf is GGUF");
    write_shard(fixture, "adapter_model.safetensors", "a");
    assert_refused(fixture, try_open(fixture), "LoRA");
    write_text(fixture, "empty.safetensors", "");
    assert_refused(fixture, try_open(fixture), "only 0 bytes");

    char *path = string_format("%s/model.safetensors", fixture->folder);
    assert_int_equal(mkfifo(path, 0600), 0);
    free(path);
    assert_refused(fixture, try_open(fixture), "not a regular file");
}

static void reads_vectors_and_accounts_for_tensors(void **state)
{
    Fixture *fixture = *state;
    tensor_file_add(&fixture->file, "f16", "F16", "[2]", (uint16_t[]){0x3C00, 0xC100}, 4);
    tensor_file_add(&fixture->file, "nan", "BF16", "[2]", (uint16_t[]){0, 0x7FC0}, 4);
    tensor_file_add(&fixture->file, "mtp.norm", "F32", "[1]", NULL, 4);
    tensor_file_add(&fixture->file, "attention.k_proj.k_scale", "F32", "[]", NULL, 4);
    open_single(fixture);
    Checkpoint *checkpoint = fixture->checkpoint;
    Error *error = &fixture->error;
    float values[3];
    assert_refused(fixture, checkpoint_check_all_used(checkpoint, error), "tensor f16 (3 in all)");
    assert_ok(checkpoint_read_vector(checkpoint, "f16", 2, values, error), *error);
    assert_true(values[0] == 1 && values[1] == -2.5F);
    assert_refused(fixture, checkpoint_read_vector(checkpoint, "f16", 3, values, error),
                   "the shape [2], but config.json implies [3]");
    assert_refused(fixture, checkpoint_read_vector(checkpoint, "nan", 2, values, error),
                   "not finite");
    assert_refused(fixture, checkpoint_read_vector(checkpoint, "bias", 2, values, error),
                   "tensor bias is missing");
    assert_refused(fixture, checkpoint_check_all_used(checkpoint, error), "mtp.norm");
    assert_int_equal(checkpoint_skip(checkpoint, "mtp.*"), 1);
    assert_int_equal(checkpoint_skip(checkpoint, "mtp.*"), 0);
    assert_ok(checkpoint_check_all_used(checkpoint, error), *error);
}

/* Writes a module of 2 rows and 32 columns with its scales in another shard, and streams it. */
static bool load_nvfp4(Fixture *fixture, const char *scale_shape, uint8_t last_scale, float global)
{
    tensor_file_add(&fixture->file, "m.weight", "U8", "[2,16]", (uint8_t[32]){[31] = 0xF0}, 32);
    tensor_file_write(&fixture->file, fixture->folder, "1.safetensors");
    tensor_file_add(&fixture->file, "m.weight_scale", "F8_E4M3", scale_shape,
                    (uint8_t[]){1, 2, 3, last_scale}, 4);
    tensor_file_add(&fixture->file, "m.weight_scale_2", "F32", "[1]", &global, 4);
    tensor_file_add(&fixture->file, "m.input_scale", "F32", "[]", NULL, 4);
    tensor_file_write(&fixture->file, fixture->folder, "2.safetensors");
    assert_ok(try_open(fixture), fixture->error);
    StoredMatrix matrix;
    if (!find(fixture, 2, 32, &matrix)) {
        return false;
    }
    StoredMatrix last_row = stored_matrix_slice(&matrix, 1, 1);
    return stream(fixture, &last_row, FORMAT_NVFP4);
}

static void reads_and_checks_modelopt_nvfp4(void **state)
{
    Fixture *fixture = *state;
    assert_ok(load_nvfp4(fixture, "[2,2]", 0x7E, 0.5F), fixture->error);
    assert_memory_equal(fixture->scales.data, "\x03\x7E", 2);
    assert_int_equal((uint8_t)fixture->values.data[15], 0xF0);
    assert_true(fixture->global_scale == 0.5F);
    assert_ok(checkpoint_check_all_used(fixture->checkpoint, &fixture->error), fixture->error);

    assert_refused(fixture, load_nvfp4(fixture, "[4,1]", 0x38, 1), "m.weight_scale has the shape");
    assert_refused(fixture, load_nvfp4(fixture, "[2,2]", 0x7F, 1), "negative or NaN");
    assert_refused(fixture, load_nvfp4(fixture, "[2,2]", 0xB8, 1), "negative or NaN");
    assert_refused(fixture, load_nvfp4(fixture, "[2,2]", 0x38, NAN), "m.weight_scale_2");
    assert_refused(fixture, load_nvfp4(fixture, "[2,2]", 0x38, -1), "m.weight_scale_2");
}

static void refuses_other_formats_by_name(void **state)
{
    Fixture *fixture = *state;
    static const char *const cases[][3] = {
        {"U8", "m.pre_quant_scale", "AWQ"},
        {"U8", "m.qweight", "GPTQ"},
        {"U8", "m.weight_scale.csf0_bases", "csf0_bases holds scales in an encoding that is not"},
        {"U8", "m.weight_scale.mxfp4_csf_fixed", "m.weight_scale.mxfp4_csf_exceptions is missing"},
        {"U8", "other", "m.weight_scale is missing"},
        {"F8_E5M2", "m.weight_scale", "is F8_E5M2, which is not supported"},
        {"BOOL", "other", "is BOOL, which is not supported"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tensor_file_add(&fixture->file, "m.weight", cases[i][0], "[1,16]", NULL, 16);
        tensor_file_add(&fixture->file, cases[i][1], "U8", "[1,1]", NULL, 1);
        open_single(fixture);
        StoredMatrix matrix;
        assert_refused(fixture, find(fixture, 1, 32, &matrix), cases[i][2]);
    }
}

static void slices_fused_experts(void **state)
{
    Fixture *fixture = *state;
    const float values[2][2][16] = {{{5376}, {0}}, {{2688}, {[9] = INFINITY}}};
    tensor_file_add(&fixture->file, "experts", "F32", "[2,2,16]", values, sizeof values);
    open_single(fixture);
    StoredMatrix all;
    Error *error = &fixture->error;
    assert_refused(
        fixture,
        checkpoint_find_experts(fixture->checkpoint, "experts", 2, 16, 2, false, &all, error),
        "[2, 2, 16], but config.json implies [2, 16, 2]");
    assert_ok(checkpoint_find_experts(fixture->checkpoint, "experts", 2, 2, 16, false, &all, error),
              *error);
    assert_refused(fixture, stream(fixture, &all, FORMAT_F32), "not finite");
    assert_refused(fixture, stream(fixture, &all, FORMAT_NVFP4), "not finite");
    StoredMatrix gate = stored_matrix_slice(&all, 2, 1);
    assert_refused(fixture, stream(fixture, &gate, FORMAT_MXFP4), "not a multiple of 32");
    assert_ok(stream(fixture, &gate, FORMAT_NVFP4), *error);
    assert_true(fixture->global_scale == 2);
}

static size_t resident_bytes(const void *start, size_t size)
{
    FILE *map = fopen("/proc/self/pagemap", "rb");
    if (!map) {
        return 0;
    }
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t resident = 0;
    uint64_t entry = 0;
    fseek(map, (long)((uintptr_t)start / page * sizeof entry), SEEK_SET);
    for (size_t done = 0; done < size && fread(&entry, sizeof entry, 1, map) == 1; done += page) {
        resident += entry >> 63 ? page : 0;
    }
    fclose(map);
    return resident;
}

static void quantizing_in_pieces_equals_quantizing_whole(void **state)
{
    Fixture *fixture = *state;
    const size_t elements = (size_t)4200 * 1024;
    uint16_t *bits = memory_new(elements, sizeof *bits);
    for (size_t i = 0; i < elements; i++) {
        bits[i] = random_at(1, i) & 0xBFFF;
    }
    bits[elements - 1] = bf16_from_float(5376); /* the largest is in the last piece */
    tensor_file_add(&fixture->file, "m.weight", "BF16", "[4200,1024]", bits, 2 * elements);
    open_single(fixture);
    StoredMatrix matrix;
    assert_ok(find(fixture, 4200, 1024, &matrix) && stream(fixture, &matrix, FORMAT_NVFP4),
              fixture->error);
    assert_int_equal(fixture->pieces, 2);
    assert_in_range(resident_bytes(matrix.stored.values, 2 * elements), 0, elements / 2);
    assert_int_equal(checkpoint_streamed_bytes(fixture->checkpoint), 2 * elements);
    assert_int_equal(checkpoint_total_bytes(fixture->checkpoint), 2 * elements);

    QuantizeTarget whole = {FORMAT_NVFP4, 4, (uint8_t *)bits, (uint8_t *)bits + elements};
    quantize_rows(&matrix.stored, &whole, NULL);
    assert_true(fixture->global_scale == whole.global_scale);
    assert_memory_equal(fixture->values.data, whole.values, elements / 2);
    assert_memory_equal(fixture->scales.data, whole.scales, elements / 16);
    free(bits);
}

static void a_file_cut_short_while_open_is_an_error(void **state)
{
    Fixture *fixture = *state;
    if (madvise(NULL, 0, MADV_POPULATE_READ) != 0) {
        skip(); /* before Linux 5.14 */
    }
    tensor_file_add(&fixture->file, "m.weight", "F32", "[1024,64]", NULL, (size_t)1024 * 64 * 4);
    open_single(fixture);
    StoredMatrix matrix;
    assert_ok(find(fixture, 1024, 64, &matrix), fixture->error);
    write_text(fixture, "model.safetensors", "");
    assert_refused(fixture, stream(fixture, &matrix, FORMAT_F32), "cannot read tensor m.weight");
}

static void short_names_find_those_beside_a_vision_tower(void **state)
{
    Fixture *fixture = *state;
    static const float TAPS[] = {1, 2, 3, 4, 5, 6};
    tensor_file_add(&fixture->file, "model.language_model.conv", "F32", "[2,1,3]", TAPS,
                    sizeof TAPS);
    open_single(fixture);
    float values[6];
    Error *error = &fixture->error;
    assert_ok(checkpoint_read_convolution(fixture->checkpoint, "model.conv", 2, 3, values, error),
              *error);
    assert_memory_equal(values, ((float[]){1, 4, 2, 5, 3, 6}), sizeof values);
    assert_refused(fixture,
                   checkpoint_read_vector(fixture->checkpoint, "model.x", 1, values, error),
                   "model.language_model.x is missing");
}

static void set_old_time(const char *folder)
{
    char *path = string_format("%s/model.safetensors", folder);
    assert_int_equal(
        utimensat(AT_FDCWD, path, (struct timespec[2]){{.tv_sec = 1}, {.tv_sec = 1}}, 0), 0);
    free(path);
}

static bool fingerprint_survives_a_touch(Fixture *fixture, const char *folder)
{
    Checkpoint *before = checkpoint_open(folder, &fixture->error);
    assert_ok(before, fixture->error);
    set_old_time(folder);
    Checkpoint *after = checkpoint_open(folder, &fixture->error);
    assert_ok(after, fixture->error);
    bool same = strcmp(checkpoint_fingerprint(before), checkpoint_fingerprint(after)) == 0;
    checkpoint_close(before);
    checkpoint_close(after);
    return same;
}

/* Reproducible archives give all files one time, and a file system may reuse an inode. */
static void other_weights_with_the_same_stamp_have_another_fingerprint(void **state)
{
    Fixture *fixture = *state;
    char *fingerprints[2];
    for (int i = 0; i < 2; i++) {
        usleep(20000); /* a tick of the file system's clock */
        write_shard(fixture, "model.safetensors", i == 0 ? "a" : "b");
        set_old_time(fixture->folder);
        Checkpoint *checkpoint = checkpoint_open(fixture->folder, &fixture->error);
        assert_ok(checkpoint, fixture->error);
        fingerprints[i] = string_copy(checkpoint_fingerprint(checkpoint));
        checkpoint_close(checkpoint);
    }
    assert_string_not_equal(fingerprints[0], fingerprints[1]);
    free(fingerprints[0]);
    free(fingerprints[1]);
}

#define BLOB_HASH "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

static void the_fingerprint_is_the_hubs_hash_or_the_files_stamp(void **state)
{
    Fixture *fixture = *state;
    write_shard(fixture, "model.safetensors", "a");
    assert_false(fingerprint_survives_a_touch(fixture, fixture->folder));

    char *cached = string_format("%s/models--a--b", fixture->folder);
    char *blobs = string_format("%s/blobs", cached);
    char *link = string_format("%s/model.safetensors", cached);
    assert_int_equal(mkdir(cached, 0700), 0);
    assert_int_equal(mkdir(blobs, 0700), 0);
    write_shard(fixture, "models--a--b/blobs/" BLOB_HASH, "a");
    assert_int_equal(symlink("blobs/" BLOB_HASH, link), 0);
    assert_true(fingerprint_survives_a_touch(fixture, cached));
    fixture->checkpoint = checkpoint_open(cached, &fixture->error);
    assert_string_equal(checkpoint_fingerprint(fixture->checkpoint), BLOB_HASH "\n");
    free(cached);
    free(blobs);
    free(link);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_FOLDER(the_index_chooses_the_shards),
        IN_FOLDER(refuses_a_bad_index),
        IN_FOLDER(says_what_a_folder_has_instead),
        IN_FOLDER(reads_vectors_and_accounts_for_tensors),
        IN_FOLDER(reads_and_checks_modelopt_nvfp4),
        IN_FOLDER(refuses_other_formats_by_name),
        IN_FOLDER(slices_fused_experts),
        IN_FOLDER(quantizing_in_pieces_equals_quantizing_whole),
        IN_FOLDER(a_file_cut_short_while_open_is_an_error),
        IN_FOLDER(short_names_find_those_beside_a_vision_tower),
        IN_FOLDER(the_fingerprint_is_the_hubs_hash_or_the_files_stamp),
        IN_FOLDER(other_weights_with_the_same_stamp_have_another_fingerprint),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
