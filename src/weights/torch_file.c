/* Such a file is a zip archive whose members are stored as they are. NAME/data.pkl describes the
 * tensors, and NAME/data/0 holds the first one's bytes. */
#include "weights/torch_file.h"

#include <math.h>

#include "weights/formats.h"
#include "weights/mapping.h"

/* Of a member's entry in the archive's directory, and of the header before its bytes. */
enum {
    ENTRY_METHOD = 10,
    ENTRY_SIZE = 24,
    ENTRY_NAME_SIZE = 28,
    ENTRY_HEADER_AT = 42,
    ENTRY_NAME = 46,
    HEADER_NAME_SIZE = 26,
    HEADER_EXTRA_SIZE = 28,
    HEADER_NAME = 30,
};

#define ENTRY_MARK "PK\1\2"

static const struct {
    const char *name;
    Format format;
} STORAGES[] = {
    {"BFloat16Storage", FORMAT_BF16},
    {"HalfStorage", FORMAT_F16},
    {"FloatStorage", FORMAT_F32},
};

typedef struct {
    const uint8_t *bytes; /* NULL if there is no such member */
    size_t size;
} Member;

static size_t little_endian(const uint8_t *bytes, int count)
{
    size_t value = 0;
    while (count-- > 0) {
        value = value << 8 | bytes[count];
    }
    return value;
}

static Member member_of(const Mapping *file, const uint8_t *entry)
{
    size_t header = little_endian(entry + ENTRY_HEADER_AT, 4);
    if (little_endian(entry + ENTRY_METHOD, 2) != 0 || header + HEADER_NAME > file->size) {
        return (Member){0};
    }
    size_t start = header + HEADER_NAME +
                   little_endian(file->bytes + header + HEADER_NAME_SIZE, 2) +
                   little_endian(file->bytes + header + HEADER_EXTRA_SIZE, 2);
    size_t size = little_endian(entry + ENTRY_SIZE, 4);
    return start + size <= file->size ? (Member){file->bytes + start, size} : (Member){0};
}

/* From the end, where the directory is. */
static Member find_member(const Mapping *file, const char *ending)
{
    size_t ending_size = strlen(ending);
    for (size_t name = file->size; name >= ENTRY_NAME; name--) {
        const uint8_t *entry = file->bytes + name - ENTRY_NAME;
        size_t size = little_endian(entry + ENTRY_NAME_SIZE, 2);
        if (memcmp(entry, ENTRY_MARK, strlen(ENTRY_MARK)) == 0 && size >= ending_size &&
            name + size <= file->size &&
            memcmp(file->bytes + name + size - ending_size, ending, ending_size) == 0) {
            return member_of(file, entry);
        }
    }
    return (Member){0};
}

static bool read_vector(const Mapping *file, int count, float *values)
{
    Member pickle = find_member(file, "/data.pkl");
    Member data = find_member(file, "/data/0");
    if (!pickle.bytes || !data.bytes || find_member(file, "/data/1").bytes) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(STORAGES); i++) {
        StoredRows row = {STORAGES[i].format, .rows = 1, .columns = count, .values = data.bytes,
                          .global_scale = 1};
        assert(!format_is_quantized(row.format));
        if (memmem(pickle.bytes, pickle.size, STORAGES[i].name, strlen(STORAGES[i].name)) &&
            data.size == format_value_bytes(row.format, count)) {
            bool are_finite = true;
            for (int column = 0; column < count; column++) {
                values[column] = stored_element(&row, 0, column);
                are_finite = are_finite && isfinite(values[column]);
            }
            return are_finite;
        }
    }
    return false;
}

bool torch_file_read_vector(const char *path, int count, float *values, Error *error)
{
    Mapping file = {0};
    if (!mapping_open(path, &file, error)) {
        return false;
    }
    bool ok = read_vector(&file, count, values) ||
              error_set(error, ERROR_INVALID,
                        "%s must hold one tensor of %d finite numbers, as torch.save() writes it",
                        path, count);
    mapping_close(&file);
    return ok;
}
