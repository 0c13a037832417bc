/* What a template does with a role is found by trying: a short conversation is rendered twice, with
 * two texts in the message in question. */
#include "server/roles.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/content.h"
#include "text/chat/chat.h"

typedef enum {
    PLACE_FIRST,
    PLACE_OPENING, /* after nothing but instructions */
    PLACE_LATER,
} Place;

typedef enum {
    FATE_SHOWN,
    FATE_SKIPPED,
    FATE_REFUSED,
} Fate;

typedef struct {
    const Service *service;
    struct {
        char *role;
        Place place;
        Fate fate;
    } known[ROLES_MAX_KINDS];
    size_t count;
} Trials;

static bool has_role(const Message *message, const char *role)
{
    return strcmp(message->role, role) == 0;
}

static bool is_instruction(const Message *message)
{
    return has_role(message, "system") || has_role(message, "developer");
}

static Message *add_text(Conversation *conversation, const char *role, const char *text)
{
    return conversation_add(conversation, role, text, strlen(text));
}

static bool render_trial(const Service *service, const char *role, Place place, const char *text,
                         Prompt *prompt)
{
    static const char CALL_ID[] = "abcdefghi"; /* Mistral's templates want nine characters */
    bool is_result = strcmp(role, "tool") == 0;
    Conversation trial = {.add_generation_prompt = true};
    Error ignored = {0};
    if (is_result) {
        /* Some models have a second template, for requests with tools. */
        conversation_add_tool(&trial, "f", NULL, NULL, &ignored);
        add_text(&trial, "user", "a");
        message_add_call(add_text(&trial, "assistant", ""), CALL_ID, "f", NULL);
        add_text(&trial, role, text)->tool_call_id = string_copy(CALL_ID);
    } else {
        if (place == PLACE_OPENING) {
            add_text(&trial, "system", "a");
        } else if (place == PLACE_LATER) {
            add_text(&trial, "user", "a");
            add_text(&trial, "assistant", "a");
        }
        add_text(&trial, role, text);
        add_text(&trial, "user", "a");
    }
    PromptOptions options = {.tokenizer = service->tokenizer};
    bool rendered = chat_prompt(service->chat_template, &options, &trial, prompt, &ignored);
    conversation_free(&trial);
    return rendered;
}

static Fate try_role(const Service *service, const char *role, Place place)
{
    Prompt brief = {0};
    Prompt longer = {0};
    Fate fate = FATE_REFUSED;
    if (render_trial(service, role, place, "a", &brief) &&
        render_trial(service, role, place, "a b c d", &longer)) {
        fate = longer.tokens.count > brief.tokens.count ? FATE_SHOWN : FATE_SKIPPED;
    }
    prompt_free(&brief);
    prompt_free(&longer);
    return fate;
}

static bool find_fate(Trials *trials, const char *role, Place place, Fate *fate, Error *error)
{
    size_t i = 0;
    while (i < trials->count &&
           (trials->known[i].place != place || strcmp(trials->known[i].role, role) != 0)) {
        i++;
    }
    if (i == ROLES_MAX_KINDS) {
        return error_field(error, "messages", "the messages have too many different roles");
    }
    if (i == trials->count) {
        trials->known[i].role = string_copy(role);
        trials->known[i].place = place;
        trials->known[i].fate = try_role(trials->service, role, place);
        trials->count++;
    }
    *fate = trials->known[i].fate;
    return true;
}

static void fold_into(Message *target, const Message *message)
{
    buffer_append_text(&target->content, "\n\n");
    message_append(target, message);
}

/* The conversation as it is rebuilt, one message at a time. */
typedef struct {
    Conversation fitted;
    Place place;     /* of the next message */
    bool wants_user; /* the last message is a user's only in name, so a real one joins it */
} Fitting;

static Message *last_fitted(Fitting *fitting)
{
    Conversation *fitted = &fitting->fitted;
    return fitted->count > 0 ? &fitted->messages[fitted->count - 1] : NULL;
}

/* A folded message stays at its place, so that the prompt before it stays cached. */
static void fold_instruction(Fitting *fitting, const Message *message)
{
    Message *last = last_fitted(fitting);
    if (last && (fitting->place == PLACE_OPENING || has_role(last, "user"))) {
        fold_into(last, message);
    } else {
        message_append(add_text(&fitting->fitted, "user", ""), message);
        fitting->wants_user = true;
    }
}

/* Leaves an empty message behind. */
static void keep(Fitting *fitting, Message *message)
{
    Message *last = last_fitted(fitting);
    if (last && fitting->wants_user && has_role(message, "user")) {
        fold_into(last, message);
    } else {
        Message *kept = conversation_add(&fitting->fitted, "", "", 0);
        Message empty = *kept;
        *kept = *message;
        *message = empty;
    }
    fitting->wants_user = false;
}

static bool fit_message(Trials *trials, Fitting *fitting, Message *message, Error *error)
{
    bool instructs = is_instruction(message);
    Fate fate = FATE_SHOWN;
    if (!has_role(message, "user") && !has_role(message, "assistant") &&
        !find_fate(trials, message->role, fitting->place, &fate, error)) {
        return false;
    }
    /* A template that refuses says why itself. */
    if (fate == FATE_SKIPPED && !instructs) {
        return error_field(error, "messages",
                           "this model's chat template would leave out a message with the role "
                           "\"%.40s\"; use another role, or another template with --chat-template",
                           message->role);
    }
    if (fate != FATE_SHOWN && instructs) {
        fold_instruction(fitting, message);
    } else {
        keep(fitting, message);
    }
    fitting->place = instructs && fitting->place != PLACE_LATER ? PLACE_OPENING : PLACE_LATER;
    return true;
}

bool conversation_fit_roles(const Service *service, Conversation *conversation, Error *error)
{
    Trials trials = {.service = service};
    Fitting fitting = {.place = PLACE_FIRST};
    bool ok = true;
    for (size_t i = 0; ok && i < conversation->count; i++) {
        ok = fit_message(&trials, &fitting, &conversation->messages[i], error);
    }
    conversation_remove(conversation, 0, conversation->count);
    free(conversation->messages);
    conversation->messages = fitting.fitted.messages;
    conversation->count = fitting.fitted.count;
    conversation->capacity = fitting.fitted.capacity;
    for (size_t i = 0; i < trials.count; i++) {
        free(trials.known[i].role);
    }
    return ok;
}
