#include "text/chat/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

Message *conversation_add(Conversation *conversation, const char *role, const char *content,
                          size_t size)
{
    conversation->messages = memory_grow(conversation->messages, &conversation->capacity,
                                         conversation->count + 1, sizeof(Message));
    Message *message = &conversation->messages[conversation->count++];
    *message = (Message){.role = string_copy(role)};
    buffer_append(&message->content, content, size);
    return message;
}

static void push_image(Message *message, MessageImage image)
{
    message->images = memory_grow(message->images, &message->image_capacity,
                                  message->image_count + 1, sizeof image);
    message->images[message->image_count++] = image;
}

void message_add_image(Message *message, size_t number, int tokens)
{
    push_image(message, (MessageImage){message->content.size, number, tokens});
}

void message_append(Message *message, const Message *more)
{
    for (size_t i = 0; i < more->image_count; i++) {
        MessageImage image = more->images[i];
        image.offset += message->content.size;
        push_image(message, image);
    }
    buffer_append(&message->content, buffer_text(&more->content), more->content.size);
}

void conversation_remove(Conversation *conversation, size_t first, size_t count)
{
    assert(first + count <= conversation->count);
    if (count == 0) {
        return;
    }
    Message *removed = &conversation->messages[first];
    for (size_t i = 0; i < count; i++) {
        free(removed[i].role);
        buffer_free(&removed[i].content);
        buffer_free(&removed[i].reasoning);
        free(removed[i].name);
        free(removed[i].tool_call_id);
        json_object_put(removed[i].tool_calls);
        free(removed[i].images);
    }
    conversation->count -= count;
    memmove(removed, removed + count, (conversation->count - first) * sizeof *removed);
}

void conversation_free(Conversation *conversation)
{
    conversation_remove(conversation, 0, conversation->count);
    free(conversation->messages);
    json_object_put(conversation->tools);
    json_object_put(conversation->template_kwargs);
    *conversation = (Conversation){0};
}
