/* Fetches an image from an allowed host. libcurl follows no redirect by itself: each URL is parsed
 * once, checked, and handed over as parsed, so the host that is checked is the one that is reached.
 * Errors name the host alone, since a URL may hold a secret. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/libcurl.h"
#include "base/memory.h"
#include "image/source.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_URL_BYTES = 16 * 1024,
    POLL_MILLISECONDS = 20,
    HOST_BYTES = 256,
};

struct ImageFetcher {
    Curl curl;
    char **hosts;
    size_t host_count;
    double seconds;
    size_t max_bytes;
};

typedef struct {
    const ImageFetcher *fetcher;
    const Curl *curl;
    CURL *handle;
    CURLM *multi;
    CURLU *url;
    char host[HOST_BYTES];
    double deadline;
    const atomic_bool *cancelled;
    Buffer *body;
    Error *error;
    char problem[CURL_ERROR_SIZE];
} Fetch;

static bool check_hosts(const FetchRules *rules, Error *error)
{
    for (size_t i = 0; i < rules->host_count; i++) {
        const char *host = rules->hosts[i];
        if (!*host || strpbrk(host, "/*@, ")) {
            return error_set(error, ERROR_INVALID,
                             "--allowed-media-domains takes whole host names, such as example.com, "
                             "not \"%s\"",
                             host);
        }
    }
    return true;
}

/* The first handle sets libcurl up, which older versions cannot do on two threads at once. */
static bool start_libcurl(Curl *curl, Error *error)
{
    CURL *handle = libcurl_load(curl) ? curl->init() : NULL;
    if (!handle) {
        return error_set(
            error, ERROR_SYSTEM,
            "--allowed-media-domains needs libcurl.so.4: install the package libcurl4");
    }
    curl->cleanup(handle);
    return true;
}

ImageFetcher *image_fetcher_open(const FetchRules *rules, Error *error)
{
    assert(rules->seconds > 0 && rules->max_bytes > 0);
    Curl curl = {0};
    if (!check_hosts(rules, error) || (rules->host_count > 0 && !start_libcurl(&curl, error))) {
        return NULL;
    }
    ImageFetcher *fetcher = memory_new(1, sizeof *fetcher);
    *fetcher = (ImageFetcher){
        .curl = curl,
        .hosts = memory_new(rules->host_count, sizeof(char *)),
        .host_count = rules->host_count,
        .seconds = rules->seconds,
        .max_bytes = rules->max_bytes,
    };
    for (size_t i = 0; i < rules->host_count; i++) {
        fetcher->hosts[i] = string_copy(rules->hosts[i]);
    }
    return fetcher;
}

void image_fetcher_close(ImageFetcher *fetcher)
{
    if (!fetcher) {
        return;
    }
    for (size_t i = 0; i < fetcher->host_count; i++) {
        free(fetcher->hosts[i]);
    }
    free(fetcher->hosts);
    free(fetcher);
}

/* Copies a part of the URL, which is empty if there is none. False if it does not fit. */
static bool get_part(const Fetch *fetch, CURLUPart which, char *text, size_t capacity)
{
    char *part = NULL;
    fetch->curl->url_get(fetch->url, which, &part, CURLU_DEFAULT_PORT);
    size_t length = (size_t)snprintf(text, capacity, "%s", part ? part : "");
    fetch->curl->release(part);
    return length < capacity;
}

static bool has_part(const Fetch *fetch, CURLUPart which)
{
    char nothing[1];
    return !get_part(fetch, which, nothing, sizeof nothing);
}

static bool is_ascii(const char *text)
{
    while (*text > ' ' && *text <= '~') {
        text++;
    }
    return *text == '\0';
}

static bool is_allowed(const Fetch *fetch)
{
    char port[8];
    get_part(fetch, CURLUPART_PORT, port, sizeof port);
    char *with_port = string_format("%s:%s", fetch->host, port);
    bool allowed = false;
    for (size_t i = 0; i < fetch->fetcher->host_count; i++) {
        const char *host = fetch->fetcher->hosts[i];
        allowed |= strcasecmp(host, fetch->host) == 0 || strcasecmp(host, with_port) == 0;
    }
    free(with_port);
    return allowed;
}

static bool is_http(const char *url, size_t size)
{
    return size > strlen("https://") && (strncasecmp(url, "http://", strlen("http://")) == 0 ||
                                         strncasecmp(url, "https://", strlen("https://")) == 0);
}

/* People paste URLs with spaces and accents in them, which browsers escape. */
static bool parse_url(Fetch *fetch, const char *url, size_t size)
{
    Buffer escaped = {0};
    for (size_t i = 0; i < size; i++) {
        uint8_t byte = (uint8_t)url[i];
        buffer_printf(&escaped, byte <= ' ' || byte > '~' ? "%%%02X" : "%c", byte);
    }
    fetch->curl->url_set(fetch->url, CURLUPART_URL, NULL, 0);
    CURLUcode code = fetch->curl->url_set(fetch->url, CURLUPART_URL, buffer_text(&escaped), 0);
    buffer_free(&escaped);
    return code == CURLUE_OK && get_part(fetch, CURLUPART_HOST, fetch->host, sizeof fetch->host) &&
           is_ascii(fetch->host);
}

/* `what` says whose URL it is. */
static bool aim(Fetch *fetch, const char *url, size_t size, const char *what)
{
    if (!is_http(url, size) || size > MAX_URL_BYTES || !parse_url(fetch, url, size)) {
        return error_set(fetch->error, ERROR_INVALID, "%s is not a valid http or https URL", what);
    }
    if (has_part(fetch, CURLUPART_USER) || has_part(fetch, CURLUPART_PASSWORD)) {
        return error_set(fetch->error, ERROR_INVALID, "%s must not hold a user or a password",
                         what);
    }
    if (!is_allowed(fetch)) {
        return error_set(fetch->error, ERROR_INVALID,
                         "%s names %s, which --allowed-media-domains does not allow: send the "
                         "image as a data URL",
                         what, fetch->host);
    }
    fetch->curl->set(fetch->handle, CURLOPT_CURLU, fetch->url);
    return true;
}

static size_t on_body(char *data, size_t one, size_t size, void *context)
{
    (void)one;
    Fetch *fetch = context;
    if (size > fetch->fetcher->max_bytes - fetch->body->size) {
        return 0;
    }
    buffer_append(fetch->body, data, size);
    return size;
}

static void set_options(Fetch *fetch)
{
    const Curl *curl = fetch->curl;
    curl->set(fetch->handle, CURLOPT_PROXY, ""); /* whatever the environment says */
    curl->set(fetch->handle, CURLOPT_NETRC, (long)CURL_NETRC_IGNORED);
    curl->set(fetch->handle, CURLOPT_MAXFILESIZE_LARGE, (curl_off_t)fetch->fetcher->max_bytes);
    curl->set(fetch->handle, CURLOPT_WRITEFUNCTION, on_body);
    curl->set(fetch->handle, CURLOPT_WRITEDATA, fetch);
}

/* Runs one request until it ends, the time is up or it is cancelled. */
static CURLcode run_request(Fetch *fetch)
{
    const Curl *curl = fetch->curl;
    buffer_truncate(fetch->body, 0);
    if (curl->multi_add(fetch->multi, fetch->handle) != CURLM_OK) {
        return CURLE_FAILED_INIT;
    }
    CURLcode code = CURLE_OPERATION_TIMEDOUT;
    while (clock_seconds() < fetch->deadline) {
        if (fetch->cancelled && atomic_load(fetch->cancelled)) {
            code = CURLE_ABORTED_BY_CALLBACK;
            break;
        }
        int count = 0;
        curl->multi_perform(fetch->multi, &count);
        const CURLMsg *message = curl->multi_message(fetch->multi, &count);
        if (message) {
            code = message->data.result;
            break;
        }
        curl->multi_poll(fetch->multi, NULL, 0, POLL_MILLISECONDS, NULL);
    }
    curl->multi_remove(fetch->multi, fetch->handle);
    return code;
}

static bool explain(const Fetch *fetch, CURLcode code)
{
    switch (code) {
    case CURLE_ABORTED_BY_CALLBACK:
        return error_set(fetch->error, ERROR_INVALID, "fetching the image was cancelled");
    case CURLE_OPERATION_TIMEDOUT:
        return error_set(fetch->error, ERROR_INVALID, "%s did not send the image within %g s",
                         fetch->host, fetch->fetcher->seconds);
    case CURLE_FILESIZE_EXCEEDED:
    case CURLE_WRITE_ERROR:
        return error_set(fetch->error, ERROR_INVALID, "the image at %s has more than %zu bytes",
                         fetch->host, fetch->fetcher->max_bytes);
    default:
        return error_set(fetch->error, ERROR_INVALID, "cannot fetch the image from %s: %s",
                         fetch->host, fetch->curl->describe(code));
    }
}

static bool follow_redirects(Fetch *fetch)
{
    for (int redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        CURLcode code = run_request(fetch);
        if (code != CURLE_OK) {
            return explain(fetch, code);
        }
        long status = 0;
        const char *next = NULL;
        fetch->curl->get(fetch->handle, CURLINFO_RESPONSE_CODE, &status);
        fetch->curl->get(fetch->handle, CURLINFO_REDIRECT_URL, &next);
        if (status / 100 == 2) {
            return true;
        }
        if (status / 100 != 3 || !next) {
            return error_set(fetch->error, ERROR_INVALID,
                             "cannot fetch the image from %s: it answered with status %ld",
                             fetch->host, status);
        }
        if (!aim(fetch, next, strlen(next), "a redirect from the image's URL")) {
            return false;
        }
    }
    return error_set(fetch->error, ERROR_INVALID, "the image's URL redirects more than %d times",
                     MAX_REDIRECTS);
}

bool image_fetch(const ImageFetcher *fetcher, const char *url, size_t size,
                 const atomic_bool *cancelled, Buffer *bytes, Error *error)
{
    if (!is_http(url, size)) {
        return error_set(error, ERROR_INVALID,
                         "an image's URL must begin with data:, http:// or https://");
    }
    if (fetcher->host_count == 0) {
        return error_set(error, ERROR_INVALID,
                         "this server fetches no images: send a data URL, or start it with "
                         "--allowed-media-domains HOST");
    }
    const Curl *curl = &fetcher->curl;
    Fetch fetch = {
        .fetcher = fetcher,
        .curl = curl,
        .multi = curl->multi_init(),
        .url = curl->url_new(),
        .deadline = clock_seconds() + fetcher->seconds,
        .cancelled = cancelled,
        .body = bytes,
        .error = error,
    };
    fetch.handle = libcurl_new_handle(curl, fetch.problem);
    bool ok = false;
    if (fetch.handle && fetch.multi && fetch.url) {
        set_options(&fetch);
        ok = aim(&fetch, url, size, "the image's URL") && follow_redirects(&fetch);
    } else {
        error_set(error, ERROR_SYSTEM, "libcurl could not start");
    }
    curl->cleanup(fetch.handle);
    curl->multi_cleanup(fetch.multi);
    curl->url_cleanup(fetch.url);
    return ok;
}
