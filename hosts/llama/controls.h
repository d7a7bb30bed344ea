/* What the plug-in and the kvskim program share. Both come from one build, so it is not an API. */
#ifndef KVSKIM_CONTROLS_H
#define KVSKIM_CONTROLS_H

#include "stats.h"

#define PLUGIN_DEVICE "KVSKIM"
#define PLUGIN_FILE "libggml-kvskim.so"
/* Names a file of sizeof(plugin_stats) that the plug-in maps and counts in. `kvskim exec` reads it
 * from outside, so the counts survive however the host ends. */
#define PLUGIN_STATS_VARIABLE "KVSKIM_SHARED_STATS"
/* The name of the plugin_controls for ggml_backend_reg_get_proc_address. */
#define PLUGIN_CONTROLS "kvskim_controls"
/* The signals that `kvskim exec` passes on to its program, and the value that marks them. */
#define PLUGIN_SIGNALS SIGINT, SIGTERM, SIGHUP, SIGQUIT
enum { PLUGIN_SIGNAL_MARK = 0x6B7673 };

#define PLUGIN_BYPASS_CAUSES                                                                       \
    "flash attention is off, the model has none, or -ngl keeps layers from our device"

/* Sums over steps and KV heads. A share is of the step's attention mass, averaged over the group.
 */
typedef struct oracle_sums {
    double heads;
    double rows_seen, rows_read;
    double fewest_rows, fewest_page_rows; /* that hold as much mass as the rows read */
    double mass_left_out, most_left_out;
} oracle_sums;

/* What `kvskim eval` learns of each head. */
typedef struct plugin_audit {
    int layers;
    struct audited_layer {
        int heads;
        double rows_seen, rows_read[KVS_MAX_KV_HEADS];
    } * by_layer;
    /* The oracle costs several dense steps, so it sees only this query of a batch, and every
     * AUDIT_INTERVAL-th after it. */
    int first_sample;
    oracle_sums oracle;
    bool evicted; /* after a step, so that taking steps back may not undo them */
} plugin_audit;

enum { AUDIT_INTERVAL = 32 };

/* What one layer's prompt tells a scorer. It is one flat block from malloc, which starts with its
 * size in bytes. */
typedef struct layer_notes layer_notes;

/* A restored cache has rows but no queries, so `kvskim eval` keeps a context's notes itself. */
typedef struct plugin_notes {
    int window_queries; /* the most that any of its policies needs */
    bool sums_attention;
    /* While recording, the plug-in writes by_layer. After that, a sequence that goes back to
     * `tokens` tokens starts from copies of them. */
    bool recording;
    int tokens;
    layer_notes *by_layer[KVS_MAX_LAYERS];
} plugin_notes;

typedef struct plugin_controls {
    plugin_stats *stats; /* a cache counts its bytes in the one that was set when it was made */
    /* In this process: times that the host took the device, and that the device took attention. */
    _Atomic uint64_t backends, attention_claims;
    /* While this is set, each token of a batch is a decode step of its own. That gives the result
     * of feeding them one by one, and reads the weights once. */
    plugin_audit *audit;
    plugin_notes *notes; /* while this is set, notes are taken under every policy */
    bool quiet;          /* no start-up line */
    bool logs;           /* the counters' line, unless a kvskim command reports them itself */
    /* Call it between graphs. Returns false if the text is no policy. */
    bool (*set_policy)(const char *text);
} plugin_controls;

#endif
