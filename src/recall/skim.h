/* skim, for one KV head of one decode step: weighs every row by its code, picks the rows that hold
 * the mass, and lets each page's mean value stand for the rest. */
#ifndef KVS_SKIM_H
#define KVS_SKIM_H

#include "attend/ragged.h"
#include "policy/policy.h"
#include "recall/index.h"

enum { KVS_SKIM_PIECE = 16 }; /* pages that are scanned as one task */

typedef struct kvs_skim_head {
    const kvs_list *pages; /* to choose from; its result holds the rows read so far */
    const kvs_list *fixed; /* those rows, for a certificate */
    int number;
    uint64_t *unread; /* [pages] */
    int unread_rows;  /* after the latest round */
    kvs_list chosen;  /* in the latest round */
    float *tails;     /* [group] partials that stand for the unread rows */
    float rounding;   /* nats that a certificate allows for */
    int scanned;      /* pages, over all rounds */
    float longest_fixed_key;
    bool flat; /* it reads every row, and needs no scan */
    bool settled;
} kvs_skim_head;

/* What one head needs while it chooses. */
typedef struct kvs_skim {
    const kvs_call *call;
    const kvs_settings *settings;
    const kvs_index *index;
    kvs_skim_head *head;
    int pages; /* that are listed: all, or a sample */

    size_t lane_stride;
    const uint8_t **entries;
    uint64_t *unread;
    float *queries, *references; /* [group, padded to quads] */
    float *weights, *shares;
    float *masses; /* [pieces][group, padded to quads] */
    float *page_tails, *value_sums;
} kvs_skim;

void kvs_skim_take(kvs_arena *arena, const kvs_call *call, int most_pages, kvs_skim *skim);

/* A head's first round counts on the estimated mass of the rows that it is about to read. One whose
 * certificate then fails goes by the mass that it has read, and after that reads all. */
typedef enum kvs_round { KVS_ROUND_HOPEFUL, KVS_ROUND_SURE, KVS_ROUND_ALL } kvs_round;

/* Tells from a few pages whether the head is flat, so that a flat one pays for almost no scan. It
 * looks at no other head, since tensor parallelism may put those on another rank. */
void kvs_skim_probe(kvs_skim *skim, kvs_skim_head *head);
/* In place of a round, for a flat head. */
void kvs_skim_read_all(const kvs_call *call, kvs_skim_head *head);

/* Each round in this order, with kvs_skim_scan for each piece on any thread. The sweep is scratch.
 */
void kvs_skim_open(kvs_skim *skim, kvs_skim_head *head, kvs_round round, kvs_sweep *sweep);
int kvs_skim_pieces(const kvs_skim *skim);
void kvs_skim_scan(const kvs_skim *skim, int piece);
void kvs_skim_choose(kvs_skim *skim, kvs_round round);

#endif
