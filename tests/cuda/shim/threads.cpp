/* Runs a grid's threads as coroutines. */
#include <cstdio>
#include <vector>

#include <boost/context/fiber.hpp>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

namespace {

using boost::context::fiber;

enum class Wait { START, WARP, BLOCK, END };

struct Thread {
    fiber own, scheduler;
    Wait wait = Wait::START;
    int line = 0;
};

/* Stacks are reused, since mapping them would take most of the time. */
struct Stack {
    unsigned thread;

    boost::context::stack_context allocate() const {
        constexpr size_t MOST_THREADS = 1024, BYTES = (32 << 10) + 64;
        static char memory[MOST_THREADS][BYTES];
        boost::context::stack_context stack;
        stack.size = BYTES;
        stack.sp = memory[thread] + BYTES;
        return stack;
    }

    void deallocate(boost::context::stack_context &) const {}
};

Thread *running;
/* A lane offers again while later lanes have yet to read the last offers. */
shim_offer offers[2][SHIM_WARP];
unsigned meeting, blocks_run;

void pause(Wait wait, int line) {
    Thread &self = *running;
    self.wait = wait;
    self.line = line;
    self.scheduler = std::move(self.scheduler).resume();
}

void require_together(const Thread &a, const Thread &b) {
    if (a.wait == b.wait && a.line == b.line) return;
    fprintf(stderr, "threads parted ways, at lines %d and %d\n", a.line, b.line);
    abort();
}

/* Up to its next barrier, or its end. */
void run_warp(std::vector<Thread> &threads, unsigned first, bool backwards) {
    do {
        for (unsigned i = 0; i < SHIM_WARP; i++) {
            threadIdx.x = first + (backwards ? SHIM_WARP - 1 - i : i);
            running = &threads[threadIdx.x];
            running->own = std::move(running->own).resume();
        }
        for (unsigned i = 1; i < SHIM_WARP; i++)
            require_together(threads[first], threads[first + i]);
        meeting++;
    } while (threads[first].wait == Wait::WARP);
}

void run_block(unsigned count, const std::function<void()> &kernel) {
    std::vector<Thread> threads(count);
    for (unsigned i = 0; i < count; i++) {
        Thread &self = threads[i];
        self.own = fiber(std::allocator_arg, Stack{i}, [&](fiber &&scheduler) {
            self.scheduler = std::move(scheduler);
            kernel();
            self.wait = Wait::END;
            self.line = 0;
            return std::move(self.scheduler);
        });
    }
    const unsigned order = blocks_run++ % 5;
    while (threads[0].wait != Wait::END) {
        for (unsigned i = 0; i < count; i += SHIM_WARP)
            run_warp(threads, order & 1 ? count - SHIM_WARP - i : i, order & 2);
        for (unsigned i = 0; i < count; i += SHIM_WARP) require_together(threads[0], threads[i]);
    }
}

} // namespace

const shim_offer *shim_meet(const shim_offer &own, int line) {
    shim_offer *all = offers[meeting % 2];
    all[threadIdx.x % SHIM_WARP] = own;
    pause(Wait::WARP, line);
    return all;
}

void __syncthreads(int line) { pause(Wait::BLOCK, line); } // NOLINT(bugprone-reserved-identifier)

/* Some grids run backwards, since no block may count on another. */
void shim_run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &kernel) {
    static unsigned grids_run;
    const bool backwards = grids_run++ % 3 == 1;
    gridDim = config.gridDim;
    const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
    for (unsigned i = 0; i < blocks; i++) {
        const unsigned block = backwards ? blocks - 1 - i : i;
        blockIdx =
            dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
        run_block(config.blockDim.x, kernel);
    }
}
