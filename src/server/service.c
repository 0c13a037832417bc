#include "server/service.h"

#include <string.h>

#include "server/http.h"

size_t service_max_body_bytes(const Service *service)
{
    return service->sight.takes_images || service->drops_media ? HTTP_MAX_IMAGE_BODY_BYTES
                                                               : HTTP_MAX_BODY_BYTES;
}

bool service_check_model(const Service *service, const Json *body, Error *error)
{
    const char *name = "";
    if (!json_read_string(body, "model", &name, error)) {
        return false;
    }
    bool known = !*name;
    for (size_t i = 0; i < service->name_count; i++) {
        known = known || strcmp(name, service->names[i]) == 0;
    }
    if (!known) {
        error_field(error, "model", "The model `%.200s` does not exist. This server has `%s`.",
                    name, service->names[0]);
        error->kind = ERROR_NOT_FOUND;
    }
    return known;
}

bool service_check_tokenizer(const Service *service, const char *field, Error *error)
{
    return service->tokenizer ||
           error_field(error, field,
                       "%s needs a tokenizer, and this model has none; send token ids as the "
                       "prompt of /v1/completions",
                       field);
}
