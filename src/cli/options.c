#include "cli/options.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/version.h"
#include "cli/command_line.h"
#include "cli/config_file.h"
#include "cli/help.h"
#include "cli/media_flags.h"
#include "engine/option_checks.h"

static void *field_of(Options *options, size_t offset)
{
    return (char *)options + offset;
}

static bool store(const Flag *flag, const char *text, Options *options, Error *error)
{
    if (!flag->operand) {
        *(bool *)field_of(options, flag->field) = strcmp(text, "true") == 0;
        return true;
    }
    Error expected = {0};
    if (flag->value.read(&flag->value, text, field_of(options, flag->field), &expected)) {
        return true;
    }
    return is_secret_value(flag, text)
               ? error_set(error, ERROR_INVALID, "%s takes %s", flag->name, expected.message)
               : error_set(error, ERROR_INVALID, "%s takes %s, not '%s'", flag->name,
                           expected.message, text);
}

/* As the user would know it: with its value only where another would have been taken. */
static void spell_given(const Given *given, Buffer *text)
{
    const Flag *flag = given->flag;
    if (!flag->operand) {
        bool is_on = strcmp(given->values[0], "true") == 0;
        buffer_printf(text, "--%s%s", is_on ? "" : "no-", flag->name + strlen("--"));
    } else if (flag->met || !flag->excuse) {
        buffer_printf(text, "%s %s", flag->name, given->values[0]);
    } else {
        buffer_append_text(text, flag->name);
    }
}

static bool apply(const Given *given, Options *options, Error *error)
{
    Fate fate = given_fate(given);
    bool ok = true;
    if (fate.excuse && fate.excuse->refuses) {
        Buffer spelled = {0};
        spell_given(given, &spelled);
        ok = error_set(error, ERROR_INVALID, "%s is not supported: %s", spelled.data,
                       fate.excuse->reason);
        buffer_free(&spelled);
    }
    for (size_t i = 0; ok && fate.is_stored && i < given->count; i++) {
        ok = store(given->flag, given->values[i], options, error);
    }
    if (given->flag->field == offsetof(Options, runtime.cache_ram)) {
        options->runtime.cache_ram_flag = given->flag->name;
    }
    if (!ok && strcmp(given->origin, ORIGIN_COMMAND_LINE) != 0) {
        error_prefix(error, "%s", given->origin);
    }
    return ok;
}

static bool apply_all(const Givens *givens, Options *options, Error *error)
{
    for (const Flag *flag = FLAGS; flag->name; flag++) {
        if (flag->fallback && !store(flag, flag->fallback, options, error)) {
            return false;
        }
    }
    for (size_t i = 0; i < givens->count; i++) {
        if (!apply(&givens->items[i], options, error)) {
            return false;
        }
    }
    options->runtime.module_formats = options->module_formats.items;
    options->runtime.module_format_count = options->module_formats.count;
    return true;
}

/* One line for each reason, at the first flag that has it. */
static void give_notices(const Givens *givens, const Log *log)
{
    for (size_t first = 0; first < givens->count; first++) {
        const Excuse *excuse = given_fate(&givens->items[first]).excuse;
        Buffer flags = {0};
        for (size_t i = 0; excuse && i < givens->count; i++) {
            if (given_fate(&givens->items[i]).excuse != excuse) {
                continue;
            }
            if (i < first) {
                break;
            }
            buffer_append_text(&flags, i > first ? ", " : "");
            spell_given(&givens->items[i], &flags);
        }
        if (excuse && flags.size > 0) {
            log_line(log, LOG_WARNING, "ignoring %s: %s", flags.data, excuse->reason);
        }
        buffer_free(&flags);
    }
}

/* The model's name and the context also say what to ask of a server. */
static bool is_for_own_engine(const Flag *flag)
{
    size_t field = flag->field;
    size_t runtime = offsetof(Options, runtime);
    bool is_runtime = field >= runtime && field < runtime + sizeof(RuntimeOptions);
    return (is_runtime || field == offsetof(Options, module_formats)) &&
           field != offsetof(Options, runtime.model) &&
           field != offsetof(Options, runtime.max_model_len);
}

static void give_url_notice(const Givens *givens, const Log *log)
{
    Buffer flags = {0};
    for (size_t i = 0; i < givens->count; i++) {
        const Flag *flag = givens->items[i].flag;
        if (is_for_own_engine(flag)) {
            buffer_printf(&flags, "%s%s", flags.size > 0 ? ", " : "", flag->name);
        }
    }
    if (flags.size > 0) {
        log_line(log, LOG_WARNING, "ignoring %s: the server at --url keeps its own settings",
                 flags.data);
    }
    buffer_free(&flags);
}

/* NULL if the command has no flag for that field. */
static const Flag *flag_of(const Command *command, size_t field)
{
    for (const Flag *flag = FLAGS; flag->name; flag++) {
        if ((flag->commands & command->bit) && flag->field == field) {
            return flag;
        }
    }
    return NULL;
}

/* MODEL is another way to say --model, so that it too wins over a file's. */
static bool take_operands(CommandLine *line, Options *options, Error *error)
{
    const Command *command = line->command;
    const char *first = line->operands[0];
    const Flag *twin = flag_of(command, command->operand_field);
    if (first && twin && givens_find(&line->givens, twin)) {
        return error_set(error, ERROR_INVALID, "unexpected argument '%s' beside %s", first,
                         twin->name);
    }
    if (first && *first && twin) {
        givens_add(&line->givens, twin, first, ORIGIN_COMMAND_LINE);
    } else {
        *(const char **)field_of(options, command->operand_field) = first;
    }
    if (line->operands[1]) {
        *(const char **)field_of(options, command->second_field) = line->operands[1];
    }
    return true;
}

/* The environment is the weakest, then comes --config, and the command line wins. */
static bool gather(const CommandLine *line, Givens *all, Error *error)
{
    const Command *command = line->command;
    Givens file = {.texts = all->texts};
    for (const Flag *flag = FLAGS; flag->name; flag++) {
        const char *text = flag->variable ? getenv(flag->variable) : NULL;
        if (text && *text && (flag->commands & command->bit)) {
            givens_add(all, flag, text, flag->variable);
        }
    }
    const Given *path =
        givens_find(&line->givens, flag_of(command, offsetof(Options, config_file)));
    bool ok = !path || config_file_read(path->values[0], command, line->log, &file, error);
    givens_override(all, &file);
    givens_override(all, &line->givens);
    givens_free(&file);
    return ok;
}

static bool conclude(const CommandLine *line, const Givens *all, Options *options, Error *error)
{
    const Command *command = line->command;
    if (line->asks_for_help) {
        help_print_command(command);
        return true;
    }
    const char *model = options->runtime.model;
    if ((command->bit & WITH_MODEL) && !(model && *model) && !options->bench.url) {
        return error_set(error, ERROR_INVALID,
                         "name a model, a folder or a Hugging Face id, before the flags: "
                         "nybble %s MODEL",
                         command->name);
    }
    if (options->print_config) {
        if (!runtime_check_options(&options->runtime, error)) {
            return false;
        }
        help_print_config(command, all);
        return true;
    }
    give_notices(all, line->log);
    media_flags_apply(options);
    if (options->bench.url) {
        give_url_notice(all, line->log);
    }
    options->run = command->run;
    return true;
}

static bool parse_command(const Command *command, char **arguments, int count, Options *options,
                          Error *error)
{
    CommandLine line = {command, &options->runtime.log, .givens.texts = &options->texts};
    Givens all = {.texts = &options->texts};
    bool ok = command_line_read(&line, arguments, count, error) &&
              take_operands(&line, options, error) && gather(&line, &all, error) &&
              apply_all(&all, options, error) && conclude(&line, &all, options, error);
    givens_free(&all);
    givens_free(&line.givens);
    return ok;
}

bool options_parse(int count, char **arguments, Log log, Options *options, Error *error)
{
    *options = (Options){.runtime.log = log, .chat.temperature = -1.0};
    if (count < 2) {
        return error_set(error, ERROR_INVALID, "name a command; see nybble --help");
    }
    const char *first = arguments[1];
    if (is_help_flag(first) || strcmp(first, "help") == 0) {
        help_print_overview();
        return true;
    }
    if (is_one_of("--version|-v", first)) {
        printf("nybble %s\n", version_string());
        return true;
    }
    if (*first == '-') { /* not quoted, as it may hold a key */
        return error_set(error, ERROR_INVALID,
                         "name a command before the flags; see nybble --help");
    }
    const Command *command = spelling_find_command(first, error);
    return command && parse_command(command, arguments + 2, count - 2, options, error);
}

void options_free(Options *options)
{
    arena_free(&options->texts);
}
