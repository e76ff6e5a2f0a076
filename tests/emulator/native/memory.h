// Allocations. A device address lies in a range that the host cannot touch; its bytes are ARENA further on.
#pragma once
#include "streams.h"

enum Kind { DEVICE, POOLED, IMPORTED, GRANULE, MANAGED, PINNED, REGISTERED };

struct Allocation {
    Address base;
    size_t size;
    Kind kind;
    Context *context;
    uint64_t id;
    off_t file_offset = 0;
    pid_t exporter = 0;
    int opened = 0;
    bool on_host() const { return kind == PINNED || kind == REGISTERED; }
    int file = -1;  // a granule's, which its neighbours in the reserved range may continue
    Address reserved_base = 0;
    size_t reserved_size = 0;
    bool accessible = true;
    Address exported_from = 0;
    bool holds(Address address, size_t length) const;
};

struct IpcHandle {
    pid_t pid;
    int file;
    off_t file_offset;
    size_t size;
    long gpu;
    Address address;
    char unused[24];
};
static_assert(sizeof(IpcHandle) == 64);

constexpr size_t ARENA = size_t(64) << 30, PAGE = 4096, POISONED = 64 << 10;
static auto &allocations = immortal<std::map<Address, Allocation>>();
static auto &vacated = immortal<std::multimap<std::pair<size_t, bool>, Address>>();  // by span, and whether imported
static Address arena, arena_used;
static int arena_file;
static off_t arena_file_size;
static uint64_t last_id;
static size_t memory_limit = option("EMULATOR_MEMORY", 8L << 30), memory_used;

static size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }
static bool in_arena(Address address) { return arena && address - arena < ARENA; }
static char *bytes_at(Address address) { return (char *)(in_arena(address) ? address + ARENA : address); }

static Allocation *find(Address address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    Allocation &candidate = std::prev(after)->second;
    return address - candidate.base < candidate.size ? &candidate : nullptr;
}

bool Allocation::holds(Address address, size_t length) const {
    Address end = base + size;
    if (!accessible || address < base) return false;
    return address + length <= end || (kind == GRANULE && find(end) && find(end)->holds(end, address + length - end));
}

static Allocation &starting_at(Address base, std::initializer_list<Kind> kinds, Error otherwise = INVALID_VALUE) {
    Allocation *found = find(base);
    require(found && found->base == base && std::count(kinds.begin(), kinds.end(), found->kind), otherwise);
    return *found;
}

static Allocation &record(Address base, size_t size, Kind kind) {
    return allocations[base] = {base, size, kind, current(), ++last_id};
}

static void open_arena() {
    if (arena) return;
    void *range = mmap(nullptr, 2 * ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    arena_file = memfd_create("emulated-gpu", MFD_CLOEXEC);
    if (range == MAP_FAILED || arena_file < 0) crash("cannot reserve the device's address range", 0, 2 * ARENA);
    arena = Address(range);
}

static void show(Address base, size_t span, int file, off_t offset, int sharing) {
    for (Address view : {base + ARENA, base})
        if (view != base || TOUCHABLE)
            require(mmap((void *)view, span, PROT_READ | PROT_WRITE, sharing | MAP_FIXED, file, offset) != MAP_FAILED,
                    OUT_OF_MEMORY);
}

static void hide(Address base, size_t span) {
    for (Address view : {base + ARENA, base})
        mmap((void *)view, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

// The address that was freed last is handed out first, to catch caches that go by address alone.
// Imports recycle their own addresses, since another thread may open or close one between a free and an allocation.
static Allocation &map_file(int file, off_t offset, size_t size, Kind kind, int sharing = MAP_SHARED) {
    size_t span = whole_pages(size);
    Address base = arena + arena_used;
    auto [first, last] = vacated.equal_range({span, kind == IMPORTED});
    if (first != last) {
        base = (--last)->second;
        vacated.erase(last);
    } else {
        require(arena_used + span < ARENA, OUT_OF_MEMORY);
        arena_used += span + PAGE;
    }
    show(base, span, file, offset, sharing);
    Allocation &allocation = record(base, size, kind);
    allocation.file_offset = offset;
    return allocation;
}

static void release(Address base) {
    auto found = allocations.find(base);
    if (found == allocations.end()) crash("memory was freed twice", base, 0);
    Allocation allocation = found->second;
    allocations.erase(found), losing_writes.erase(base + ARENA);
    size_t span = whole_pages(allocation.size);
    if (allocation.kind == MANAGED || allocation.kind == PINNED) munmap((void *)base, span);
    if (!in_arena(base)) return;
    hide(base, span);
    vacated.insert({{span, allocation.kind == IMPORTED}, base});
    if (allocation.kind == IMPORTED) return;
    fallocate(arena_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, allocation.file_offset, span);
    memory_used -= allocation.size;
}

// As on a real GPU, giving memory back waits for all queued work.
static void drain_and_release(Allocation &allocation) {
    Address base = allocation.base;
    drain_exclusively(allocation.context);
    release(base);
}

// Pages of the file are never reused, so a stale IPC mapping never shows a newer allocation's data.
static Address allocate_on_device(size_t size, Kind kind) {
    current(), check_unsafe_call();
    require(size, INVALID_VALUE);
    require(memory_used + size <= memory_limit, OUT_OF_MEMORY);
    open_arena();
    off_t offset = arena_file_size;
    require(!ftruncate(arena_file, arena_file_size += whole_pages(size)), OUT_OF_MEMORY);
    Address base = map_file(arena_file, offset, size, kind).base;
    memset(bytes_at(base), 0xA5, std::min(size, POISONED));
    memory_used += size;
    return base;
}

static Address allocate_on_host(size_t size, Kind kind) {
    current(), check_unsafe_call();
    require(size, INVALID_VALUE);
    void *base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(base != MAP_FAILED, OUT_OF_MEMORY);
    memset(base, 0xA5, std::min(size, POISONED));
    return record(Address(base), size, kind).base;
}

static void cuMemAlloc(Address *base, size_t size) { *base = allocate_on_device(size, DEVICE); }
static void cuMemAllocAsync(Address *base, size_t size, void *) { *base = allocate_on_device(size, POOLED); }
static void cuMemAllocManaged(Address *base, size_t size, unsigned) { *base = allocate_on_host(size, MANAGED); }
static void cuMemHostAlloc(Address *base, size_t size, unsigned) { *base = allocate_on_host(size, PINNED); }
static void cuMemAllocHost(Address *base, size_t size) { cuMemHostAlloc(base, size, 0); }
static void cuMemFree(Address base) { drain_and_release(starting_at(base, {DEVICE, POOLED, MANAGED})); }
static void cuMemFreeHost(Address base) { drain_and_release(starting_at(base, {PINNED})); }

static void cuMemFreeAsync(Address base, void *handle) {
    starting_at(base, {DEVICE, POOLED});
    enqueue(stream_of(handle), {[=] { release(base); }});
}

static void cuMemGetInfo(size_t *free, size_t *total) {
    current();
    *free = memory_limit - std::min(memory_used, memory_limit), *total = memory_limit;
}

static void emulatorLimitMemory(size_t limit) { memory_limit = limit; }

static void cuMemHostRegister(Address base, size_t size, unsigned) {
    current(), check_unsafe_call();
    require(size && !in_arena(base), INVALID_VALUE);
    require(!msync((void *)(base / PAGE * PAGE), size + base % PAGE, MS_ASYNC), INVALID_VALUE);  // Is it mapped?
    auto next = allocations.lower_bound(base);
    require(!find(base) && (next == allocations.end() || next->first >= base + size), ALREADY_REGISTERED);
    record(base, size, REGISTERED);
}

static void cuMemHostUnregister(Address base) {
    current();
    drain_and_release(starting_at(base, {REGISTERED}, NOT_REGISTERED));
}

static void cuMemHostGetDevicePointer(Address *on_device, Address on_host, unsigned) {
    require(find(on_host) && find(on_host)->on_host(), INVALID_VALUE);
    *on_device = on_host;
}

static void cuMemGetAddressRange(Address *base, size_t *size, Address address) {
    current();
    Allocation *found = find(address);
    require(found, NOT_FOUND);
    if (base) *base = found->base;
    if (size) *size = found->size;
}

static void describe(void *out, int attribute, Address address, const Allocation *found) {
    auto *narrow = (unsigned *)out;
    auto *wide = (uint64_t *)out;
    bool is_granule = found && found->kind == GRANULE;
    switch (attribute) {
    case 1: *wide = found && found->kind != POOLED && !is_granule ? Address(found->context) : 0; break;  // CONTEXT
    case 2: *narrow = !found ? 0 : found->on_host() ? 1 : 2; break;                       // MEMORY_TYPE
    case 3: *wide = found ? address : 0; break;                                           // DEVICE_POINTER
    case 4: *wide = in_arena(address) ? 0 : address; break;                               // HOST_POINTER
    case 7: *wide = found ? found->id : 0; break;                                         // BUFFER_ID
    case 8: *narrow = found && found->kind == MANAGED; break;                             // IS_MANAGED
    case 9: *narrow = found ? found->context->device : 0; break;                          // DEVICE_ORDINAL
    case 10: *narrow = found && found->kind == DEVICE; break;  // IS_LEGACY_CUDA_IPC_CAPABLE
    case 11: *wide = is_granule ? found->reserved_base : found ? found->base : 0; break;  // RANGE_START_ADDR
    case 12: *wide = is_granule ? found->reserved_size : found ? found->size : 0; break;  // RANGE_SIZE
    default: throw INVALID_VALUE;
    }
}

static void cuPointerGetAttribute(void *out, int attribute, Address address) {
    require(find(address), INVALID_VALUE);
    describe(out, attribute, address, find(address));
}

static void cuPointerGetAttributes(unsigned count, const int *attributes, void **outs, Address address) {
    Allocation *found = find(address);
    for (unsigned i = 0; i < count; i++) describe(outs[i], attributes[i], address, found);
}

static void cuIpcGetMemHandle(IpcHandle *handle, Address address) {
    current();
    Allocation *found = find(address);
    require(found && found->kind == DEVICE, INVALID_VALUE);
    *handle = {getpid(), arena_file, found->file_offset, found->size, gpu_identity(found->context->device), found->base};
}

static void cuIpcOpenMemHandle(Address *base, IpcHandle handle, unsigned flags) {
    require(handle.pid != getpid(), INVALID_CONTEXT);
    bool lazy_peer_access = flags & 1;
    bool on_same_island = PEER_ACCESS < 2 || (handle.gpu / 256 - 1) / PEER_ACCESS == RANK / PEER_ACCESS;
    require(handle.gpu == gpu_identity(current()->device) || (PEER_ACCESS && on_same_island && lazy_peer_access), PEER_ACCESS_UNSUPPORTED);
    for (auto &[address, known] : allocations)
        if (known.kind == IMPORTED && known.exporter == handle.pid && known.file_offset == handle.file_offset &&
            known.context == current()) {
            known.opened++;
            *base = address;
            return;
        }
    // A real driver cuts small allocations from one block, of which a process cannot map two ranges that overlap.
    static const size_t shares_block = option("EMULATOR_SHARED_BLOCKS", 0) << 20;
    for (auto &[address, known] : allocations)
        if (known.exporter == handle.pid && known.exported_from == handle.address && known.size != handle.size)
            require(std::max(known.size, handle.size) > shares_block, ALREADY_MAPPED);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.file);
    int lossy = handle.gpu != gpu_identity(current()->device) ? option("EMULATOR_LOSSY_PEERS", 0) : 0;
    int file = lossy == 1 ? memfd_create("zeros", MFD_CLOEXEC) : open(path, O_RDWR | O_CLOEXEC);
    require(file >= 0 && !(lossy == 1 && ftruncate(file, handle.file_offset + whole_pages(handle.size))), INVALID_VALUE);
    open_arena();
    Allocation &mapping = map_file(file, handle.file_offset, handle.size, IMPORTED, lossy == 2 ? MAP_PRIVATE : MAP_SHARED);
    if (lossy == 2) losing_writes[mapping.base + ARENA] = whole_pages(handle.size);
    close(file);
    mapping.exporter = handle.pid, mapping.exported_from = handle.address, mapping.opened = 1;
    *base = mapping.base;
}

static void cuIpcCloseMemHandle(Address base) {
    current();
    Allocation &mapping = starting_at(base, {IMPORTED});
    if (!--mapping.opened) drain_and_release(mapping);
}
