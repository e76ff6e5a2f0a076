// The link kernel waits for other kernels and processes, so each of its threads is a coroutine that its stream resumes.
#pragma once
#include "kernels.h"

struct LinkLaunch;

struct Barrier {
    unsigned arrived = 0, passes = 0;
    bool any = false, result = false;
};

struct LinkThread {
    static constexpr size_t STACK = 64 << 10;
    std::unique_ptr<char[]> stack{new char[STACK]};
    ucontext_t own;
    Barrier *barrier = nullptr;  // at which it waits, for the pass after these
    unsigned passes = 0;
    bool finished = false;
};

struct LinkBlock {
    LinkLaunch *launch;
    std::vector<i64> shared;
    std::deque<LinkThread> threads;
    Barrier barrier, warps[LINK_THREADS / 32];
    ucontext_t caller;
    unsigned unfinished;
    bool pauses;

    // The threads take turns, upwards or downwards from any one, until one pauses or all have finished.
    void run() {
        const unsigned count = threads.size();
        for (pauses = false; unfinished && !pauses;) {
            bool is_stuck = true;
            const unsigned first = count > 1 ? dice() % count : 0, step = count > 1 && dice() % 2 ? count - 1 : 1;
            for (unsigned turn = 0; turn < count; turn++) {
                LinkThread &thread = threads[threadIdx.x = (first + turn * step) % count];
                if (thread.finished || (thread.barrier && thread.barrier->passes == thread.passes)) continue;
                swapcontext(&caller, &thread.own);
                is_stuck = false, unfinished -= thread.finished;
            }
            if (is_stuck) crash("some threads of a link kernel's block never reach a barrier", blockIdx.x, unfinished);
        }
    }

    void pause() { pauses = true, swapcontext(&threads[threadIdx.x].own, &caller); }

    bool meet(Barrier &at, unsigned count, bool value) {
        LinkThread &thread = threads[threadIdx.x];
        at.any |= value;
        if (++at.arrived == count) at = {0, at.passes + 1, false, at.any};
        else {
            thread.barrier = &at, thread.passes = at.passes;
            swapcontext(&thread.own, &caller);
            thread.barrier = nullptr;
        }
        return at.result;
    }
};

static LinkBlock *running_block;

struct LinkLaunch {
    void (*kernel)(LinkOrder);
    LinkOrder order;
    Context *context;
    std::deque<LinkBlock> blocks;

    static void run_thread() {
        running_block->launch->kernel(running_block->launch->order);
        running_block->threads[threadIdx.x].finished = true;
    }

    LinkLaunch(void (*kernel)(LinkOrder), const LinkOrder &order, Context *context, unsigned count, unsigned threads, unsigned shared_bytes)
        : kernel(kernel), order(order), context(context) {
        unsigned needed = 8 * order.shared_words + workspace_bytes(order.links, order.transfers, order.window_bits);
        if (needed > shared_bytes) crash("a link kernel's shared memory does not fit its order", needed, shared_bytes);
        while (count--) {
            LinkBlock &block = blocks.emplace_back();
            block.launch = this, block.unfinished = threads, block.shared.assign(shared_bytes / 8 + 1, 0x5A5A5A5A5A5A5A5A);
            for (unsigned index = 0; index < threads; index++) {
                LinkThread &thread = block.threads.emplace_back();
                getcontext(&thread.own);
                thread.own.uc_stack = {thread.stack.get(), 0, LinkThread::STACK}, thread.own.uc_link = &block.caller;
                makecontext(&thread.own, run_thread, 0);
            }
        }
    }

    // Some of the blocks go on until they find nothing to do, so that lanes overtake each other.
    bool advance() {
        bool finished = true;
        for (unsigned index = 0; index < blocks.size(); index++) {
            LinkBlock &block = blocks[index];
            if (block.unfinished && dice() % 8) {
                running_block = &block, shared_memory = block.shared.data();
                gridDim = {unsigned(blocks.size()), 1}, blockIdx = {index, 0}, blockDim.x = block.threads.size();
                block.run();
                running_block = nullptr, blockDim.x = 1, threadIdx.x = 0;
            }
            finished &= !block.unfinished;
        }
        return finished;
    }
};

static int __syncthreads_or(int value) { return running_block ? running_block->meet(running_block->barrier, blockDim.x, value) : value; }
static void __syncwarp() { running_block->meet(running_block->warps[threadIdx.x / WARP], WARP, false); }

// Its turns are so far apart that a few of them stand for the time after which a block reports its wait.
static void let_others_run() {
    if (dice() % 8 == 0) running_block->pause();
}

// Between two stores that nothing orders, so that another process sees one without the other.
static void fall_behind() {
    if (dice() % 256 == 0) running_block->pause();
}

// The other kernels' addresses have been translated beforehand.
static i64 reach_from_block(i64 address, i64 length) { return running_block ? reach(running_block->launch->context, address, length) : address; }

static void launch_links(void (*kernel)(LinkOrder), const void *argument, Stream *stream, unsigned blocks, unsigned threads, unsigned shared_bytes) {
    LinkOrder order;
    memcpy(&order, argument, sizeof order);
    require(shared_bytes <= SHARED_BYTES && threads <= LINK_THREADS && threads % 32 == 0, INVALID_VALUE);
    // A graph copies the operation for each replay, before it has begun.
    enqueue(stream, {nullptr, [=, context = stream->context, launch = std::shared_ptr<LinkLaunch>()]() mutable {
                if (!launch) launch = std::make_shared<LinkLaunch>(kernel, order, context, blocks, WARP > 1 ? threads : 1, shared_bytes);
                return launch->advance();
            }});
}
