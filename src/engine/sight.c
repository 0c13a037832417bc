#include "engine/sight.h"

#include <string.h>

#include "text/chat/answers.h"

#define NOTE_TAG "decodes"

/* The disk's other notes are remembered answers. */
typedef struct {
    char tag[sizeof NOTE_TAG];
    Digest key;
} SoundNote;

static void recall(void *sound, const void *bytes, size_t size)
{
    SoundNote note;
    if (size == sizeof note && memcmp(bytes, NOTE_TAG, sizeof NOTE_TAG) == 0) {
        memcpy(&note, bytes, sizeof note);
        sound_images_add(sound, &note.key);
    }
}

void sight_connect(Sight *sight, Disk *disk)
{
    sight->disk = disk;
    disk_read_notes(disk, ANSWER_LIMITS.max_bytes, recall, sight->sound);
}

bool sight_vet(const Sight *sight, PromptImage *image, Error *error)
{
    const Digest *key = &prompt_image_plan(image)->key;
    if (sound_images_contain(sight->sound, key)) {
        return true;
    }
    if (!prompt_image_cut(image, error)) {
        return false;
    }
    sound_images_add(sight->sound, key);
    if (sight->disk) {
        disk_add_note(sight->disk, &(SoundNote){NOTE_TAG, *key}, sizeof(SoundNote));
    }
    return true;
}
