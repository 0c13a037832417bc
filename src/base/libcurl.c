#include "base/libcurl.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/version.h"

static void *find(void *library, const char *name, bool *found_all)
{
    void *function = dlsym(library, name);
    *found_all &= function != NULL;
    return function;
}

/* The library stays loaded, as the TLS libraries beneath it cannot be unloaded safely. */
bool libcurl_load(Curl *curl)
{
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return false;
    }
    bool ok = true;
    curl->init = find(library, "curl_easy_init", &ok);
    curl->cleanup = find(library, "curl_easy_cleanup", &ok);
    curl->set = find(library, "curl_easy_setopt", &ok);
    curl->get = find(library, "curl_easy_getinfo", &ok);
    curl->perform = find(library, "curl_easy_perform", &ok);
    curl->describe = find(library, "curl_easy_strerror", &ok);
    curl->multi_init = find(library, "curl_multi_init", &ok);
    curl->multi_cleanup = find(library, "curl_multi_cleanup", &ok);
    curl->multi_add = find(library, "curl_multi_add_handle", &ok);
    curl->multi_remove = find(library, "curl_multi_remove_handle", &ok);
    curl->multi_perform = find(library, "curl_multi_perform", &ok);
    curl->multi_poll = find(library, "curl_multi_poll", &ok);
    curl->multi_message = find(library, "curl_multi_info_read", &ok);
    curl->url_new = find(library, "curl_url", &ok);
    curl->url_cleanup = find(library, "curl_url_cleanup", &ok);
    curl->url_set = find(library, "curl_url_set", &ok);
    curl->url_get = find(library, "curl_url_get", &ok);
    curl->release = find(library, "curl_free", &ok);
    return ok;
}

/* Behind a proxy that inspects TLS, one of these names its certificate. The last one set wins. */
static void trust_certificates(const Curl *curl, CURL *handle)
{
    static const struct {
        const char *variable;
        CURLoption option;
    } sources[] = {
        {"SSL_CERT_DIR", CURLOPT_CAPATH},
        {"REQUESTS_CA_BUNDLE", CURLOPT_CAINFO},
        {"SSL_CERT_FILE", CURLOPT_CAINFO},
        {"CURL_CA_BUNDLE", CURLOPT_CAINFO},
    };
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        const char *path = getenv(sources[i].variable);
        if (path && *path) {
            curl->set(handle, sources[i].option, path);
        }
    }
}

CURL *libcurl_new_handle(const Curl *curl, char problem[CURL_ERROR_SIZE])
{
    CURL *handle = curl->init();
    if (!handle) {
        return NULL;
    }
    char *agent = string_format("nybble/%s", version_string());
    curl->set(handle, CURLOPT_USERAGENT, agent);
    free(agent);
    curl->set(handle, CURLOPT_ERRORBUFFER, problem);
    curl->set(handle, CURLOPT_NOSIGNAL, 1L);
    curl->set(handle, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    curl->set(handle, CURLOPT_QUICK_EXIT, 1L); /* do not wait for a name look-up that hangs */
#endif
    trust_certificates(curl, handle);
    return handle;
}

bool libcurl_lacks_trust(CURLcode code)
{
    return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
}
