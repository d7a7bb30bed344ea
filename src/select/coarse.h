/* When skim's codes are too coarse for a query, on the CPU and on a GPU. Some models have a head
 * whose logits span thousands of nats, and the codes then cannot tell which rows hold its mass. */
#ifndef KVS_COARSE_H
#define KVS_COARSE_H

/* A page's codes move a logit by about |query * scale| / sqrt(12) nats. The limit is 1.5 nats. */
#define KVS_COARSE_SQUARES (12 * 1.5F * 1.5F)

/* Pages, from the oldest to the newest. Most must be past the limit: one long key puts one there.
 */
enum { KVS_COARSE_SAMPLES = 3 };

#endif
