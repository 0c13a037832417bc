/* From the names that we ask for to those that a checkpoint has. Both get a dot at each end, so
 * that a rule can speak of whole parts. */
#include <stdlib.h>

#include "base/memory.h"
#include "weights/checkpoint_internal.h"

static bool any_name_has(const Checkpoint *checkpoint, const char *text)
{
    Buffer dotted = {0};
    bool found = false;
    for (size_t i = 0; !found && i < checkpoint->tensors.count; i++) {
        if (checkpoint->used[i]) {
            continue;
        }
        buffer_truncate(&dotted, 0);
        buffer_append_text(&dotted, ".");
        buffer_append_text(&dotted, checkpoint->tensors.items[i].name);
        buffer_append_text(&dotted, ".");
        found = strstr(buffer_text(&dotted), text) != NULL;
    }
    buffer_free(&dotted);
    return found;
}

static void add_rule(Checkpoint *checkpoint, Spelling rule)
{
    checkpoint->spellings =
        memory_grow(checkpoint->spellings, &checkpoint->spelling_capacity,
                    checkpoint->spelling_count + 1, sizeof *checkpoint->spellings);
    checkpoint->spellings[checkpoint->spelling_count++] = rule;
}

void checkpoint_notice_nesting(Checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const char *name = checkpoint->tensors.items[i].name;
        if (strncmp(name, LANGUAGE_MODEL_PREFIX, strlen(LANGUAGE_MODEL_PREFIX)) == 0) {
            add_rule(checkpoint, (Spelling){"." MODEL_PREFIX, "." LANGUAGE_MODEL_PREFIX});
            return;
        }
    }
}

void checkpoint_allow_spellings(Checkpoint *checkpoint, const Spelling *rules)
{
    for (; rules && rules->ours; rules++) {
        if (any_name_has(checkpoint, rules->theirs) && !any_name_has(checkpoint, rules->ours)) {
            add_rule(checkpoint, *rules);
        }
    }
}

char *checkpoint_stored_name(const Checkpoint *checkpoint, const char *name)
{
    char *dotted = string_format(".%s.", name);
    for (size_t i = 0; i < checkpoint->spelling_count; i++) {
        Spelling rule = checkpoint->spellings[i];
        const char *found = strstr(dotted, rule.ours);
        if (found) {
            char *changed = string_format("%.*s%s%s", (int)(found - dotted), dotted, rule.theirs,
                                          found + strlen(rule.ours));
            free(dotted);
            dotted = changed;
        }
    }
    char *stored = memory_copy(dotted + 1, strlen(dotted) - 2);
    free(dotted);
    return stored;
}
