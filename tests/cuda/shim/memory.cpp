/* The shim's device: its memory, streams and graphs. */
#include <map>
#include <mutex>
#include <vector>

#include <sys/mman.h>
#include <unistd.h>

#include "cuda_runtime.h"

shim_settings shim = {9, 3, 0, 0, cudaSuccess};

struct shim_stream {};

struct shim_graph {
    std::vector<std::function<void()>> launches;
};

namespace {

struct Allocation {
    char *pages;
    size_t bytes;
};

std::map<const char *, Allocation, std::greater<>> allocations;
shim_graph *recording;
cudaStream_t recorded_stream;

/* While one lives, device memory can be touched. */
struct Access {
    static void set(int protection) {
        for (const auto &entry : allocations)
            mprotect(entry.second.pages, entry.second.bytes, protection);
    }
    Access() { set(PROT_READ | PROT_WRITE); }
    ~Access() { set(PROT_NONE); }
};

cudaError_t planted_failure() {
    return shim.calls_to_failure > 0 && --shim.calls_to_failure == 0 ? shim.failure : cudaSuccess;
}

cudaError_t outside_capture() {
    return recording ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

} // namespace

void shim_trust_pointers(void) { shim.trusts_pointers = 1; }

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "the shim refused the call";
}

cudaError_t cudaGetDevice(int *device) {
    *device = 0;
    return planted_failure();
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
    *value = attribute == cudaDevAttrComputeCapabilityMajor ? shim.major
             : attribute == cudaDevAttrMultiProcessorCount  ? shim.processors
                                                            : 0;
    return planted_failure();
}

cudaError_t cudaDeviceSynchronize(void) { return outside_capture(); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *pointer) {
    const char *at = static_cast<const char *>(pointer);
    const auto below = allocations.lower_bound(at);
    const bool inside =
        below != allocations.end() && at < below->second.pages + below->second.bytes;
    *found = {inside || shim.trusts_pointers ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered,
              0};
    return planted_failure();
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    if (recording) return outside_capture();
    const size_t page = sysconf(_SC_PAGESIZE), inside = (bytes + page - 1) / page * page;
    void *mapped = mmap(nullptr, inside + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return cudaErrorMemoryAllocation;
    char *pages = static_cast<char *>(mapped) + page;
    char *start = pages + (inside - bytes) / sizeof(uint4) * sizeof(uint4);
    allocations[start] = {pages, inside};
    const Access access;
    memset(pages, 0xFF, inside);
    *memory = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    const size_t page = sysconf(_SC_PAGESIZE);
    const auto freed = allocations.extract(static_cast<char *>(memory));
    if (freed) munmap(freed.mapped().pages - page, freed.mapped().bytes + 2 * page);
    return outside_capture();
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) {
    const Access access;
    memcpy(to, from, bytes);
    return outside_capture();
}

cudaError_t shim_launch(const cudaLaunchConfig_t &config, const std::function<void()> &kernel) {
    const dim3 grid = config.gridDim;
    if (!grid.x || !grid.y || !grid.z || std::max(grid.y, grid.z) > 65535 ||
        config.blockDim.x % SHIM_WARP)
        return cudaErrorInvalidConfiguration;
    if (const cudaError_t error = planted_failure()) return error;
    const auto run = [=] {
        static std::mutex device;
        const std::lock_guard<std::mutex> lock(device);
        const Access access;
        shim_run_grid(config, kernel);
    };
    if (recording && config.stream != recorded_stream) return outside_capture();
    recording ? (void)recording->launches.emplace_back(run) : run();
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    *stream = new shim_stream;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    recording = new shim_graph;
    recorded_stream = stream;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
    *graph = recording;
    recording = nullptr;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *copy, cudaGraph_t graph, unsigned long long) {
    *copy = new shim_graph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
    for (const auto &launch : graph->launches) launch();
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }
