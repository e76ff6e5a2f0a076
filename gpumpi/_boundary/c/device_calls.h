/* For wrappers.h: finds the calls that have device memory, which the engine makes in the library's place. */
#include <errno.h>
#include <sys/uio.h>

enum { MEMORY_TYPE = 2, ON_DEVICE = 2, NOT_INITIALIZED = 3, DEINITIALIZED = 4 }; /* of CUDA */

extern void *__curbrk; /* the end of the heap, for which `sbrk` makes a system call once UCX has replaced it */

/* Managed memory counts too, since kernels may be using it. */
static inline int is_on_device(i64 address) {
    /* Asking the driver takes as long as a small message does. MPI's special addresses lie around 0. */
    if ((unsigned long long)address + 1 < 4096 || (address >= boundary.heap && address < (i64)__curbrk)) return 0;
    int which = MEMORY_TYPE;
    i64 type = 0;
    void *value = &type;
    int code = boundary.pointer_attributes(1, &which, &value, address);
    if (!code || code == NOT_INITIALIZED || code == DEINITIALIZED) return type == ON_DEVICE;
    /* Host memory must still travel when CUDA has failed. */
    struct iovec to = {&type, 1}, from = {(void *)address, 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

static inline int is_cuda_running(void) {
    int which = MEMORY_TYPE;
    i64 type = 0;
    void *value = &type;
    return boundary.pointer_attributes && boundary.pointer_attributes(1, &which, &value, (i64)&type) != NOT_INITIALIZED;
}

/* With `MPI_BOTTOM` the addresses are in the datatype, which a call that ignores the buffer need not give. So a null
 * buffer is looked into only once the program has committed a datatype that reaches that high, or may have done so unseen. */
static int commit_datatype(int index, i64 *x) {
    i64 lowest = 0, extent = 0;
    int code = forward(index, x);
    if (!code && boundary.pointer_attributes && !boundary.true_extent(load_handle(x[0]), &lowest, &extent) &&
        (is_on_device(lowest) || (lowest + extent > 1LL << 32 && is_cuda_running())))
        boundary.has_device_datatypes = 1;
    return code;
}

enum { HOST, PERHAPS_DEVICE, DEVICE };

static inline int memory_of(const Shape *shape, const i64 *x) {
    int memory = HOST;
    for (int positions = shape->arrays; positions; positions &= positions - 1) {
        i64 address = x[__builtin_ctz(positions)];
        if (is_on_device(address)) return DEVICE;
        if (!address && (boundary.has_device_datatypes || shape->flags & ADDRESSES)) memory = PERHAPS_DEVICE;
    }
    return memory;
}

/* Returns 0 to leave the call to the library, 1 once it has been made, or minus an error that has been reported. */
static i64 call_on_device(int index, i64 *x, int memory) {
    const Shape *shape = shapes + index;
    int is_persistent = (shape->flags & LASTING) != 0, has_request = is_persistent || shape->flags & NONBLOCKING;
    Watch model = {.persistent = is_persistent, .sends = 1, .on_device = 1, .running = !is_persistent};
    int outer = inside;
    inside = 0;
    i64 outcome = call_python("call_on_device", "(iLii)", index, (i64)x, memory == DEVICE, outer);
    inside = outer;
    if (outcome <= 0 || !has_request) return outcome;
    lock_tables(boundary.tables);
    Watch *watch = is_persistent ? find_watch(load_handle(x[shape->last])) : NULL;
    if (watch) untrack(watch); /* the receive that lends its handle has passed the wrappers too */
    watch = track(&model, load_handle(x[shape->last]));
    unlock_tables(boundary.tables);
    return watch ? 1 : -boundary.other_error;
}

/* So that libraries find out. */
static int name_memory_kinds(int index, i64 *x) {
    static const char key[] = "mpi_memory_alloc_kinds";
    char kinds[1024] = "mpi,system";
    int code = forward(index, x), found = 0;
    if (code || !boundary.pointer_attributes) return code;
    boundary.info_get(load_handle(x[1]), key, sizeof kinds - sizeof ",cuda", kinds, &found);
    for (const char *at = kinds; (at = strstr(at, "cuda")); at++)
        if (at[4] != ':') return 0;
    return boundary.info_set(load_handle(x[1]), key, strcat(kinds, ",cuda"));
}
