/* quest: top-k over pages, whose logits are bounded by each key channel's maximum and minimum. */
#include "select/pages.cuh"

namespace kvs {

struct Quest : PageMethod<Quest> {
    static constexpr bool TOP_P = false;

    template <kvs_type TYPE>
    __device__ static void encode(const kvs_gpu_step &step, const Column<TYPE> &keys,
                                  const uint8_t *, uint8_t *entry) {
        store_half(entry, 0, step.padded_dim, keys.high + keys.flaw());
        store_half(entry, 1, step.padded_dim, keys.low);
    }

    __device__ static float query_term(float q, int array) {
        return array ? fminf(q, 0) : fmaxf(q, 0);
    }

    __device__ static float score(const kvs_gpu_step &, float product) { return product; }

    /* Softmax ignores a head's offset, so a page ranks by how near it comes to any head's best. */
    __device__ static float add_weight(const kvs_gpu_step &, float weight, float behind) {
        return fmaxf(weight, 1 / (1 + behind));
    }

    __device__ static float allowance(const kvs_gpu_step &step, const Extent &extent) {
        const kvs_gpu_policy &policy = step.policy;
        const int rows = extent.visible();
        const int budget = policy.keep > 0 ? (int)ceil(policy.keep * rows) : policy.budget;
        return (float)min(divide_up(max(rows - budget, 0), KVS_PAGE_ROWS), extent.optional);
    }
};

const kvs_gpu_selector quest_selector = PAGE_SELECTOR<Quest>;

} // namespace kvs
