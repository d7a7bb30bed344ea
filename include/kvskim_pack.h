/* The policies "pack" and "auto" for a host that owns its cache. A kvs_store needs none of this.
 *
 * The host keeps writing exact rows to its cache. A kvs_pack takes them over as they age, and the
 * host can then give their memory back. A view that names the pack reads both kinds.
 *
 * A token here is a place in the host's cache: a view's slot, or its entry in a slot_map.
 */
#ifndef KVSKIM_PACK_H
#define KVSKIM_PACK_H

#include "kvskim.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Nonzero if the policy packs rows of this view's types and widths. If it does not, name no pack in
 * the view. "auto" then skims the rows, as it does in any view that has no pack. */
KVS_API int32_t kvs_pack_suits(const kvs_policy *policy, const kvs_view *rows);

/* For a policy that may pack. The pack may outlive it and the context, and serves one call at a
 * time. */
KVS_API kvs_status kvs_pack_create(kvs_context *context, const kvs_policy *policy, int32_t layers,
                                   kvs_pack **pack);
KVS_API void kvs_pack_free(kvs_pack *pack);

/* Packs what is old enough of one sequence, whose `count` tokens are at these slots, oldest first.
 * NULL slots are 0, 1, 2 and so on. The view names the pack and its layer, and its rows are f32,
 * f16 or bf16. Unless it is NULL, *first gets the number of the oldest token that this call may
 * have packed, or `count`. Rows that cannot be coded stay with the host.
 *
 * `batch` holds that sequence alone, and its lengths are not read. Unless the policy names
 * key_bits, each head of a page gets the bits that the batch's latest queries need. With a NULL
 * batch, or none of its queries, keys get 6 bits. */
KVS_API kvs_status kvs_pack_age_for(kvs_context *context, const kvs_view *view,
                                    const kvs_batch *batch, const int64_t *slots, int32_t count,
                                    int32_t *first);
/* The same with a NULL batch. */
KVS_API kvs_status kvs_pack_age(kvs_context *context, const kvs_view *view, const int64_t *slots,
                                int32_t count, int32_t *first);
/* The same for rows from saved state, which have no queries yet. Keys that were packed before get
 * their codes again. Others stay exact in their pages until the sequence's next kvs_pack_age_for,
 * which writes those pages back to the view, and packs them for its queries. */
KVS_API kvs_status kvs_pack_restored(kvs_context *context, const kvs_view *view,
                                     const int64_t *slots, int32_t count, int32_t *first);
/* Nonzero if the host's own rows of this token will not be read again. */
KVS_API int32_t kvs_pack_holds(const kvs_pack *pack, int32_t layer, int32_t token);
/* Call it for tokens that get other rows. Set `copied` if those may have come from kvs_pack_read,
 * as saved state does: packing them again then adds no error that grows. Without it, the call
 * needs no memory. */
KVS_API kvs_status kvs_pack_forget(kvs_context *context, kvs_pack *pack, int32_t layer,
                                   int32_t first_token, int32_t count, int32_t copied);
/* Writes the rows of those tokens that the pack holds to keys and values, [count][heads][width] in
 * the rows' own types, and leaves the others' places alone. Either may be NULL. */
KVS_API kvs_status kvs_pack_read(kvs_context *context, const kvs_pack *pack, int32_t layer,
                                 int32_t first_token, int32_t count, void *keys, void *values);

/* Sets some tokens' packed rows aside as they are, for kvs_pack_import into the same layer of any
 * pack with the same policy. The bytes have a version and a checksum, and an import refuses those
 * of another version. *size is their room, and gets their count; with NULL bytes that is all. */
KVS_API kvs_status kvs_pack_export(kvs_context *context, const kvs_pack *pack, int32_t layer,
                                   const int32_t *tokens, int32_t count, void *bytes, size_t *size);
/* As many tokens, which may be others, take the exported ones' places in order. */
KVS_API kvs_status kvs_pack_import(kvs_context *context, kvs_pack *pack, int32_t layer,
                                   const int32_t *tokens, int32_t count, const void *bytes,
                                   size_t size);

/* Moves the keys of each packed token t by shifts[t] positions, with no loss. Tokens from `count`
 * on stay. A page moves as one, so rows that part from theirs are first written back to the view,
 * which has no slot_map. Then shift the tokens that the pack does not hold. A layer has one
 * rotation for good. */
KVS_API kvs_status kvs_pack_shift(kvs_context *context, const kvs_view *view,
                                  const kvs_rotation *rotation, const int32_t *shifts,
                                  int32_t count);

/* For a rope whose shift also scales every key, as YaRN's does in llama.cpp. Call it after
 * kvs_pack_shift: it multiplies the rotated channels of all packed keys, with no loss. */
KVS_API kvs_status kvs_pack_scale(kvs_context *context, kvs_pack *pack, int32_t layer,
                                  float factor);

/* Under recall=skim, for a host that keeps every row of a sequence, in its cache or its own pack.
 * The store then packs none, in any layer, and this layer's steps recall their evicted rows from
 * the view, whose slot t is token t. Call it for each layer before the store's first eviction, and
 * again before a step if the view has changed. Such a store attends no prompts, and cannot be
 * copied. */
KVS_API kvs_status kvs_store_recall_from(kvs_context *context, kvs_store *store, int32_t layer,
                                         const kvs_view *view);

/* What one layer holds. */
typedef struct kvs_pack_info {
    size_t size;
    uint64_t bytes_resident, bytes_archived; /* the second is 0 */
    int32_t tokens;
} kvs_pack_info;

KVS_API kvs_status kvs_pack_describe(kvs_context *context, const kvs_pack *pack, int32_t layer,
                                     kvs_pack_info *info);

#ifdef __cplusplus
}
#endif

#endif
