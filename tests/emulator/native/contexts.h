// Devices, their primary contexts, and what every other part of the emulated driver shares.
#pragma once
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

// An entry point throws one of these, and its caller gets it as the CUresult.
enum Error {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    ALREADY_MAPPED = 208,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    UNKNOWN = 999,
};

using Address = uintptr_t;

static void require(bool condition, Error error) {
    if (!condition) throw error;
}

// For what a real GPU would answer with a dead context, or with silently wrong data.
[[noreturn]] static void crash(const char *what, Address address, size_t size) {
    fprintf(stderr, "emulated GPU: %s (%zu bytes at %#zx)\n", what, size, address);
    abort();
}

static long option(const char *name, long fallback) {
    const char *text = getenv(name);
    return text && *text ? strtol(text, nullptr, 0) : fallback;
}

// Workers and progress threads outlive static destructors, so shared state is never destroyed.
template <typename T> static T &immortal() { return *new T; }

static const long RANK = option("PMI_RANK", option("PMIX_RANK", option("OMPI_COMM_WORLD_RANK", 0)));
static const int GPUS = option("EMULATOR_GPUS", 1);
static const bool MPS = option("EMULATOR_MPS", 0);
static const bool OWN_GPUS = option("EMULATOR_OWN_GPUS", 0);
static const long PEER_ACCESS = option("EMULATOR_PEER_ACCESS", 1);
static const bool TOUCHABLE = option("EMULATOR_TOUCHABLE", 0);

// Held by every entry point and by the worker, except while they wait.
static auto &driver_lock = immortal<std::mutex>();
static std::minstd_rand dice(option("EMULATOR_SEED", 0) * 1000 + RANK + 1);
static bool initialized, forked;

struct Stream;
struct Context {
    int device, retained = 0;
    std::set<int> peers;
    std::shared_ptr<Stream> legacy;
};

static auto &contexts = immortal<std::deque<Context>>();
static thread_local Context *context_stack[64];
static thread_local int context_depth;

static Context *current_or_null() { return context_depth ? context_stack[context_depth - 1] : nullptr; }

static Context *current() {
    require(current_or_null() && current_or_null()->retained, INVALID_CONTEXT);
    return current_or_null();
}

static Context *primary(int device) {
    require(device >= 0 && device < GPUS, INVALID_DEVICE);
    return &contexts[device];
}

static Context *checked(Context *context) {
    for (Context &known : contexts)
        if (&known == context) return context;
    throw INVALID_CONTEXT;
}

// Equal on two ranks exactly when they mean the same GPU.
static long gpu_identity(int device) { return (OWN_GPUS ? RANK + 1 : 0) * 256 + device; }

static void cuInit(unsigned flags) {
    require(!flags, INVALID_VALUE);
    require(!forked, NOT_INITIALIZED);
    require(GPUS > 0, NO_DEVICE);
    if (initialized) return;
    for (int device = 0; device < GPUS; device++) contexts.push_back({device});
    pthread_atfork([] { driver_lock.lock(); }, [] { driver_lock.unlock(); },
                   [] { forked = true, initialized = false, driver_lock.unlock(); });
    initialized = true;
}

static void cuDriverGetVersion(int *version) { *version = option("EMULATOR_DRIVER_VERSION", 13000); }

static void cuGetErrorName(int error, const char **name) {
    static const struct {
        int code;
        const char *name;
    } names[] = {
        {0, "CUDA_SUCCESS"},
        {1, "CUDA_ERROR_INVALID_VALUE"},
        {2, "CUDA_ERROR_OUT_OF_MEMORY"},
        {3, "CUDA_ERROR_NOT_INITIALIZED"},
        {4, "CUDA_ERROR_DEINITIALIZED"},
        {100, "CUDA_ERROR_NO_DEVICE"},
        {101, "CUDA_ERROR_INVALID_DEVICE"},
        {201, "CUDA_ERROR_INVALID_CONTEXT"},
        {205, "CUDA_ERROR_MAP_FAILED"},
        {208, "CUDA_ERROR_ALREADY_MAPPED"},
        {217, "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"},
        {304, "CUDA_ERROR_OPERATING_SYSTEM"},
        {400, "CUDA_ERROR_INVALID_HANDLE"},
        {500, "CUDA_ERROR_NOT_FOUND"},
        {600, "CUDA_ERROR_NOT_READY"},
        {700, "CUDA_ERROR_ILLEGAL_ADDRESS"},
        {704, "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED"},
        {712, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"},
        {713, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"},
        {719, "CUDA_ERROR_LAUNCH_FAILED"},
        {800, "CUDA_ERROR_NOT_PERMITTED"},
        {801, "CUDA_ERROR_NOT_SUPPORTED"},
        {900, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"},
        {906, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT"},
        {907, "CUDA_ERROR_CAPTURED_EVENT"},
        {999, "CUDA_ERROR_UNKNOWN"},
    };
    *name = nullptr;
    for (auto &known : names)
        if (known.code == error) *name = known.name;
    require(*name, INVALID_VALUE);
}

static void cuGetErrorString(int error, const char **text) { cuGetErrorName(error, text); }
static void cuDeviceGetCount(int *count) { *count = GPUS; }
static void cuDeviceGet(int *device, int ordinal) { *device = primary(ordinal)->device; }

static void cuDeviceGetName(char *name, int length, int device) {
    primary(device);
    snprintf(name, length, "Emulated GPU");
}

static void cuDeviceGetUuid_v2(char *uuid, int device) {
    long identity = gpu_identity(primary(device)->device);
    memcpy(uuid, "emulated", 8);
    memcpy(uuid + 8, &identity, 8);
}

static void cuDeviceGetUuid(char *uuid, int device) {
    cuDeviceGetUuid_v2(uuid, device);
    if (option("EMULATOR_MIG", 0)) memset(uuid + 8, 0, 8);
}

constexpr size_t MAX_PITCH = INT32_MAX;

static void cuDeviceGetAttribute(int *value, int attribute, int device) {
    primary(device);
    switch (attribute) {
    case 11: *value = MAX_PITCH; break;
    case 16: *value = option("EMULATOR_MULTIPROCESSORS", 4); break;  // MULTIPROCESSOR_COUNT
    case 41:                      // UNIFIED_ADDRESSING
    case 83:                      // MANAGED_MEMORY
    case 89:                      // CONCURRENT_MANAGED_ACCESS
    case 91: *value = 1; break;   // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    case 75: *value = 9; break;   // COMPUTE_CAPABILITY_MAJOR
    case 76: *value = 0; break;   // COMPUTE_CAPABILITY_MINOR
    case 133: *value = MPS; break;
    default: throw INVALID_VALUE;
    }
}

static void cuDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = primary(device) != primary(peer) && PEER_ACCESS;
}

static void cuCtxEnablePeerAccess(Context *peer, unsigned) {
    require(checked(peer) != current() && PEER_ACCESS, PEER_ACCESS_UNSUPPORTED);
    require(current()->peers.insert(peer->device).second, PEER_ACCESS_ALREADY_ENABLED);
}

static void cuDevicePrimaryCtxRetain(Context **context, int device) { (*context = primary(device))->retained++; }

static void cuDevicePrimaryCtxRelease(int device) {
    require(primary(device)->retained, INVALID_CONTEXT);
    primary(device)->retained--;
}

static void cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = primary(device)->retained > 0;
}

// One that is not its GPU's primary context.
static void emulatorCreateContext(Context **context, int device) {
    contexts.push_back({primary(device)->device, 1});
    *context = &contexts.back();
}

static void cuCtxGetCurrent(Context **context) { *context = current_or_null(); }

static void cuCtxPushCurrent(Context *context) {
    if (context_depth == std::size(context_stack)) crash("contexts are pushed and never popped", 0, 0);
    context_stack[context_depth] = checked(context);
    context_depth++;
}

static void cuCtxPopCurrent(Context **context) {
    require(context_depth, INVALID_CONTEXT);
    if (context) *context = current_or_null();
    context_depth--;
}

static void cuCtxSetCurrent(Context *context) {
    if (context) checked(context);
    if (context_depth) context_depth--;
    if (context) cuCtxPushCurrent(context);
}

static void cuCtxGetDevice(int *device) { *device = current()->device; }
static void cuCtxGetDevice_v2(int *device, Context *context) { *device = (context ? checked(context) : current())->device; }

static void cuFlushGPUDirectRDMAWrites(int target, int scope) {
    current();
    require(!target && (scope == 100 || scope == 200), INVALID_VALUE);
}

static void cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    current();
    if (least) *least = 0;
    if (greatest) *greatest = -5;
}
