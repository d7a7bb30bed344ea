/* The policies: a line for each. api/policy.c includes this twice, with other macros.
 *
 *     SELECTS(name, keys, defaults)    every row stays, and kvs_select_<name> chooses at each step
 *     KEEPS(name, keys, defaults)      kvs_keep_<name> evicts
 *     PRESET(name, keys, keeper, selector, defaults) */

/* These settings must gain time, and pass the quality gate on every model that is measured. They
 * are for a host's rows: on those that the library may pack, auto is kvs_as_pack. */
SELECTS(auto, BIT(SKIP), .gamma = SKIM_GAMMA, .skip = PREFILL_SKIP)
PRESET(dense, 0, &kvs_keep_all, NULL, .gamma = 0)
SELECTS(moira, BIT(GAMMA), .gamma = 0.99)
SELECTS(quest, SIZED, .budget = 2048)
SELECTS(skim, SKIMMED, .gamma = SKIM_GAMMA, .drafts = 7)
PRESET(pack, PACKING, &kvs_keep_newest, NULL, PACK_DEFAULTS, .skip = PREFILL_SKIP)
PRESET(graphkv, POOLED | BIT(SEED) | GRAPH, NULL, NULL, .sources = 0.3, .neighbours = 8,
       .rounds = 1)
KEEPS(snapkv, POOLED, .budget = 2048, .window = 32, .pool = 7)
KEEPS(pyramidkv, POOLED, .budget = 2048, .window = 32, .pool = 7)
KEEPS(h2o, SCORED, .budget = 2048, .window = 32)
KEEPS(knorm, SCORED, .budget = 2048)
KEEPS(cake, POOLED, .budget = 2048, .window = 32, .pool = 5)
KEEPS(streaming, EVICTING, .budget = 2048, .sinks = 4)
KEEPS(keydiff, SCORED, .budget = 2048)
KEEPS(expected, SCORED, .budget = 2048, .sinks = 4)
KEEPS(kvzip, SIZED | BIT(SINKS) | BIT(WINDOW), .budget = 2048, .sinks = 4)
KEEPS(random, SCORED | BIT(SEED), .budget = 2048)
PRESET(vestige, TIERED, &kvs_keep_salient, &kvs_select_vestige, .keep = 1.0 / 32, .sinks = 4,
       .block = 4096, .tau = 0.9, .limit = 4096)
