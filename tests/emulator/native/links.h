// The link kernel waits for other kernels and processes, so each of its blocks is a coroutine that its stream resumes.
#pragma once
#include "kernels.h"

struct LinkLaunch;

struct LinkBlock {
    static constexpr size_t STACK = 64 << 10;
    LinkLaunch *launch;
    std::unique_ptr<char[]> stack{new char[STACK]};
    std::vector<i64> shared;
    ucontext_t own, caller;
    bool finished = false;
};

static LinkBlock *running_block;

struct LinkLaunch {
    void (*kernel)(LinkOrder);
    LinkOrder order;
    Context *context;
    std::deque<LinkBlock> blocks;

    static void run_block() {
        running_block->launch->kernel(running_block->launch->order);
        running_block->finished = true;
    }

    LinkLaunch(void (*kernel)(LinkOrder), const LinkOrder &order, Context *context, unsigned count, unsigned shared_bytes)
        : kernel(kernel), order(order), context(context) {
        unsigned needed = 8 * order.shared_words + workspace_bytes(order.links, order.transfers, order.window_bits);
        if (needed > shared_bytes) crash("a link kernel's shared memory does not fit its order", needed, shared_bytes);
        while (count--) {
            LinkBlock &block = blocks.emplace_back();
            block.launch = this, block.shared.assign(shared_bytes / 8 + 1, 0x5A5A5A5A5A5A5A5A);
            getcontext(&block.own);
            block.own.uc_stack = {block.stack.get(), 0, LinkBlock::STACK}, block.own.uc_link = &block.caller;
            makecontext(&block.own, run_block, 0);
        }
    }

    // Some of the blocks go on until they find nothing to do, so that lanes overtake each other.
    bool advance() {
        bool finished = true;
        for (unsigned index = 0; index < blocks.size(); index++) {
            LinkBlock &block = blocks[index];
            if (!block.finished && dice() % 8) {
                running_block = &block, shared_memory = block.shared.data();
                gridDim = {unsigned(blocks.size()), 1}, blockIdx = {index, 0};
                swapcontext(&block.caller, &block.own);
                running_block = nullptr;
            }
            finished &= block.finished;
        }
        return finished;
    }
};

// Its turns are so far apart that a few of them stand for the time after which a block reports its wait.
static void let_others_run() {
    if (dice() % 8 == 0) swapcontext(&running_block->own, &running_block->caller);
}

// The other kernels' addresses have been translated beforehand.
static i64 reach_from_block(i64 address, i64 length) { return running_block ? reach(running_block->launch->context, address, length) : address; }

static void launch_links(void (*kernel)(LinkOrder), const void *argument, Stream *stream, unsigned blocks, unsigned shared_bytes) {
    LinkOrder order;
    memcpy(&order, argument, sizeof order);
    require(shared_bytes <= SHARED_BYTES, INVALID_VALUE);
    // A graph copies the operation for each replay, before it has begun.
    enqueue(stream, {nullptr, [=, context = stream->context, launch = std::shared_ptr<LinkLaunch>()]() mutable {
                if (!launch) launch = std::make_shared<LinkLaunch>(kernel, order, context, blocks, shared_bytes);
                return launch->advance();
            }});
}
