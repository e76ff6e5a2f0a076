// The copy engines, with CUDA's rules for which copies return before they are done.
#pragma once
#include "memory.h"

// One end of a copy: rows of contiguous bytes along any number of axes, outermost first.
struct Rows {
    Address base;
    size_t width;
    std::vector<long> shape = {}, strides = {};

    template <typename Visit> void each(Visit &&visit, size_t axis = 0, long offset = 0) const {
        if (axis == shape.size()) return visit(offset);
        for (long i = 0; i < shape[axis]; i++) each(visit, axis + 1, offset + i * strides[axis]);
    }

    // Null for pageable memory.
    Allocation *allocation() const {
        Address low = base, high = base + width;
        for (size_t axis = 0; axis < shape.size(); axis++)
            (strides[axis] < 0 ? low : high) += (shape[axis] - 1) * strides[axis];
        Allocation *found = find(low);
        require(found ? found->holds(low, high - low) : low && !in_arena(low), INVALID_VALUE);
        return found;
    }

    std::string read() const {
        std::string packed;
        each([&](long offset) { packed.append(bytes_at(base) + offset, width); });
        return packed;
    }

    void write(const std::string &packed) const {
        const char *next = packed.data();
        each([&](long offset) { memcpy(bytes_at(base) + offset, next, width), next += width; });
    }
};

static void check_unchanged(const Rows &end, uint64_t id) {
    if (id && (!find(end.base) || find(end.base)->id != id)) crash("a copy outlived its memory", end.base, end.width);
}

static void copy(const Rows &to, const Rows &from, void *handle) {
    current();
    Stream *stream = stream_of(handle);
    if (!to.width || std::count(to.shape.begin(), to.shape.end(), 0)) return;
    Allocation *target = to.allocation(), *source = from.allocation();
    bool host_to_host = (!target || target->on_host()) && (!source || source->on_host());
    uint64_t target_id = target ? target->id : 0, source_id = source ? source->id : 0;
    std::string snapshot = source ? "" : from.read();
    enqueue(stream, {[=, snapshot = std::move(snapshot)] {
                check_unchanged(to, target_id);
                check_unchanged(from, source_id);
                if (!source_id) to.write(snapshot);
                else if (to.shape.empty()) memmove(bytes_at(to.base), bytes_at(from.base), to.width);
                else to.write(from.read());
            }});
    if (!target || host_to_host) wait_for({stream->end()});
}

static void cuMemcpyAsync(Address to, Address from, size_t size, void *handle) { copy({to, size}, {from, size}, handle); }

static void cuMemcpy(Address to, Address from, size_t size) {
    cuMemcpyAsync(to, from, size, nullptr);
    // From pageable memory it returns once the source is staged, and between device buffers at once.
    bool pinned_end = (find(to) && find(to)->on_host()) || (find(from) && find(from)->on_host());
    if (pinned_end) cuStreamSynchronize(nullptr);
}

static void cuMemsetD8Async(Address to, unsigned char value, size_t size, void *handle) {
    std::string bytes(size, value);
    cuMemcpyAsync(to, Address(bytes.data()), size, handle);
}

struct PitchedEnd {
    size_t x, y;
    int memory_type;
    Address host, device, array;
    size_t pitch;

    Rows rows(size_t width, size_t height) const {
        enum { HOST = 1, DEVICE_MEMORY = 2, UNIFIED = 4 };
        require(memory_type == HOST || memory_type == DEVICE_MEMORY || memory_type == UNIFIED, INVALID_VALUE);
        require(pitch >= x + width && pitch <= MAX_PITCH, INVALID_VALUE);
        return {(memory_type == HOST ? host : device) + y * pitch + x, width, {long(height)}, {long(pitch)}};
    }
};

struct PitchedCopy {
    PitchedEnd from, to;
    size_t width, height;
};

static void cuMemcpy2DAsync(const PitchedCopy *order, void *handle) {
    copy(order->to.rows(order->width, order->height), order->from.rows(order->width, order->height), handle);
}

static void cuMemcpyBatchAsync_v2(Address *tos, Address *froms, size_t *sizes, size_t count, const int *attributes,
                                  size_t *starts, size_t attribute_count, void *handle) {
    require(Address(handle) > LEGACY && count, INVALID_VALUE);
    require(attribute_count && attribute_count <= count && starts[0] == 0, INVALID_VALUE);
    int source_access_order = attributes[0];
    require(source_access_order >= 1 && source_access_order <= 3, INVALID_VALUE);
    for (size_t i = 0; i < count; i++) require(sizes[i], INVALID_VALUE);
    // The copies of a batch run in no stated order.
    for (size_t i = 0, first = dice(); i < count; i++) {
        size_t at = (first + i) % count;
        cuMemcpyAsync(tos[at], froms[at], sizes[at], handle);
    }
}

static void cuMemcpyBatchAsync(Address *tos, Address *froms, size_t *sizes, size_t count, const int *attributes,
                               size_t *starts, size_t attribute_count, size_t *failed, void *handle) {
    if (failed) *failed = SIZE_MAX;
    cuMemcpyBatchAsync_v2(tos, froms, sizes, count, attributes, starts, attribute_count, handle);
}

static void cuStreamWriteValue32(void *handle, Address address, uint32_t value, unsigned) {
    current();
    require(find(address) && find(address)->kind != MANAGED && address % 4 == 0, INVALID_VALUE);
    enqueue(stream_of(handle), {[=, id = find(address)->id] {
                check_unchanged({address, 4}, id);
                __atomic_store_n((uint32_t *)bytes_at(address), value, __ATOMIC_RELEASE);
            }});
}

static void cuStreamWaitValue32(void *handle, Address address, uint32_t value, unsigned flags) {
    constexpr unsigned EQUAL = 1;
    current();
    require(find(address) && address % 4 == 0 && flags == EQUAL, INVALID_VALUE);
    enqueue(stream_of(handle), {nullptr, [=, id = find(address)->id] {
                check_unchanged({address, 4}, id);
                return __atomic_load_n((uint32_t *)bytes_at(address), __ATOMIC_ACQUIRE) == value;
            }});
}

static void cuMemsetD32Async(Address address, uint32_t value, size_t count, void *handle) {
    for (size_t i = 0; i < count; i++) cuStreamWriteValue32(handle, address + 4 * i, value, 0);
}

// What the stand-in CuPy has in place of kernels.
static void emulatorCopy(Address to, Address from, size_t width, size_t axes, const long *shape, const long *to_strides,
                         const long *from_strides, void *handle) {
    std::vector<long> extents(shape, shape + axes);
    copy({to, width, extents, {to_strides, to_strides + axes}},
         {from, width, extents, {from_strides, from_strides + axes}}, handle);
}
