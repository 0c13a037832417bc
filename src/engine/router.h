/* Chooses the replica for a request. docs/replicas.md gives the rules.
 *
 * It never looks into a pool. It remembers where it last sent each prefix, so it also knows of
 * those that are still being computed, and a wrong guess costs only a restore. For one thread at a
 * time.
 */
#pragma once

#include "cache/chain.h"

enum {
    ROUTER_MAX_REPLICAS = 64,
    ROUTER_NO_REPLICA = -1,
};

typedef struct Router Router;

typedef struct {
    int replicas;
    size_t pages;    /* in all their pools; 0 if no prefix is cached */
    bool shares_ram; /* so a request that moves restores its prefix */
} RouterOptions;

/* What would become of the request there, from best to worst. */
typedef enum {
    WELCOME_STARTS,
    WELCOME_QUEUES,
    WELCOME_REFUSED,
} Welcome;

typedef struct {
    int requests; /* that run or wait */
    Welcome welcome;
} ReplicaLoad;

typedef struct {
    const Chain *chain; /* with the keys of the prompt's pages, if prefixes are cached */
    int length;
    int instructions; /* where they end, or 0 */
} RoutedPrompt;

typedef struct {
    int replica;
    /* Where its prefix last went, and the whole pages of that; or ROUTER_NO_REPLICA, if it has none
     * that is worth following. */
    int home;
    int pages;
} Placement;

Router *router_new(const RouterOptions *options);

/* Takes NULL. */
void router_free(Router *router);

/* `loads` has one for each replica. */
Placement router_place(Router *router, RoutedPrompt prompt, const ReplicaLoad *loads);
