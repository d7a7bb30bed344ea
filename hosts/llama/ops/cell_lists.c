#include "ops/cell_lists.h"

#include "memory/cache.h"
#include "util/util.h"

static const int32_t *list_of(const ggml_tensor *lists, int64_t slice) {
    return (const int32_t *)((const uint8_t *)lists->data + slice * lists->nb[1]);
}

/* As for one request in a cache that it has to itself. */
static bool is_in_order(const ggml_tensor *lists, int64_t cells) {
    bool in_order = lists->ne[1] == 1;
    for (int i = 0; in_order && i < lists->ne[0]; i++)
        in_order = list_of(lists, 0)[i] < 0 || list_of(lists, 0)[i] == i;
    return in_order && cells <= lists->ne[0];
}

/* False if a query sees a cell twice. */
static bool scatter(const uint16_t *columns, const int32_t *list, int64_t count, uint16_t *cells) {
    for (int64_t i = 0; i < count; i++) {
        if (list[i] < 0 || columns[i] == MASK_HIDDEN) continue;
        if (cells[list[i]] != MASK_HIDDEN) return false;
        cells[list[i]] = columns[i];
    }
    return true;
}

static bool read_mask(const ggml_tensor *node, cell_mask *made) {
    const ggml_tensor *mask = node->src[MASK], *lists = node->src[CELL_LISTS];
    const int64_t queries = node->src[QUERIES]->ne[TOKENS], slices = lists->ne[1];
    int64_t cells = 1;
    for (int64_t slice = 0; slice < slices; slice++) {
        const int32_t *list = list_of(lists, slice);
        for (int64_t i = 0; i < lists->ne[0]; i++) cells = list[i] < cells ? cells : list[i] + 1;
    }
    made->mask = *mask;
    made->mask.ne[0] = cells;
    if (is_in_order(lists, cells)) return true;

    const size_t count = slices * queries * cells;
    if (count > made->capacity)
        made->entries = reallocate(made->entries, made->capacity = 2 * count, sizeof(uint16_t));
    for (size_t i = 0; i < count; i++) made->entries[i] = MASK_HIDDEN;
    made->mask.data = made->entries;
    made->mask.ne[TOKENS] = slices * queries;
    made->mask.ne[STREAMS] = 1;
    made->mask.nb[TOKENS] = cells * sizeof(uint16_t);
    for (int64_t query = 0; query < slices * queries; query++) {
        const uint8_t *columns = (const uint8_t *)mask->data + query % queries * mask->nb[TOKENS] +
                                 query / queries % mask->ne[STREAMS] * mask->nb[STREAMS];
        if (!scatter((const uint16_t *)columns, list_of(lists, query / queries), lists->ne[0],
                     made->entries + query * cells))
            return false;
    }
    return true;
}

static cell_mask *mask_for(cell_masks *masks, uint64_t graph, const ggml_tensor *node) {
    for (cell_mask *known = masks->latest; known < masks->latest + 2; known++) {
        if (known->of == node->src[MASK] && known->graph == graph && cache_of(node->src[KEYS]))
            return known;
    }
    cell_mask *made = &masks->latest[masks->made++ % 2];
    made->of = read_mask(node, made) ? node->src[MASK] : NULL;
    made->graph = graph;
    return made->of ? made : NULL;
}

bool cell_lists_resolve(cell_masks *masks, uint64_t graph, const ggml_tensor *node,
                        resolved_node *resolved) {
    resolved->node = *node;
    const ggml_tensor *lists = node->src[CELL_LISTS], *mask = node->src[MASK];
    if (!lists) return true;
    for (int i = QUERIES; i <= VALUES; i++) {
        resolved->inputs[i] = *node->src[i];
        resolved->node.src[i] = &resolved->inputs[i];
    }
    ggml_tensor *q = &resolved->inputs[QUERIES];
    if (q->ne[TOKENS] == 1) q->nb[TOKENS] = q->nb[STREAMS];
    if (!mask || mask->type != GGML_TYPE_F16 || mask->ne[HEADS] != 1 ||
        lists->type != GGML_TYPE_I32 || lists->ne[1] != q->ne[STREAMS] ||
        (q->ne[STREAMS] > 1 && q->nb[STREAMS] != q->ne[TOKENS] * q->nb[TOKENS]))
        return false;
    cell_mask *over_cells = mask_for(masks, graph, node);
    if (!over_cells) return false;
    q->ne[TOKENS] *= q->ne[STREAMS];
    q->ne[STREAMS] = 1;
    resolved->inputs[KEYS].ne[TOKENS] = resolved->inputs[VALUES].ne[TOKENS] =
        over_cells->mask.ne[0];
    resolved->node.src[MASK] = &over_cells->mask;
    return true;
}
