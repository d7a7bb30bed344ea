/* A file of attention calls, as record_rows writes it for bench_prefill. It is only a cache, for
 * one build on one machine.
 *
 * Each call is this header, then f16 keys[tokens][heads][width], the values likewise, and f32
 * queries[RECORDED_QUERIES][query_heads][width], which are the last tokens'. */
#ifndef KVSKIM_RECORDED_H
#define KVSKIM_RECORDED_H

#include <stdint.h>

enum { RECORDED_QUERIES = 512, RECORDED_MARK = 0x31776F72 };

typedef struct recorded_call {
    int32_t mark, layer, tokens, heads, query_heads, width;
    float scale, softcap;
} recorded_call;

#endif
