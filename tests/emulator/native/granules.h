// Virtual memory. A granule is a file, and each handle and each mapping has a descriptor of its own for it.
#pragma once
#include <sys/stat.h>

#include "memory.h"

constexpr size_t GRANULARITY = 2 << 20;
constexpr int FILE_DESCRIPTOR = 1;
static auto &reservations = immortal<std::map<Address, size_t>>();

static int copy_of(int file) {
    int copy = fcntl(file, F_DUPFD_CLOEXEC, 0);
    require(copy >= 0, INVALID_VALUE);
    return copy;
}

static void cuMemAddressReserve(Address *base, size_t size, size_t, Address, uint64_t) {
    open_arena();
    require(size && size % GRANULARITY == 0, INVALID_VALUE);
    require(arena_used + size < ARENA, OUT_OF_MEMORY);
    reservations[*base = arena + arena_used] = size;
    arena_used += size + PAGE;
}

static void cuMemAddressFree(Address base, size_t size) {
    auto next = allocations.lower_bound(base);
    require(reservations.count(base) && reservations[base] == size, INVALID_VALUE);
    require(next == allocations.end() || next->first >= base + size, INVALID_VALUE);
    reservations.erase(base);
}

// The file's mode tells whether it may be exported. The second property is the type of handle.
static void cuMemCreate(uint64_t *handle, size_t size, const int *properties, uint64_t) {
    require(size && size % GRANULARITY == 0, INVALID_VALUE);
    int file = memfd_create("emulated-granule", MFD_CLOEXEC);
    require(file >= 0 && !ftruncate(file, size), OUT_OF_MEMORY);
    fchmod(file, properties[1] == FILE_DESCRIPTOR ? 0700 : 0600);
    *handle = file;
}

static void cuMemRelease(uint64_t handle) { require(!close(handle), INVALID_VALUE); }

static void cuMemMap(Address base, size_t size, size_t offset, uint64_t handle, uint64_t) {
    auto reserved = reservations.upper_bound(base);
    require(reserved-- != reservations.begin() && base + size <= reserved->first + reserved->second, INVALID_VALUE);
    require(!offset && !find(base) && lseek(handle, 0, SEEK_END) == off_t(size), INVALID_VALUE);
    show(base, size, handle, 0, MAP_SHARED);
    Allocation &granule = record(base, size, GRANULE);
    granule.file = copy_of(handle), granule.accessible = false;
    std::tie(granule.reserved_base, granule.reserved_size) = *reserved;
}

static void cuMemSetAccess(Address base, size_t size, const int *access, size_t count) {
    require(count == 1 && access[0] == 1 && access[1] == current()->device && access[2] == 3, INVALID_VALUE);
    for (Address at = base; at < base + size; at += find(at)->size) starting_at(at, {GRANULE}).accessible = true;
}

// As on a real GPU, it does not wait for queued work.
static void cuMemUnmap(Address base, size_t size) {
    for (Address at = base; at < base + size;) {
        Allocation granule = starting_at(at, {GRANULE});
        close(granule.file), allocations.erase(at), hide(at, granule.size);
        at += granule.size;
    }
}

static void cuMemRetainAllocationHandle(uint64_t *handle, Address address) {
    require(find(address) && find(address)->kind == GRANULE, INVALID_VALUE);
    *handle = copy_of(find(address)->file);
}

static void cuMemExportToShareableHandle(int *descriptor, uint64_t handle, int type, uint64_t) {
    struct stat file;
    require(type == FILE_DESCRIPTOR && !fstat(handle, &file) && file.st_mode & S_IXUSR, INVALID_VALUE);
    *descriptor = copy_of(handle);
}

static void cuMemImportFromShareableHandle(uint64_t *handle, intptr_t descriptor, int type) {
    require(type == FILE_DESCRIPTOR, INVALID_VALUE);
    *handle = copy_of(descriptor);
}
