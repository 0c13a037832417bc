/* libcurl, opened at run time, so that the program starts on a machine without it. */
#pragma once

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>

#include "base/common.h"

typedef struct {
    CURL *(*init)(void);
    void (*cleanup)(CURL *handle);
    CURLcode (*set)(CURL *handle, CURLoption option, ...);
    CURLcode (*get)(CURL *handle, CURLINFO info, ...);
    CURLcode (*perform)(CURL *handle);
    const char *(*describe)(CURLcode code);

    CURLM *(*multi_init)(void);
    CURLMcode (*multi_cleanup)(CURLM *multi);
    CURLMcode (*multi_add)(CURLM *multi, CURL *handle);
    CURLMcode (*multi_remove)(CURLM *multi, CURL *handle);
    CURLMcode (*multi_perform)(CURLM *multi, int *running);
    CURLMcode (*multi_poll)(CURLM *multi, struct curl_waitfd *more, unsigned more_count,
                            int milliseconds, int *ready);
    CURLMsg *(*multi_message)(CURLM *multi, int *left);

    CURLU *(*url_new)(void);
    void (*url_cleanup)(CURLU *url);
    CURLUcode (*url_set)(CURLU *url, CURLUPart part, const char *text, unsigned flags);
    CURLUcode (*url_get)(CURLU *url, CURLUPart part, char **text, unsigned flags);
    void (*release)(void *text); /* what url_get() gives */
} Curl;

/* False if libcurl.so.4 is not installed. */
bool libcurl_load(Curl *curl);

/* A handle with our name and the certificates to trust, which raises no signal; or NULL. It
 * explains its failures in `problem`. */
CURL *libcurl_new_handle(const Curl *curl, char problem[CURL_ERROR_SIZE]);

/* True of a failure that the certificates to trust would mend. */
bool libcurl_lacks_trust(CURLcode code);
