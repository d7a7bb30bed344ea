#include "common/record.h"

#include <string.h>

static const char magic[4] = {'K', 'V', 'S', 'K'};

static void add_word(uint64_t sums[4], uint32_t word) {
    sums[0] += word;
    sums[1] += sums[0];
    sums[2] += sums[1];
    sums[3] += sums[2];
}

static kvs_record_header header_for(const uint8_t *fields, size_t bytes, kvs_record_kind kind) {
    uint64_t sums[4] = {0};
    const uint8_t *end = fields + bytes;
    for (uint32_t word; end - fields >= (ptrdiff_t)sizeof word; fields += sizeof word) {
        memcpy(&word, fields, sizeof word);
        add_word(sums, word);
    }
    while (fields < end) add_word(sums, *fields++);
    kvs_record_header header = {.version = KVS_RECORD_VERSION, kind, bytes};
    memcpy(header.magic, magic, sizeof magic);
    memcpy(header.checksum, sums, sizeof sums);
    return header;
}

uint8_t *kvs_put(kvs_writer *out, const void *from, size_t count) {
    out->used += count;
    if (!out->bytes || out->used > out->room) return NULL;
    uint8_t *at = out->bytes + out->used - count;
    return from ? memcpy(at, from, count) : at;
}

size_t kvs_begin_record(kvs_writer *out) {
    kvs_put(out, NULL, sizeof(kvs_record_header));
    return out->used;
}

void kvs_end_record(const kvs_writer *out, size_t start, kvs_record_kind kind) {
    if (!out->bytes || out->used > out->room) return;
    const kvs_record_header header = header_for(out->bytes + start, out->used - start, kind);
    memcpy(out->bytes + start - sizeof header, &header, sizeof header);
}

const uint8_t *kvs_take(kvs_reader *in, void *to, size_t count) {
    const uint8_t *at = count <= in->left ? in->bytes : NULL;
    *in = at ? (kvs_reader){at + count, in->left - count} : (kvs_reader){0};
    if (at && to) memcpy(to, at, count);
    return at;
}

kvs_reader kvs_take_record(kvs_reader *in) {
    kvs_record_header header = {0};
    const uint8_t *start = kvs_take(in, &header, sizeof header);
    return kvs_take(in, NULL, header.bytes) ? (kvs_reader){start, sizeof header + header.bytes}
                                            : (kvs_reader){0};
}

kvs_reader kvs_open_record(kvs_reader *in, kvs_record_kind kind) {
    kvs_reader fields = kvs_take_record(in);
    const uint8_t *given = kvs_take(&fields, NULL, sizeof(kvs_record_header));
    if (!given) return fields;
    const kvs_record_header right = header_for(fields.bytes, fields.left, kind);
    return memcmp(given, &right, sizeof right) == 0 ? fields : (*in = (kvs_reader){0});
}

bool kvs_is_record(kvs_reader in) {
    return in.left >= sizeof magic && memcmp(in.bytes, magic, sizeof magic) == 0;
}
