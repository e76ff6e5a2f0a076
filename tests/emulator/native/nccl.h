// A stand-in NCCL, whose messages are files. It has the real one's traps at their worst:
// - Starting it waits for every running kernel, and for all ranks.
// - The first call of each kind on a communicator holds the host until the peers make it too.
// - A process runs its kernels in the order of their launches, whatever their streams and communicators.
// - Calls that do not match wait for ever, and a communicator cannot be aborted to the end while a graph holds it.
#pragma once
#include <glob.h>
#include <sys/stat.h>

#include "graphs.h"

struct NcclId {
    char path[128];
};

struct Clique : std::enable_shared_from_this<Clique> {
    std::string path;
    int rank, size;
    bool aborted = false;
    std::set<int> connected;
    uint64_t calls = 0;

    std::string file(const std::string &what, int from, int to) const {
        return path + "-" + what + "-" + std::to_string(from) + "-" + std::to_string(to);
    }

    void post(const std::string &what, int to, const char *data, size_t length) const {
        std::string name = file(what, rank, to), draft = name + "~";
        int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT, 0600);
        if (write(descriptor, data, length) != ssize_t(length)) crash("NCCL has no room for a message", 0, length);
        close(descriptor), rename(draft.c_str(), name.c_str());
    }

    bool all_came(const std::string &what) const {
        for (int from = 0; from < size; from++)
            if (access(file(what, from, rank).c_str(), F_OK)) return false;
        return true;
    }

    std::vector<char> take(const std::string &what, int from) const {
        struct stat facts;
        int descriptor = open(file(what, from, rank).c_str(), O_RDONLY);
        if (fstat(descriptor, &facts)) return {};  // a peer has aborted
        std::vector<char> data(facts.st_size);
        if (read(descriptor, data.data(), data.size()) != facts.st_size) crash("NCCL has lost a message", 0, 0);
        close(descriptor), unlink(file(what, from, rank).c_str());
        return data;
    }

    void meet(const std::string &what) {
        for (int to = 0; to < size; to++) post(what, to, "", 0);
        while (!all_came(what)) require(!aborted, UNKNOWN), pause_unlocked(500);
        for (int from = 0; from < size; from++) take(what, from);
    }
};

static auto &cliques = immortal<std::map<Clique *, std::shared_ptr<Clique>>>();
static auto &last_nccl_kernel = immortal<Mark>();
static const size_t NCCL_SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8};
enum NcclKind { BROADCAST, ALL_GATHER, ALL_TO_ALL, TO_ROOT, ALL_REDUCE, REDUCE_SCATTER };

template <typename T, typename Wrapping> static void fold(char *total, const char *term, size_t bytes, int op) {
    for (size_t i = 0; i < bytes / sizeof(T); i++) {
        T a = ((T *)total)[i], b = ((T *)term)[i];
        ((T *)total)[i] = op == 0 ? T(Wrapping(a) + Wrapping(b)) : op == 1 ? T(Wrapping(a) * Wrapping(b)) : (op == 2) == (a < b) ? b : a;
    }
}

static void (*const FOLDS[])(char *, const char *, size_t, int) = {
    fold<int8_t, unsigned>,  fold<uint8_t, unsigned>,  fold<int32_t, unsigned>, fold<uint32_t, unsigned>, fold<int64_t, uint64_t>,
    fold<uint64_t, uint64_t>, nullptr, fold<float, float>, fold<double, double>};

// Every rank sends every rank a message, which is empty if that has no use for its data.
static void collective(NcclKind kind, Address source, Address target, size_t count, int type, int op, int root, Clique *handle, void *on) {
    require(cliques.count(handle) && type >= 0 && type < 9 && FOLDS[type] && op >= 0 && op < 4, INVALID_VALUE);
    std::shared_ptr<Clique> clique = cliques[handle];
    Stream *stream = stream_of(on);
    Context *context = stream->context;
    int rank = clique->rank, unit = NCCL_SIZES[type];
    size_t block = count * unit, all = block * clique->size;
    size_t sent = kind == ALL_TO_ALL || kind == REDUCE_SCATTER ? all : block, received = kind == ALL_TO_ALL || kind == ALL_GATHER ? all : block;
    bool in_place = kind == ALL_GATHER ? source == target + rank * block : kind == REDUCE_SCATTER ? target == source + rank * block
                                                                                                  : source == target && kind != ALL_TO_ALL;
    if (!in_place && source < target + received && target < source + sent) crash("NCCL was given buffers that overlap", source, sent);
    if (clique->connected.insert(kind).second) clique->meet("connect" + std::to_string(kind));
    auto what = std::make_shared<std::string>();
    std::string call = "-" + std::to_string((((block * 8 + kind) * 16 + type) * 4 + op) * 1024 + root);
    Operation first{[=] {
        *what = std::to_string(clique->calls++) + call;
        for (int to = 0; to < clique->size && !clique->aborted; to++) {
            bool is_used = kind == BROADCAST ? rank == root : kind != TO_ROOT || to == root;
            clique->post(*what, to, is_used ? (char *)reach(context, source + (sent > block) * to * block, block, unit) : "", is_used * block);
        }
    }};
    if (!frontiers.count(stream)) first.after = {last_nccl_kernel};
    enqueue(stream, first);
    enqueue(stream, {[=] {
                         // From the last rank on, so that a sum's bits differ from those of gpumpi's own ways.
                         for (int from = clique->size - 1; from >= 0 && !clique->aborted; from--) {
                             std::vector<char> data = clique->take(*what, from);
                             if (data.empty()) continue;
                             char *to = (char *)reach(context, target + (received > block) * from * block, block, unit);
                             if (kind >= TO_ROOT && from < clique->size - 1) FOLDS[type](to, data.data(), block, op);
                             else memcpy(to, data.data(), block);
                         }
                     },
                     [=] { return clique->aborted || clique->all_came(*what); }});
    if (!frontiers.count(stream)) last_nccl_kernel = stream->end();
}

namespace nccl {
// A group is one all-to-all, whose sends and receives come in the order of the ranks.
static thread_local struct {
    Address source, target;
    size_t count, calls;
    Clique *clique;
    void *stream;
} group;

static void ncclGetVersion(int *version) { *version = option("EMULATOR_NCCL_VERSION", 23207); }

static void ncclGetUniqueId(NcclId *id) {
    static int made;
    snprintf(id->path, sizeof id->path, "%s/nccl-%d-%u-%d", getenv("TMPDIR") ?: "/tmp", getpid(), std::random_device()(), made++);
}

static void ncclCommInitRank(Clique **handle, int size, NcclId id, int rank) {
    auto clique = std::make_shared<Clique>();
    clique->path = id.path, clique->rank = rank, clique->size = size;
    drain_exclusively(current());
    clique->meet("start");
    cliques[*handle = clique.get()] = clique;
}

static void ncclCommAbort(Clique *handle) {
    if (!cliques.count(handle)) crash("an NCCL communicator was aborted twice", Address(handle), 0);
    std::shared_ptr<Clique> clique = cliques.extract(handle).mapped();
    clique->aborted = true;
    glob_t files{};
    glob((clique->path + "-*").c_str(), 0, nullptr, &files);
    for (size_t i = 0; i < files.gl_pathc; i++) unlink(files.gl_pathv[i]);
    globfree(&files);
    while (clique.use_count() > 1) pause_unlocked(1000);
}

static void ncclCommGetAsyncError(Clique *handle, int *error) {
    if (!cliques.count(handle)) crash("a freed NCCL communicator was asked", Address(handle), 0);
    *error = 0;
}

static void ncclBroadcast(Address from, Address to, size_t count, int type, int root, Clique *clique, void *stream) {
    collective(BROADCAST, from, to, count, type, 0, root, clique, stream);
}

static void ncclAllGather(Address from, Address to, size_t count, int type, Clique *clique, void *stream) {
    collective(ALL_GATHER, from, to, count, type, 0, 0, clique, stream);
}

static void ncclReduce(Address from, Address to, size_t count, int type, int op, int root, Clique *clique, void *stream) {
    collective(TO_ROOT, from, to, count, type, op, root, clique, stream);
}

static void ncclAllReduce(Address from, Address to, size_t count, int type, int op, Clique *clique, void *stream) {
    collective(ALL_REDUCE, from, to, count, type, op, 0, clique, stream);
}

static void ncclReduceScatter(Address from, Address to, size_t count, int type, int op, Clique *clique, void *stream) {
    collective(REDUCE_SCATTER, from, to, count, type, op, 0, clique, stream);
}

static void note(Address &first, Address address, size_t count, int type, int peer, Clique *clique, void *stream) {
    if (!peer) first = address;
    require(!type && address == first + peer * count && cliques.count(clique), INVALID_VALUE);
    group.count = count, group.clique = clique, group.stream = stream, group.calls++;
}

static void ncclGroupStart() { group = {}; }
static void ncclSend(Address from, size_t count, int type, int peer, Clique *clique, void *on) { note(group.source, from, count, type, peer, clique, on); }
static void ncclRecv(Address to, size_t count, int type, int peer, Clique *clique, void *on) { note(group.target, to, count, type, peer, clique, on); }

static void ncclGroupEnd() {
    auto ended = std::exchange(group, {});
    require(cliques.count(ended.clique) && ended.calls == 2u * ended.clique->size, INVALID_VALUE);
    collective(ALL_TO_ALL, ended.source, ended.target, ended.count, 0, 0, 0, ended.clique, ended.stream);
}
}  // namespace nccl

// All but ncclCommInitRank, which takes a structure.
#define EACH_NCCL_FUNCTION(X)                                                                                              \
    X(ncclGetVersion) X(ncclGetUniqueId) X(ncclCommAbort) X(ncclCommGetAsyncError) X(ncclBroadcast)    \
    X(ncclAllGather) X(ncclReduce) X(ncclAllReduce) X(ncclReduceScatter) X(ncclGroupStart) X(ncclSend) X(ncclRecv) X(ncclGroupEnd)
