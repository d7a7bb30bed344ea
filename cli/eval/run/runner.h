/* A runner is one way to run the model. Its name is "stock", a policy, or a type and CACHE_SUFFIX
 * for exact attention over one of llama.cpp's own caches. With the run's own type, that is a
 * control. A policy that a user's scorer ranks the rows for is "SCORER: POLICY". */
#ifndef KVSKIM_RUNNER_H
#define KVSKIM_RUNNER_H

#include "cli.h"

/* The others follow these two. */
enum { STOCK, DENSE, FIRST_POLICY, MOST_POLICIES = 12 };
#define CACHE_SUFFIX " cache"

bool is_stock(const char *runner);
bool is_cache_type(const char *runner);
bool has_own_scorer(const char *runner);
/* The policy that it attends with. */
const char *policy_of(const char *runner);
/* Runners with the same key get the same rows from a prompt. It is 0 for dense's. */
uint64_t reading_key(const char *runner);

#endif
