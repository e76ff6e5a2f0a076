// Streams and events. Work runs late, and streams advance in seeded random order.
#pragma once
#include "contexts.h"

// A point in a stream: reached once that many of its operations have run.
struct Mark {
    std::shared_ptr<Stream> stream;
    uint64_t count = 0;
    bool reached() const;
};

struct Operation {
    std::function<void()> run;
    std::function<bool()> ready;
    std::vector<Mark> after;
    struct Event *awaits = nullptr, *records = nullptr;  // Of a graph's event node.
};

static uint64_t streams_made;

struct Stream : std::enable_shared_from_this<Stream> {
    Context *context;
    bool blocking;
    std::deque<Operation> queue;
    uint64_t finished = 0, id = ++streams_made;
    Stream(Context *context, bool blocking) : context(context), blocking(blocking) {}
    Mark end() { return {shared_from_this(), finished + queue.size()}; }
};

bool Mark::reached() const { return !stream || stream->finished >= count; }

using Nodes = std::vector<size_t>;  // By their places in a recording.

// What a capture has kept. Its user objects go with the last graph, instance or launch that has it.
struct Recording {
    uint64_t id;
    std::vector<std::pair<Operation, Nodes>> nodes;  // Each with those that it depends on.
    std::vector<std::shared_ptr<void>> objects;
};

struct Event {
    Context *context;
    Mark mark;
    uint64_t capture = 0;
    Nodes frontier = {};
};

static auto &streams = immortal<std::map<void *, std::shared_ptr<Stream>>>();
static auto &busy_streams = immortal<std::vector<std::shared_ptr<Stream>>>();
static auto &events = immortal<std::set<Event *>>();
static auto &work_arrived = immortal<std::condition_variable_any>();
static const long LATENESS_US = option("EMULATOR_LATENESS_US", 40);
constexpr Address LEGACY = 1, PER_THREAD = 2;

static Stream *stream_of(void *handle) {
    if (Address(handle) > PER_THREAD) {
        auto found = streams.find(handle);
        require(found != streams.end(), INVALID_HANDLE);
        return found->second.get();
    }
    static thread_local std::map<Context *, std::shared_ptr<Stream>> per_thread;
    auto &stream = Address(handle) == PER_THREAD ? per_thread[current()] : current()->legacy;
    if (!stream) stream = std::make_shared<Stream>(current(), true);
    return stream.get();
}

// One capture at a time, in the global mode.
static Stream *capturing;
static auto &recording = immortal<std::shared_ptr<Recording>>();
static auto &frontiers = immortal<std::map<Stream *, Nodes>>();  // Of the streams that take part in it.
static bool capture_spoilt;
static thread_local int capture_mode;

static void spoil_capture_if(bool condition, Error error) {
    capture_spoilt |= condition;
    require(!condition, error);
}

static bool joins_capture(Stream *stream) {
    return capturing && capturing->blocking && stream == capturing->context->legacy.get();
}

// For the calls that CUDA deems unsafe during a capture on any stream.
static void check_unsafe_call() {
    constexpr int RELAXED = 2;
    spoil_capture_if(capturing && capture_mode != RELAXED, CAPTURE_UNSUPPORTED);
}

static Stream *awaitable(void *handle) {
    Stream *stream = stream_of(handle);
    check_unsafe_call();
    spoil_capture_if(frontiers.count(stream), CAPTURE_UNSUPPORTED);
    spoil_capture_if(joins_capture(stream), CAPTURE_IMPLICIT);
    return stream;
}

static Event *checked(Event *event) {
    require(events.count(event), INVALID_HANDLE);
    return event;
}

static bool all_reached(const std::vector<Mark> &marks) {
    for (const Mark &mark : marks)
        if (!mark.reached()) return false;
    return true;
}

// Private mappings, by address, whose changes are dropped after each operation.
static auto &losing_writes = *new std::map<uint64_t, size_t>;

// Runs the next operation of one stream, picked at random among those that can go on.
static bool step() {
    size_t count = busy_streams.size(), first = dice();
    for (size_t i = 0; i < count; i++) {
        auto place = busy_streams.begin() + (first + i) % count;
        Stream &stream = **place;
        Operation &next = stream.queue.front();
        if (!all_reached(next.after) || (next.ready && !next.ready())) continue;
        if (next.run) next.run();
        for (auto [address, size] : losing_writes) madvise((void *)address, size, MADV_DONTNEED);
        stream.queue.pop_front();
        stream.finished++;
        if (stream.queue.empty()) busy_streams.erase(place);
        return true;
    }
    return false;
}

static void pause_unlocked(long microseconds) {
    driver_lock.unlock();
    usleep(microseconds);
    driver_lock.lock();
}

static void work() {
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    driver_lock.lock();
    for (;;) {
        while (busy_streams.empty()) work_arrived.wait(driver_lock);
        pause_unlocked(dice() % (LATENESS_US + 1));
        if (!step()) pause_unlocked(200);
        while (dice() % 16 && step()) {}
    }
}

// What new work on `stream` comes after: the legacy stream and the blocking streams wait for each other.
static std::vector<Mark> predecessors(Stream *stream) {
    std::vector<Mark> marks{stream->end()};
    Stream *legacy = stream->context->legacy.get();
    for (auto &other : busy_streams)
        if (other->context == stream->context && other->blocking && stream->blocking &&
            (stream == legacy) != (other.get() == legacy))
            marks.push_back(other->end());
    return marks;
}

// Threads in a call that waits for the device while no other thread can give it work.
static int exclusive_waits;

static void enqueue(Stream *stream, Operation operation) {
    spoil_capture_if(joins_capture(stream), CAPTURE_IMPLICIT);
    if (frontiers.count(stream)) {
        require(!capture_spoilt, CAPTURE_INVALIDATED);
        recording->nodes.push_back({std::move(operation), frontiers[stream]});
        frontiers[stream] = {recording->nodes.size() - 1};
        return;
    }
    while (exclusive_waits) pause_unlocked(100);
    [[maybe_unused]] static bool started = (std::thread(work).detach(), true);
    for (Mark &mark : predecessors(stream))
        if (mark.stream.get() != stream) operation.after.push_back(mark);
    if (stream->queue.empty()) busy_streams.push_back(stream->shared_from_this());
    stream->queue.push_back(std::move(operation));
    work_arrived.notify_one();
}

// Waiting and polling threads do the work themselves: with spinning ranks, the worker may get no core.
static void wait_for(const std::vector<Mark> &marks) {
    while (!all_reached(marks))
        if (!step()) pause_unlocked(100);
}

static void poll(const std::vector<Mark> &marks) {
    if (all_reached(marks)) return;
    if (dice() % 2) step();
    throw NOT_READY;
}

static void drain(Context *context) {
    std::vector<Mark> marks;
    for (auto &stream : busy_streams)
        if (stream->context == context) marks.push_back(stream->end());
    wait_for(marks);
}

static void drain_exclusively(Context *context) { exclusive_waits++, drain(context), exclusive_waits--; }

static void cuCtxSynchronize() { drain(current()); }
static void cuCtxSynchronize_v2(Context *context) { drain(context ? checked(context) : current()); }

static void cuStreamCreate(void **handle, unsigned flags) {
    auto stream = std::make_shared<Stream>(current(), !(flags & 1));
    streams[*handle = stream.get()] = stream;
}

static void cuStreamCreateWithPriority(void **handle, unsigned flags, int) { cuStreamCreate(handle, flags); }

// Its handle is never given out again, so that a later use of it is always caught.
static void cuStreamDestroy(void *handle) {
    static auto &destroyed = immortal<std::vector<std::shared_ptr<Stream>>>();
    auto entry = streams.extract(handle);
    require(!entry.empty(), INVALID_HANDLE);
    destroyed.push_back(entry.mapped());
}

static void cuStreamGetCtx(void *handle, Context **context) { *context = stream_of(handle)->context; }
static void cuStreamGetId(void *handle, uint64_t *id) { *id = stream_of(handle)->id; }

static void cuStreamIsCapturing(void *handle, int *status) {
    require(!joins_capture(stream_of(handle)), CAPTURE_IMPLICIT);
    *status = !frontiers.count(stream_of(handle)) ? 0 : capture_spoilt ? 2 : 1;
}

static void cuThreadExchangeStreamCaptureMode(int *mode) { std::swap(*mode, capture_mode); }
static void cuStreamQuery(void *handle) { poll(predecessors(awaitable(handle))); }
static void cuStreamSynchronize(void *handle) { wait_for(predecessors(awaitable(handle))); }

static void cuStreamWaitEvent(void *handle, Event *event, unsigned external) {
    Stream *stream = stream_of(handle);
    require(!external || (frontiers.count(stream) && !checked(event)->capture), INVALID_VALUE);
    if (external) return enqueue(stream, {nullptr, nullptr, {}, event});
    if (checked(event)->capture) {
        require(capturing && event->capture == recording->id, INVALID_VALUE);
        Nodes &frontier = frontiers[stream];
        for (size_t node : event->frontier)
            if (!std::count(frontier.begin(), frontier.end(), node)) frontier.push_back(node);
        return;
    }
    spoil_capture_if(frontiers.count(stream), CAPTURE_ISOLATION);
    enqueue(stream, {nullptr, nullptr, {event->mark}});
}

static void cuEventCreate(Event **event, unsigned) { events.insert(*event = new Event{current()}); }

static void cuEventQuery(Event *event) {
    check_unsafe_call();
    spoil_capture_if(checked(event)->capture, CAPTURED_EVENT);
    poll({event->mark});
}

static void cuEventSynchronize(Event *event) { wait_for({checked(event)->mark}); }

static void cuEventRecord(Event *event, void *handle) {
    Stream *stream = stream_of(handle);
    require(checked(event)->context == stream->context, INVALID_HANDLE);
    if (frontiers.count(stream)) return void(*event = {event->context, {}, recording->id, frontiers[stream]});
    enqueue(stream, {});
    *event = {event->context, stream->end()};
}

static void cuEventDestroy(Event *event) {
    events.erase(checked(event));
    delete event;
}

// Holds the stream until words[0] is set. After `seconds` it gives up, and says so in words[1].
static void emulatorGate(volatile unsigned *words, double seconds, void *handle) {
    auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
    enqueue(stream_of(handle), {[=] { words[1] = !words[0]; },
                                [=] { return words[0] || std::chrono::steady_clock::now() > deadline; }});
}
