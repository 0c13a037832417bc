#include "cli/spelling.h"

#include <stdio.h>
#include <string.h>

enum {
    MAX_NAME = 64,          /* bytes; every name in the tables is shorter */
    MIN_SHORTENED = 5,      /* with its hyphens */
    LETTERS_FOR_A_SLIP = 6, /* a suggestion may be one edit away, and one more for each so many */
};

/* Insertions, deletions, replacements, and swaps of neighbours. */
static size_t edit_distance(const char *a, const char *b)
{
    size_t rows = strnlen(a, MAX_NAME);
    size_t columns = strnlen(b, MAX_NAME);
    size_t costs[MAX_NAME + 1][MAX_NAME + 1] = {0};
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            if (i == 0 || j == 0) {
                costs[i][j] = i + j;
                continue;
            }
            size_t cost = costs[i - 1][j - 1] + (a[i - 1] != b[j - 1]);
            cost = MIN(cost, MIN(costs[i - 1][j], costs[i][j - 1]) + 1);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
                cost = MIN(cost, costs[i - 2][j - 2] + 1);
            }
            costs[i][j] = cost;
        }
    }
    return costs[rows][columns];
}

typedef struct {
    const char *typed;
    size_t distance;     /* a candidate must be nearer than this */
    char best[MAX_NAME]; /* empty if none is near */
} Guess;

static Guess guess_begin(const char *typed)
{
    return (Guess){.typed = typed, .distance = 2 + strlen(typed) / LETTERS_FOR_A_SLIP};
}

static void guess_consider(Guess *guess, const char *name)
{
    size_t distance = edit_distance(guess->typed, name);
    if (distance < guess->distance) {
        guess->distance = distance;
        snprintf(guess->best, sizeof guess->best, "%s", name);
    }
}

const Command *spelling_find_command(const char *name, Error *error)
{
    Guess guess = guess_begin(name);
    for (const Command *command = COMMANDS; command->name; command++) {
        if (strcmp(name, command->name) == 0) {
            return command;
        }
        guess_consider(&guess, command->name);
    }
    if (*guess.best) {
        error_set(error, ERROR_INVALID, "unknown command '%s'; did you mean %s?", name, guess.best);
    } else {
        error_set(error, ERROR_INVALID, "unknown command '%s'; see nybble --help", name);
    }
    return NULL;
}

/* The flags that a command takes, from both tables. Begin with NULL; it ends with NULL. */
static const Flag *next_flag(const Command *command, const Flag *flag)
{
    if (flag && flag->excuse) {
        return flag[1].name ? flag + 1 : NULL;
    }
    for (flag = flag ? flag + 1 : FLAGS; flag->name; flag++) {
        if (flag->commands & command->bit) {
            return flag;
        }
    }
    return command->bit == SERVE ? VLLM_FLAGS : NULL;
}

static void spell_opposite(const Flag *flag, char opposite[MAX_NAME])
{
    if (strncmp(flag->name, "--no-", strlen("--no-")) == 0) {
        snprintf(opposite, MAX_NAME, "--%s", flag->name + strlen("--no-"));
    } else {
        snprintf(opposite, MAX_NAME, "--no-%s", flag->name + strlen("--"));
    }
}

/* A flag's own name wins over another's opposite. */
static bool find_exactly(const Command *command, const char *name, Spelling *found)
{
    *found = (Spelling){0};
    for (const Flag *flag = NULL; (flag = next_flag(command, flag));) {
        if (strcmp(name, flag->name) == 0 || (flag->alias && strcmp(name, flag->alias) == 0)) {
            *found = (Spelling){.flag = flag};
            break;
        }
        char opposite[MAX_NAME];
        spell_opposite(flag, opposite);
        if (!flag->operand && strcmp(name, opposite) == 0) {
            *found = (Spelling){.flag = flag, .is_opposite = true};
        }
    }
    return found->flag != NULL;
}

/* What is near a name that is no flag's. */
typedef struct {
    Guess guess;
    Spelling completion;
    int completion_count;
} Neighbours;

static void meet(Neighbours *neighbours, const char *name, const Flag *flag, bool is_opposite)
{
    const char *typed = neighbours->guess.typed;
    guess_consider(&neighbours->guess, name);
    if (!flag->is_never_shortened && strlen(typed) >= MIN_SHORTENED &&
        strncmp(name, typed, strlen(typed)) == 0) {
        neighbours->completion = (Spelling){flag, is_opposite, .is_shortened = true};
        neighbours->completion_count++;
    }
}

static Neighbours find_neighbours(const Command *command, const char *name)
{
    Neighbours neighbours = {.guess = guess_begin(name)};
    for (const Flag *flag = NULL; (flag = next_flag(command, flag));) {
        meet(&neighbours, flag->name, flag, false);
        if (!flag->operand) {
            char opposite[MAX_NAME];
            spell_opposite(flag, opposite);
            meet(&neighbours, opposite, flag, true);
        }
    }
    return neighbours;
}

static const Command *find_owner(const char *name)
{
    Spelling unused;
    for (const Command *command = COMMANDS; command->name; command++) {
        if (find_exactly(command, name, &unused)) {
            return command;
        }
    }
    return NULL;
}

bool spelling_find_flag(const Command *command, const char *name, Spelling *found, Error *error)
{
    size_t size = strcspn(name, "=: \t");
    if (name[size]) { /* what follows may be a secret */
        return error_set(error, ERROR_INVALID,
                         "%.*s is in one piece with its value; write them apart, and quote only "
                         "the value",
                         (int)size, name);
    }
    char plain[MAX_NAME];
    snprintf(plain, sizeof plain, "%s", name);
    for (char *underscore = plain; (underscore = strchr(underscore, '_'));) {
        *underscore = '-';
    }
    if (find_exactly(command, plain, found)) {
        return true;
    }
    const Command *owner = find_owner(plain);
    if (owner) {
        return error_set(error, ERROR_INVALID, "unknown flag %s; it is for nybble %s, not %s", name,
                         owner->name, command->name);
    }
    Neighbours near = find_neighbours(command, plain);
    if (near.completion_count == 1 && command->bit == SERVE) {
        *found = near.completion;
        return true;
    }
    const char *meant = near.guess.best;
    if (!*meant && near.completion_count == 1 && !near.completion.is_opposite) {
        meant = near.completion.flag->name;
    }
    if (*meant) {
        return error_set(error, ERROR_INVALID, "unknown flag %s; did you mean %s?", name, meant);
    }
    return error_set(error, ERROR_INVALID, "unknown flag %s; see nybble %s --help", name,
                     command->name);
}

void spelling_report(Spelling spelling, const char *typed, const Log *log)
{
    char opposite[MAX_NAME];
    spell_opposite(spelling.flag, opposite);
    if (spelling.is_shortened) {
        log_line(log, LOG_WARNING, "taking %s for %s", typed,
                 spelling.is_opposite ? opposite : spelling.flag->name);
    }
}
