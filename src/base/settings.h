/* The values of a policy's keys. Those that it does not take are 0. */
#ifndef KVS_SETTINGS_H
#define KVS_SETTINGS_H

typedef enum kvs_recall { KVS_RECALL_SKETCH, KVS_RECALL_SOUND, KVS_RECALL_NONE } kvs_recall;
typedef enum kvs_calibrate { KVS_ON_STEPS, KVS_ON_PROMPT, KVS_ON_BOTH } kvs_calibrate;

typedef struct kvs_settings {
    double gamma;   /* share of the estimated mass to cover: top-p */
    double budget;  /* most rows to read or keep for each KV head: top-k */
    double keep;    /* the same, as a share of the rows */
    double certify; /* share of the true mass that may be left out */
    double drafts;  /* queries after the first that are still decode steps */
    double skip;    /* most of the estimated mass that is left to mean values, without gamma */
    double skims;   /* 1 if evicted rows are packed, and recalled by their mass */

    double key_bits, value_bits; /* of packed rows; 0 key bits are chosen for each entry */

    double window, sinks; /* newest and oldest rows, which are never evicted or packed */
    double pool;          /* span of the average over neighbouring scores */
    double adaptive;      /* 1 if a layer's heads share its budget by their scores */
    double seed;          /* of random scores */

    double sources; /* share of the budget whose rows decay their neighbours */
    double neighbours, rounds;

    double block;      /* tokens that vestige closes together */
    double recall;     /* a kvs_recall */
    double rank;       /* of the sketch; 0 for an eighth of the content */
    double tau;        /* nominal recall */
    double limit;      /* most rows that a step recalls before it reads all */
    double min_tokens; /* no block closes until the full ones hold this many */
    double margin;     /* logits by which a recalled row may fall short of the best kept one */
    double refit;      /* overflows after which it calibrates again; 0 for never */
    double calibrate;  /* a kvs_calibrate */
} kvs_settings;

#endif
