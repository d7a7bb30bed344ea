/* A parsed policy string. */
#ifndef KVS_POLICY_H
#define KVS_POLICY_H

#include "core/context.h"

enum { KVS_LONGEST_POLICY = 1024, KVS_LONGEST_FOLDER = 800 };

typedef enum kvs_trigger { KVS_TRIGGER_SKETCH, KVS_TRIGGER_SOUND, KVS_TRIGGER_NONE } kvs_trigger;

/* Keys that a policy does not take are 0. */
typedef struct kvs_settings {
    double gamma;   /* share of the estimated mass to cover */
    double budget;  /* most rows to read or keep for each KV head */
    double keep;    /* the same, as a share of the rows */
    double certify; /* share of the true mass that may be left out */
    double drafts;  /* queries after the first that are still steps, and not a prompt */
    double skims;   /* 1 if evicted rows are recalled by skim */
    int least_rows; /* only for auto, which reads all of fewer */

    double window, sinks; /* newest and oldest rows, which are never evicted */
    double pool;          /* width of the average over neighbouring scores */
    double adaptive;      /* 1 if a layer's heads share its budget by their scores */

    double sources; /* share of the budget whose rows decay their neighbours */
    double neighbours, rounds;

    double block;   /* tokens that close together */
    double trigger; /* a kvs_trigger */
    double rank;    /* of the sketch; 0 for an eighth of the content */
    double tau;     /* nominal recall */
    double limit;   /* most rows that a step recalls before it reads all */
} kvs_settings;

struct kvs_policy {
    /* At most one of these. With none, everything is read. */
    const struct kvs_recall *recall;
    const struct kvs_scorer *scorer;
    bool vestige;
    kvs_settings settings;
    bool lossy;
    kvs_allocator allocator;
    char archive[KVS_LONGEST_FOLDER + 1];
    char text[KVS_LONGEST_POLICY + 1];
};

/* The most rows of which a selector reads all. The oldest page and the newest are always read. */
static inline int kvs_whole_rows(const kvs_settings *settings, int page_rows) {
    return kvs_max(kvs_max(2 * page_rows, (int)settings->budget), settings->least_rows - 1);
}

static inline bool kvs_needs_store(const kvs_policy *policy) {
    return policy && (policy->scorer || policy->vestige);
}

#endif
