#include "kernels/cuda/nccl.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

#define LIBRARY "libnccl.so.2"

enum {
    LEAST_VERSION = 21800,
    SUCCESS = 0,
    TYPE_BYTE = 1, /* ncclUint8 */
};

/* As in NCCL's header, with int for its enums. */
typedef struct {
    int (*version)(int *version);
    const char *(*describe)(int result);
    int (*make_name)(NcclName *name);
    int (*join)(void **communicator, int ranks, NcclName name, int rank);
    int (*start_group)(void);
    int (*end_group)(void);
    int (*send)(const void *data, size_t count, int type, int rank, void *communicator,
                void *stream);
    int (*receive)(void *data, size_t count, int type, int rank, void *communicator, void *stream);
    int (*late_result)(void *communicator, int *result);
    int (*abort)(void *communicator);
} Calls;

static const struct {
    const char *name;
    size_t offset;
} SYMBOLS[] = {
    {"ncclGetVersion", offsetof(Calls, version)},
    {"ncclGetErrorString", offsetof(Calls, describe)},
    {"ncclGetUniqueId", offsetof(Calls, make_name)},
    {"ncclCommInitRank", offsetof(Calls, join)},
    {"ncclGroupStart", offsetof(Calls, start_group)},
    {"ncclGroupEnd", offsetof(Calls, end_group)},
    {"ncclSend", offsetof(Calls, send)},
    {"ncclRecv", offsetof(Calls, receive)},
    {"ncclCommGetAsyncError", offsetof(Calls, late_result)},
    {"ncclCommAbort", offsetof(Calls, abort)},
};

struct Nccl {
    Calls calls;
    void *communicator;
    atomic_bool has_given_up;
    pthread_t aborter;
    bool has_aborter;
};

static bool check(const Nccl *nccl, int result, Error *error)
{
    return result == SUCCESS ||
           error_set(error, ERROR_SYSTEM, "NCCL has failed: %s", nccl->calls.describe(result));
}

static bool find_calls(Calls *calls, Error *error)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    for (size_t i = 0; i < COUNT_OF(SYMBOLS); i++) {
        void *address = library ? dlsym(library, SYMBOLS[i].name) : NULL;
        if (!address) {
            return error_set(error, ERROR_SYSTEM,
                             "cannot open NCCL (%s): install it, or name its folder in "
                             "LD_LIBRARY_PATH",
                             dlerror());
        }
        memcpy((char *)calls + SYMBOLS[i].offset, (const void *)&address, sizeof address);
    }
    int version = 0;
    calls->version(&version);
    return version >= LEAST_VERSION ||
           error_set(error, ERROR_SYSTEM, LIBRARY " is too old: install NCCL 2.18 or later");
}

Nccl *nccl_open(Error *error)
{
    Nccl *nccl = memory_new(1, sizeof *nccl);
    if (!find_calls(&nccl->calls, error)) {
        free(nccl);
        return NULL;
    }
    return nccl;
}

bool nccl_make_name(Nccl *nccl, NcclName *name, Error *error)
{
    return check(nccl, nccl->calls.make_name(name), error);
}

bool nccl_join(Nccl *nccl, NcclName name, const Peers *peers, Error *error)
{
    void *communicator = NULL;
    if (!check(nccl, nccl->calls.join(&communicator, peers->count, name, peers->rank), error)) {
        return false;
    }
    nccl->communicator = communicator;
    return true;
}

bool nccl_trade(Nccl *nccl, const Trade trades[MAX_RANKS], void *stream, Error *error)
{
    const Calls *calls = &nccl->calls;
    if (nccl->has_given_up) {
        return error_set(error, ERROR_SYSTEM, "another rank has failed");
    }
    int result = calls->start_group();
    for (int rank = 0; result == SUCCESS && rank < MAX_RANKS; rank++) {
        const Trade *trade = &trades[rank];
        if (trade->sent_bytes > 0) {
            result = calls->send(trade->sent, trade->sent_bytes, TYPE_BYTE, rank,
                                 nccl->communicator, stream);
        }
        if (result == SUCCESS && trade->received_bytes > 0) {
            result = calls->receive(trade->received, trade->received_bytes, TYPE_BYTE, rank,
                                    nccl->communicator, stream);
        }
    }
    int ending = calls->end_group();
    return check(nccl, result, error) && check(nccl, ending, error);
}

bool nccl_is_sound(Nccl *nccl, Error *error)
{
    int result = SUCCESS;
    return nccl->has_given_up ||
           (check(nccl, nccl->calls.late_result(nccl->communicator, &result), error) &&
            check(nccl, result, error));
}

static void *abort_communicator(void *context)
{
    Nccl *nccl = context;
    nccl->calls.abort(nccl->communicator);
    return NULL;
}

/* An abort tells the kernels at once, but returns only when the graphs are gone. */
void nccl_give_up(Nccl *nccl)
{
    if (!atomic_exchange(&nccl->has_given_up, true)) {
        nccl->has_aborter = pthread_create(&nccl->aborter, NULL, abort_communicator, nccl) == 0;
    }
}

/* Nothing is under way, and unlike ncclCommDestroy(), an abort needs no other rank. */
void nccl_close(Nccl *nccl)
{
    if (!nccl) {
        return;
    }
    if (nccl->has_aborter) {
        pthread_join(nccl->aborter, NULL);
    } else if (nccl->communicator) {
        abort_communicator(nccl);
    }
    free(nccl);
}
