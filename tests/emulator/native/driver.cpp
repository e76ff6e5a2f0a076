// A stand-in libcuda.so.1: the table of entry points, the count of calls, and injected failures.
#include "copies.h"
#include "granules.h"
#include "graphs.h"
#include "links.h"
#include "nccl.h"

struct Failure {
    std::string name;  // "*" stands for every call
    long countdown;
    bool lasting;
    int error;
};

static auto &failures = immortal<std::vector<Failure>>();
static auto &calls = immortal<std::map<std::string, long, std::less<>>>();
static long all_calls, injected;

// A comma-separated list of NAME[@N][+][=ERROR]: the N-th call from now fails, and with + all later ones.
// A negative ERROR sends that signal to the process, and lets the call succeed.
static void emulatorFail(const char *list) {
    failures.clear();
    for (char *at = (char *)list; *at; at += *at == ',') {
        size_t length = strcspn(at, "@+=,");
        Failure failure{{at, length}, 1, false, UNKNOWN};
        at += length;
        if (*at == '@') failure.countdown = strtol(at + 1, &at, 10);
        if (*at == '+') failure.lasting = true, at++;
        if (*at == '=') failure.error = strtol(at + 1, &at, 10);
        require(length && (!*at || *at == ','), INVALID_VALUE);
        failures.push_back(failure);
    }
}

static void emulatorCalls(long *count, const char *name) { *count = strcmp(name, "*") ? calls[name] : all_calls; }
static void emulatorInjected(long *count) { *count = injected; }

static int injected_error(const char *name) {
    int error = 0;
    for (Failure &failure : failures)
        if (failure.name == "*" || failure.name == name)
            if (--failure.countdown == 0 || (failure.countdown < 0 && failure.lasting)) error = failure.error;
    injected += error != 0;
    return error;
}

enum Need { NOTHING, INIT };

struct Entry {
    const char *name;
    int since;  // The first CUDA version for which the name means this signature.
    void *watched, *direct;
};

template <auto function, int line> struct Wrapper;
template <typename... Arguments, void (*function)(Arguments...), int line> struct Wrapper<function, line> {
    static inline const char *name;
    static inline Need need;
    static inline long *count;

    template <bool watched> static int call(Arguments... arguments) {
        std::lock_guard guard(driver_lock);
        if (watched) {
            ++*count, ++all_calls;
            int error = injected_error(name);
            if (error < 0) kill(getpid(), -error);
            else if (error) return error;
        }
        if (need == INIT && !initialized) return NOT_INITIALIZED;
        try {
            function(arguments...);
            return 0;
        } catch (Error error) {
            return error;
        }
    }

    static Entry entry(const char *public_name, int since, Need needed) {
        name = public_name, need = needed, count = &calls[name];
        return {name, since, (void *)call<true>, (void *)call<false>};
    }
};

#define ENTRY_AS(name, function, since, need) Wrapper<function, __COUNTER__>::entry(#name, since, need)
#define ENTRY(name) ENTRY_AS(name, name, 0, INIT)
#define EARLY(name) ENTRY_AS(name, name, 0, NOTHING)
#define NCCL_ENTRY(name) ENTRY_AS(name, nccl::name, 0, NOTHING),

static const auto &entries = *new std::vector<Entry>{
    EARLY(cuInit), EARLY(cuDriverGetVersion), EARLY(cuGetErrorName), EARLY(cuGetErrorString),

    ENTRY(cuDeviceGetCount), ENTRY(cuDeviceGet), ENTRY(cuDeviceGetName),
    ENTRY_AS(cuDeviceGetUuid, cuDeviceGetUuid_v2, 11040, INIT), ENTRY(cuDeviceGetUuid),
    ENTRY(cuDeviceGetAttribute), ENTRY(cuDeviceCanAccessPeer), ENTRY(cuDevicePrimaryCtxRetain),
    ENTRY(cuDevicePrimaryCtxRelease), ENTRY(cuDevicePrimaryCtxGetState),

    ENTRY(emulatorCreateContext),
    ENTRY(cuCtxGetCurrent), ENTRY(cuCtxSetCurrent), ENTRY(cuCtxPushCurrent), ENTRY(cuCtxPopCurrent),
    ENTRY(cuCtxGetStreamPriorityRange), ENTRY(cuCtxEnablePeerAccess), ENTRY(cuFlushGPUDirectRDMAWrites),
    ENTRY_AS(cuCtxGetDevice, cuCtxGetDevice_v2, 13000, INIT), ENTRY(cuCtxGetDevice),
    ENTRY_AS(cuCtxSynchronize, cuCtxSynchronize_v2, 13000, INIT), ENTRY(cuCtxSynchronize),

    ENTRY(cuStreamCreate), ENTRY(cuStreamCreateWithPriority), ENTRY(cuStreamDestroy), ENTRY(cuStreamGetCtx),
    ENTRY(cuStreamQuery), ENTRY(cuStreamSynchronize), ENTRY(cuStreamWaitEvent), ENTRY(cuStreamWriteValue32),
    ENTRY(cuStreamBeginCapture), ENTRY(cuStreamEndCapture), ENTRY(cuStreamIsCapturing),
    ENTRY(cuStreamGetCaptureInfo), ENTRY(cuStreamGetId), ENTRY(cuStreamWaitValue32),
    ENTRY(cuThreadExchangeStreamCaptureMode),
    ENTRY(cuEventCreate), ENTRY(cuEventRecord), ENTRY(cuEventQuery), ENTRY(cuEventSynchronize), ENTRY(cuEventDestroy),

    ENTRY(cuMemAlloc), ENTRY(cuMemAllocAsync), ENTRY(cuMemAllocManaged), ENTRY(cuMemFree), ENTRY(cuMemFreeAsync),
    ENTRY(cuMemGetInfo), ENTRY(cuMemGetAddressRange), ENTRY(cuMemHostAlloc), ENTRY(cuMemAllocHost),
    ENTRY(cuMemFreeHost), ENTRY(cuMemHostRegister), ENTRY(cuMemHostUnregister), ENTRY(cuMemHostGetDevicePointer),
    ENTRY(cuPointerGetAttribute), ENTRY(cuPointerGetAttributes),
    ENTRY(cuIpcGetMemHandle), ENTRY(cuIpcOpenMemHandle), ENTRY(cuIpcCloseMemHandle),
    ENTRY(cuMemAddressReserve), ENTRY(cuMemAddressFree), ENTRY(cuMemCreate), ENTRY(cuMemRelease), ENTRY(cuMemMap),
    ENTRY(cuMemUnmap), ENTRY(cuMemSetAccess), ENTRY(cuMemRetainAllocationHandle),
    ENTRY(cuMemExportToShareableHandle), ENTRY(cuMemImportFromShareableHandle),

    ENTRY(cuMemcpyAsync), ENTRY(cuMemcpy2DAsync), ENTRY(cuMemsetD8Async),
    ENTRY(cuMemsetD32Async), ENTRY(cuMemcpy),
    ENTRY_AS(cuMemcpyHtoD, cuMemcpy, 0, INIT), ENTRY_AS(cuMemcpyDtoH, cuMemcpy, 0, INIT),
    ENTRY_AS(cuMemcpyHtoDAsync, cuMemcpyAsync, 0, INIT), ENTRY_AS(cuMemcpyDtoHAsync, cuMemcpyAsync, 0, INIT),
    ENTRY_AS(cuMemcpyDtoDAsync, cuMemcpyAsync, 0, INIT),
    ENTRY_AS(cuMemcpyBatchAsync, cuMemcpyBatchAsync_v2, 13000, INIT),
    ENTRY_AS(cuMemcpyBatchAsync, cuMemcpyBatchAsync, 12080, INIT),

    ENTRY(cuModuleLoadData), ENTRY(cuModuleUnload), ENTRY(cuModuleGetFunction), ENTRY(cuLaunchKernel), ENTRY(cuLaunchKernelEx),
    ENTRY(cuGraphCreate), ENTRY(cuGraphAddKernelNode), ENTRY(cuGraphInstantiateWithFlags), ENTRY(cuGraphLaunch),
    ENTRY(cuGraphExecKernelNodeSetParams), ENTRY(cuGraphDestroy), ENTRY_AS(cuGraphExecDestroy, cuGraphDestroy, 0, INIT),
    ENTRY(cuUserObjectCreate), ENTRY(cuGraphRetainUserObject),
    ENTRY(cuGraphAddEventRecordNode), ENTRY(cuGraphAddDependencies), ENTRY(cuGraphRemoveDependencies),

    ENTRY(emulatorCopy), ENTRY(emulatorGate), EARLY(emulatorLimitMemory),
    EARLY(emulatorFail), EARLY(emulatorCalls), EARLY(emulatorInjected),

    EACH_NCCL_FUNCTION(NCCL_ENTRY) NCCL_ENTRY(ncclCommInitRank)
};

[[maybe_unused]] static const bool failures_read = [] {
    const char *list = getenv("EMULATOR_FAIL");
    try {
        if (list && option("EMULATOR_FAIL_RANK", RANK) == RANK) emulatorFail(list);
    } catch (Error) {
        crash("EMULATOR_FAIL must be a list of NAME[@N][+][=ERROR]", 0, 0);
    }
    return true;
}();

static const Entry *look_up(const char *name, int version) {
    for (const Entry &entry : entries)
        if (!strcmp(entry.name, name) && version >= entry.since) return &entry;
    return nullptr;
}

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t, int *status) {
    int driver_version;
    cuDriverGetVersion(&driver_version);
    const Entry *entry = look_up(name, version);
    *function = entry && entry->since <= driver_version ? entry->watched : nullptr;
    if (!strcmp(name, "cuGetProcAddress") && version >= 12000) *function = (void *)cuGetProcAddress_v2;
    if (status) *status = !*function;
    return 0;
}

EXPORT int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    cuGetProcAddress_v2(name, function, version, flags, nullptr);
    return *function ? 0 : NOT_FOUND;
}

// The same library stands in for libnccl.so.2, whose functions are found by their symbols.
#define NCCL_SYMBOL(name)                                                                                        \
    EXPORT int name(i64 a, i64 b, i64 c, i64 d, i64 e, i64 f, i64 g, i64 h) {                                    \
        return ((int (*)(i64, i64, i64, i64, i64, i64, i64, i64))look_up(#name, 0)->watched)(a, b, c, d, e, f, g, h); \
    }
EACH_NCCL_FUNCTION(NCCL_SYMBOL)
EXPORT const char *ncclGetErrorString(int) { return "an emulated error"; }

EXPORT int ncclCommInitRank(Clique **handle, int size, NcclId id, int rank) {
    return ((int (*)(Clique **, int, NcclId, int))look_up("ncclCommInitRank", 0)->watched)(handle, size, id, rank);
}

// For the tests and the stand-in CuPy, whose calls are neither counted nor made to fail.
EXPORT void *emulatorEntry(const char *name) {
    const Entry *entry = look_up(name, 12080);
    return entry ? entry->direct : nullptr;
}
