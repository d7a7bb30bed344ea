/* kvskim: attention that reads and keeps less of a KV cache.
 *
 * A step is: write rows, report them with kvs_index_update, call kvs_attend. A program with no
 * cache of its own, or one that evicts, uses a kvs_store. kvskim_pack.h has the calls that pack a
 * host's own cache, and kvskim_cuda.h those for a GPU.
 *
 * - A call that fails changes nothing, and kvs_context_error says why it failed.
 * - Structs start with their own size. Set it to sizeof, and zero the fields you do not use.
 * - A context, index or store serves one call at a time. Policies never change and can be shared.
 * - Strides are in bytes. Freeing NULL does nothing.
 */
#ifndef KVSKIM_H
#define KVSKIM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVS_API __attribute__((visibility("default")))

#define KVS_VERSION "0.1.0"

#define KVS_MAX_THREADS 512
#define KVS_MAX_LAYERS 1024
#define KVS_MAX_KV_HEADS 256
#define KVS_MAX_QUERY_HEADS 1024
#define KVS_MAX_WIDTH 4096
#define KVS_MAX_LENGTH (1 << 30) /* also the most queries times query heads in a batch */

/* Numbers never change; new ones go at the end. */
typedef enum kvs_status {
    KVS_OK = 0,
    KVS_ERR_ARGUMENT = 1,
    KVS_ERR_UNSUPPORTED = 2,
    KVS_ERR_MEMORY = 3,
    KVS_ERR_STALE_INDEX = 4, /* only with kvs_context_options.check_index */
    KVS_ERR_FILE = 5,        /* the archive cannot be made or written */
    KVS_ERR_DEVICE = 6       /* there is no GPU, or a CUDA call failed */
} kvs_status;

/* Q8_0 and Q4_0 are ggml's blocks of 32 numbers behind an f16 scale. F8_E4M3 is OCP's 8-bit
 * float, with no scale: fold yours into the queries and the output. */
typedef enum kvs_type {
    KVS_F32 = 0,
    KVS_F16 = 1,
    KVS_BF16 = 2,
    KVS_Q8_0 = 3,
    KVS_Q4_0 = 4,
    KVS_F8_E4M3 = 5
} kvs_type;

/* The version of the library that is loaded. */
KVS_API const char *kvs_version(void);
KVS_API const char *kvs_status_text(kvs_status status);

/* ---- Execution context: threads, kernels, scratch memory, counters and the last error ---- */

typedef struct kvs_context kvs_context;

typedef struct kvs_context_options {
    size_t size;
    void *user; /* passed to the three hooks */
    /* Calls work(job, i) once for each i below count, in any order and on any threads, and
     * returns when all have ended. NULL uses OpenMP. */
    void (*parallel_for)(void *user, int32_t count, void (*work)(void *job, int32_t i), void *job);
    /* Both or neither. allocate returns memory aligned to 64 bytes, or NULL. A store's rows come
     * straight from the system, so that they can go back to it. */
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory);
    /* Nonzero compares each page summary with its rows before use, which catches a write that
     * was never reported to the index. It costs more than dense attention. */
    int32_t check_index;
} kvs_context_options;

/* options may be NULL. A new context has the fastest kernels, and OpenMP's thread count, or with a
 * parallel_for one for each core. */
KVS_API kvs_status kvs_context_create(const kvs_context_options *options, kvs_context **context);
KVS_API void kvs_context_free(kvs_context *context);
/* Why the latest failed call on this context failed. */
KVS_API const char *kvs_context_error(const kvs_context *context);
KVS_API kvs_status kvs_context_set_threads(kvs_context *context, int32_t threads);
/* Forces a kernel tier by name. KVS_ERR_UNSUPPORTED if this CPU cannot run it. */
KVS_API kvs_status kvs_context_set_kernels(kvs_context *context, const char *name);
KVS_API const char *kvs_context_kernels(const kvs_context *context);
/* The tiers that this CPU runs, slowest first; NULL past the last. */
KVS_API const char *kvs_kernels_name(int32_t number);

/* Why a decode step under a lossy policy read every row. */
typedef enum kvs_fallback {
    KVS_FALLBACK_SHORT = 0,    /* too few rows to choose among */
    KVS_FALLBACK_FLAT = 1,     /* the policy asked for every row */
    KVS_FALLBACK_NO_PAGES = 2, /* many rows, but each page is partly hidden or carries a bias */
    KVS_FALLBACK_NO_INDEX = 3, /* the call had no index */
    /* These two are for a host that copies its own rows to a store. */
    KVS_FALLBACK_NO_STORE = 4,   /* it could not, as for a sliding window */
    KVS_FALLBACK_NO_QUERIES = 5, /* it has too few queries to score by, as after a restore */
    /* More rows were to be recalled than the policy's limit, or a GPU's scratch was full. */
    KVS_FALLBACK_OVERFLOW = 6
} kvs_fallback;
#define KVS_FALLBACK_SLOTS 16

/* A step is one decode query in one call, so a token takes one step for each layer. */
typedef struct kvs_counters {
    size_t size;
    uint64_t bytes_read;       /* by steps: rows and summaries, and bytes_summarized */
    uint64_t bytes_dense;      /* the rows that those steps could see */
    uint64_t bytes_summarized; /* the part of bytes_read that built summaries or scored rows */
    uint64_t decode_steps;
    uint64_t sparse_steps; /* steps that left out a row, or had packed ones */
    uint64_t prompt_queries;
    uint64_t fallbacks[KVS_FALLBACK_SLOTS]; /* steps, by kvs_fallback */
    uint64_t evictions;                     /* of one layer each */
    uint64_t rows_recalled;                 /* from an archive, by steps that did not overflow */
    /* Under certify, the largest share of its true mass that a query head can have left out. */
    double certified_bound;
    /* In prompt chunks: logits that were worked out in integers, and those that PV then skipped. */
    uint64_t logits_rounded, logits_skipped;
} kvs_counters;

/* Copies out the counts since they were last taken, and sets them to zero. */
KVS_API kvs_status kvs_context_take_counters(kvs_context *context, kvs_counters *counters);
/* "short", "flat" and so on; NULL for a slot that has no reason. */
KVS_API const char *kvs_fallback_name(int32_t fallback);

/* ---- Policy: which rows a query reads ---- */

typedef struct kvs_policy kvs_policy;

/* text is name[,key=value...], such as "moira,gamma=0.99". */
KVS_API kvs_status kvs_policy_parse(kvs_context *context, const char *text, kvs_policy **policy);
KVS_API void kvs_policy_free(kvs_policy *policy);
/* The policy in a standard spelling, with its main settings. It parses back to the same policy. */
KVS_API const char *kvs_policy_text(const kvs_policy *policy);

typedef struct kvs_policy_info {
    size_t size;
    const char *archive;    /* the folder, or NULL; it lasts as long as the policy */
    int32_t lossy;          /* nonzero: it may skip rows, as "auto" always may */
    int32_t evicts;         /* nonzero: it runs in a kvs_store, and kvs_attend refuses it */
    int32_t window_queries; /* how many of the latest queries it scores or packs rows by */
    int32_t sums_attention; /* nonzero: its scores are kvs_attention_mass over every query */
    int32_t recalls;        /* nonzero: it takes only MLA rows, and its store loses none */
    int64_t whole_tokens;   /* a lossy one skips nothing in a sequence this short, in full pages */
    int32_t packs;          /* nonzero: it runs in a kvs_store, or on a view that has a kvs_pack */
    int32_t rounds_prefill; /* nonzero: its prompt chunks are lossy too */
    int32_t fits_queries;   /* nonzero: it scores by the queries' moments, and needs a rotation */
    int32_t replays;        /* nonzero: it scores by kvs_store_replay */
    int32_t may_pack;       /* nonzero: it packs, or as "auto" does so where it can */
    int32_t packs_evicted;  /* nonzero: evicted rows are packed, and steps recall them */
    int32_t exact_window;   /* where it packs, the newest tokens that it leaves exact */
} kvs_policy_info;

KVS_API kvs_status kvs_policy_describe(kvs_context *context, const kvs_policy *policy,
                                       kvs_policy_info *info);

/* ---- View: one layer's cache, as the host laid it out ---- */

typedef struct kvs_pack kvs_pack;

/* The cache is `blocks` blocks of `block_tokens` tokens, and token t of block b is slot
 * b * block_tokens + t. Its key for head h is the key_width contiguous numbers at
 * keys + b * key_block_stride + t * key_token_stride + h * key_head_stride; values likewise.
 * For an MLA cache, point values at the keys with a smaller width. */
typedef struct kvs_view {
    size_t size;
    const void *keys, *values;
    size_t key_block_stride, key_token_stride, key_head_stride;
    size_t value_block_stride, value_token_stride, value_head_stride;
    kvs_type key_type, value_type;
    int32_t key_width, value_width;
    int32_t blocks, block_tokens, heads;
    /* [blocks][block_tokens], or NULL. With it, slot s is token slot_map[s] of block 0, and block
     * strides are not read. A cache that holds single tokens anywhere can so give each sequence
     * blocks of its own tokens. Report a changed entry to the index like a changed row. */
    const int32_t *slot_map;
    /* NULL, or the pack whose layer of this number holds some of the rows: see kvskim_pack.h. */
    kvs_pack *pack;
    int32_t pack_layer;
} kvs_view;

/* ---- Row index: summaries of one view's pages, and the order its rows were written in ---- */

typedef struct kvs_index kvs_index;

/* The index serves any policy, and every sequence in the view. It may be made for a cache that
 * already holds rows, and may outlive the context. A page's summary is built by the first call that
 * sees it full, if the policy needs one. */
KVS_API kvs_status kvs_index_create(kvs_context *context, int32_t blocks, int32_t block_tokens,
                                    kvs_index **index);
KVS_API void kvs_index_free(kvs_index *index);
/* Reports slots that received new tokens, oldest token first. Negative slots are padding.
 * A rollback writes nothing and needs no report. */
KVS_API kvs_status kvs_index_update(kvs_context *context, kvs_index *index, const int64_t *slots,
                                    size_t count);
/* For a host that leaves its writes to the library. Copies token i of `rows`, which is one block of
 * the same heads, widths and types, to slots[i] of the view, and reports that as kvs_index_update
 * does. The view's memory must be writable, and it has no slot_map or pack. */
KVS_API kvs_status kvs_index_write(kvs_context *context, kvs_index *index, const kvs_view *view,
                                   const kvs_view *rows, const int64_t *slots, size_t count);
/* Reports rows that changed but still belong to the same tokens, as after a rotary shift. */
KVS_API kvs_status kvs_index_invalidate(kvs_context *context, kvs_index *index, int64_t first_slot,
                                        size_t count);
/* The memory that the index holds now. Room for summaries that were never built is not counted. */
KVS_API size_t kvs_index_bytes(const kvs_index *index);

/* ---- Attention ---- */

/* A rotary embedding: pair i turns by frequencies[i] radians for each position. */
typedef struct kvs_rotation {
    size_t size;
    const float *frequencies;
    int32_t first_channel, pairs;
    int32_t interleaved; /* nonzero: a pair is two neighbours; or else, channels i and i + pairs */
} kvs_rotation;

/* Queries are numbered through the whole batch, sequence by sequence. The logit of a row is
 *     cap(scale * q.k) + slope * bias
 * where cap(x) is softcap * tanh(x / softcap), or x if softcap is 0, and slope is 1 without
 * alibi_slopes. With a mask, bias is the mask's entry, and -INFINITY hides the row. Without one,
 * a sequence's queries stand at its last positions, each sees the rows up to its own, and bias is
 * minus the distance between the two under ALiBi, or else 0.
 * A row that no query of a sequence sees is not read for it and may hold anything. */
typedef struct kvs_batch {
    size_t size;
    const float *queries; /* each head is key_width contiguous numbers */
    size_t query_stride, query_head_stride;
    const int32_t *lengths;      /* [sequences] positions, the queries' own included */
    const int32_t *query_counts; /* [sequences]; NULL gives each sequence one query */
    /* Position p of sequence s is in block block_table[s * table_width + p / block_tokens].
     * NULL puts sequence s in block s. */
    const int32_t *block_table;
    const void *mask; /* [queries][positions], or NULL */
    size_t mask_stride;
    const float *alibi_slopes; /* [query_heads], or NULL */
    const float *sinks;        /* [query_heads] logits that join the softmax with no value */
    /* An output, or NULL: [sequences][KV heads] rows that the sequence's last step read. */
    int32_t *rows_read;
    int32_t sequences, table_width;
    int32_t query_heads;   /* a multiple of view.heads; neighbours share a KV head */
    kvs_type mask_type;    /* F32, F16 or BF16 */
    int32_t bidirectional; /* nonzero: without a mask, each query sees the whole sequence */
    float scale, softcap;
    /* Nonzero: each query sees only this many tokens, its own included. It takes no mask and no
     * bidirectional batch. */
    int32_t sliding_window;
    /* [sequences], or NULL. Nonzero: its queries are a prompt chunk, however few. Set it where you
     * know, or the end of a prompt can be taken for steps. A store that evicts does not read it. */
    const uint8_t *prefill;
    /* What the queries and keys have been turned by, with 0 pairs for nothing. Only "expected"
     * reads it. */
    const kvs_rotation *rotation;
} kvs_batch;

/* Writes out[queries][query_heads][value_width] and, unless it is NULL, the natural log of each
 * softmax's denominator, over the rows that were read, to lse[queries][query_heads]. A query that
 * sees nothing gets zeros and -INFINITY.
 *
 * A sequence with one query is a decode step, which reads the rows that the policy picks. One with
 * more is a prompt chunk, unless the policy takes that many drafts as steps. A chunk is exact under
 * all policies but "auto" and "pack". A NULL policy is "dense". With a NULL index every step is
 * dense. Memory is allocated only when a call needs more scratch than any before it. */
KVS_API kvs_status kvs_attend(kvs_context *context, const kvs_policy *policy, kvs_index *index,
                              const kvs_view *view, const kvs_batch *batch, float *out, float *lse);

/* Tells how much attention each row got, with no queries-by-rows matrix. lse is what an exact
 * kvs_attend returned for the same view and batch. Adds each row's softmax weights, summed over
 * the sequence's queries and the KV head's query heads, to mass[sequences][heads][positions].
 * Unless it is NULL, squares gets the sum of their squares in the same way. positions is at least
 * the longest length. */
KVS_API kvs_status kvs_attention_mass(kvs_context *context, const kvs_view *view,
                                      const kvs_batch *batch, const float *lse, int32_t positions,
                                      float *mass, float *squares);

/* For "expected" over a host's own cache. Adds one sequence's queries to their mean and covariance,
 * which a kvs_ranking can then give to a store. Tokens that came before are passed over. `moments`
 * is kvs_moments_bytes of memory, zero at first, and a copy of its bytes serves as well. */
KVS_API kvs_status kvs_moments_add(kvs_context *context, const kvs_view *view,
                                   const kvs_batch *batch, void *moments);
KVS_API size_t kvs_moments_bytes(int32_t query_heads, int32_t key_width);

/* ---- Store: one sequence's cache, in memory that the library owns, head by head ----
 *
 * For each layer in turn: kvs_store_append, then kvs_store_attend. Under a policy that evicts, or
 * with a sliding window, call kvs_store_evict when the prompt has ended, and later whenever
 * kvs_store_info says that it is due. Under pack that call packs the rows that have aged, and if it
 * is left out, the layer's next append does.
 *
 * "auto" is pack here. It keeps a layer's rows, and skims them, if they are quantised or MLA's, or
 * have a sliding window. A batch that pack would refuse makes it dequantise the layer for good.
 */

typedef struct kvs_store kvs_store;

/* A NULL policy is "dense". The store may outlive the policy and the context. */
KVS_API kvs_status kvs_store_create(kvs_context *context, const kvs_policy *policy, int32_t layers,
                                    kvs_store **store);
/* The copy shares nothing with the store. It has an archive of its own, in the same folder. */
KVS_API kvs_status kvs_store_copy(kvs_context *context, const kvs_store *store, kvs_store **copy);
KVS_API void kvs_store_free(kvs_store *store);

/* Writes one layer as it is held, with its archived rows. The bytes have a version and a checksum,
 * suit any CPU, and can be imported by every later release. *size is their room, and gets their
 * count; with NULL bytes that is all. */
KVS_API kvs_status kvs_store_export(kvs_context *context, const kvs_store *store, int32_t layer,
                                    void *bytes, size_t *size);
/* Makes a store from the exports of all of one's layers, in order and end to end. Under the same
 * policy it goes on as that one would have. Another policy must be able to hold the rows as they
 * are: packed, evicted or archived. */
KVS_API kvs_status kvs_store_import(kvs_context *context, const kvs_policy *policy, int32_t layers,
                                    const void *bytes, size_t size, kvs_store **store);

/* Copies in the tokens at `count` slots of a view, oldest first. Negative slots are padding, and
 * NULL slots are 0, 1, 2 and so on. A layer takes its heads, widths and types from its first rows.
 * More than one token is a prompt, and brings the layer's archived rows back. */
KVS_API kvs_status kvs_store_append(kvs_context *context, kvs_store *store, int32_t layer,
                                    const kvs_view *rows, const int64_t *slots, size_t count);

/* kvs_attend for the tokens that were appended last. The batch holds one sequence; its lengths and
 * block_table are not read. A policy that evicts or packs takes no mask, ALiBi or bidirectional
 * batch. A layer's sliding_window is that of its first batch. */
KVS_API kvs_status kvs_store_attend(kvs_context *context, kvs_store *store, int32_t layer,
                                    const kvs_batch *batch, float *out, float *lse);

/* Under "kvzip", scores `count` tokens from `first` by a replay: a request to repeat them, and then
 * the tokens again, which have been appended last. The batch holds the replay's queries. Truncate
 * the store afterwards. Take the prompt's chunks in order, and evict when all have been replayed.
 */
KVS_API kvs_status kvs_store_replay(kvs_context *context, kvs_store *store, int32_t layer,
                                    const kvs_batch *batch, int32_t first, int32_t count);

/* What rows are ranked by, in place of what the store saw. */
typedef struct kvs_ranking {
    size_t size;
    /* Finite numbers that replace the policy's scores, or NULL. Higher is kept. Row i of head h,
     * as kvs_store_info lists them, has scores[h * head_scores + i]. */
    const float *scores;
    size_t head_scores;
    /* The last tokens' queries, if they were attended elsewhere, and the lse that they got. */
    const kvs_batch *window;
    const float *lse;
    /* Under "expected", NULL or from kvs_moments_add. A window will do instead, with no lse. */
    const void *moments;
} kvs_ranking;

/* Cuts a layer to its budget, and gives the memory back to the system. ranking may be NULL. Take
 * the layers in order: under cake and kvzip, the last one settles the budgets of all.
 *
 * Rows that have left a sliding window go first. A layer within its budget, or under a policy that
 * does not evict, loses only those, and keeps the last 128 of them for a rollback.
 *
 * Under vestige it closes full blocks and chooses the kept rows afresh, and takes no scores. */
KVS_API kvs_status kvs_store_evict(kvs_context *context, kvs_store *store, int32_t layer,
                                   const kvs_ranking *ranking);

/* Forgets all but the first `tokens` tokens, in every layer. Rows that were evicted since then
 * come back only from an archive, and packed ones stay packed. KVS_ERR_UNSUPPORTED if a layer that
 * is otherwise whole would miss rows of its sliding window: see earliest_rollback. */
KVS_API kvs_status kvs_store_truncate(kvs_context *context, kvs_store *store, int32_t tokens);

/* One layer. The pointers last until the store next changes. */
typedef struct kvs_store_info {
    size_t size;
    const kvs_view *rows;     /* one block, each head's exact rows oldest first; NULL before any */
    const int32_t *lengths;   /* [heads] rows */
    const int32_t *positions; /* [heads][rows->block_tokens] the token that each row is of */
    uint64_t bytes_rows;      /* keys and values */
    uint64_t bytes_resident;  /* those, in whole pages, and what is kept about them */
    uint64_t bytes_archived;
    int32_t tokens;     /* appended and not truncated, evicted or not */
    int32_t evicted_at; /* what tokens was at the latest eviction, or 0 */
    int32_t eviction_due;
    int32_t earliest_rollback; /* the fewest tokens, other than 0, that it can be truncated to */
    /* Under vestige, the first `closed` tokens are split into tiers. Token t is bit t % 64 of word
     * t / 64, in those that are kept and in those that the latest step recalled. */
    int32_t closed;
    const uint64_t *kept, *recalled;
    uint64_t bytes_packed; /* the part of bytes_resident that holds packed rows */
    int32_t calibrating;   /* under vestige, nonzero while steps still change the trigger */
} kvs_store_info;

KVS_API kvs_status kvs_store_describe(kvs_context *context, const kvs_store *store, int32_t layer,
                                      kvs_store_info *info);

#ifdef __cplusplus
}
#endif

#endif
