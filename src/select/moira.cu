/* moira: top-p over pages, whose mass comes from each key channel's mean and variance. */
#include "select/pages.cuh"

namespace kvs {

struct Moira : PageMethod<Moira> {
    static constexpr bool TOP_P = true;

    template <kvs_type TYPE>
    __device__ static void encode(const kvs_gpu_step &step, const Column<TYPE> &keys,
                                  const uint8_t *, uint8_t *entry) {
        float squares = 0;
#pragma unroll 16
        for (int row = 0; row < KVS_PAGE_ROWS; row++)
            squares += (keys.at(row) - keys.mean) * (keys.at(row) - keys.mean);
        store_half(entry, 0, step.padded_dim, keys.mean);
        store_half(entry, 1, step.padded_dim, squares / KVS_PAGE_ROWS);
    }

    /* For Gaussian keys, log E[exp(q.k)] = q.mean + q^2.variance / 2. */
    __device__ static float query_term(float q, int array) { return array ? q * q / 2 : q; }

    __device__ static float score(const kvs_gpu_step &step, float product) {
        constexpr float LOG2_PAGE_ROWS = 6;
        return logit_of(step, product) + LOG2_PAGE_ROWS;
    }

    /* The GQA group's mean share of the mass. */
    __device__ static float add_weight(const kvs_gpu_step &step, float weight, float behind) {
        return weight + exp2f(-behind) / (float)step.group;
    }

    __device__ static float allowance(const kvs_gpu_step &step, const Extent &) {
        return step.policy.allowance;
    }
};

const kvs_gpu_selector moira_selector = PAGE_SELECTOR<Moira>;

} // namespace kvs
