// Combines rows of elements in the order of the rows, so a result's bits do not depend on the grid. It never waits.
#include "elements.h"

template <typename Element> __device__ void reduce_as(const Reduction &task) {
    typedef Bundle<typename Element::Stored> Word;
    const long long size = sizeof(Word), step = size * gridDim.x * blockDim.x;
    Element element;
    for (long long at = size * (blockIdx.x * blockDim.x + threadIdx.x); at < task.length; at += step) {
        typename Element::Value totals[Word::COUNT];
        Word word = *(Word *)(task.first + at);
        for (int item = 0; item < Word::COUNT; item++) totals[item] = element.load(word.items[item]);
#pragma unroll 1  // or NVRTC takes several times as long
        for (long long row = 1; row < task.rows; row++) {
            Word *place = (Word *)(task.first + row * task.pitch + at);
            word = *place;
            for (int item = 0; item < Word::COUNT; item++)
                totals[item] = element.combine(task.operation, totals[item], element.load(word.items[item]));
            if (!task.prefixes && row + 1 < task.rows) continue;
            for (int item = 0; item < Word::COUNT; item++) word.items[item] = element.store(totals[item]);
            *place = word;
        }
    }
}

struct RowReduction {
    const Reduction &task;
    template <typename Element> __device__ void on() const { reduce_as<Element>(task); }
};

extern "C" __global__ void __launch_bounds__(256) reduce_rows(Reduction task) { with_element(task.element, RowReduction{task}); }
