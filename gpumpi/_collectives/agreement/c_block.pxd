from gpumpi._memory.c_key cimport RegionKey

ctypedef long long i64

cdef extern from "gpumpi/_collectives/agreement/control_block.h":
    enum: UNDECIDED, AGREED, MISMATCHED, SPOILED, DECLINED
    enum: READY_STAGE, MAPPED_STAGE, DONE_STAGE, FAILED, TOO_LONG, OUT_OF_REACH, NEVER_IN_REACH
    enum: WANTS_LOAN, NO_GRANULES
    enum: MOST_EDGES, DESCRIPTORS
    ctypedef struct Edge:
        i64 peer, offset, length
    ctypedef struct Export:
        i64 in_region, count
        RegionKey region
        Edge edges[32]
    ctypedef struct Descriptor:
        i64 gpu, has_kernels, overwrites
        Export sides[2]
    Descriptor *descriptor_at(i64 ring, i64 index)
    i64 lines_of(i64 ring)
    void record_outcome(i64 line, i64 number, i64 outcome)
    int read_vote(i64 line, i64 name, i64 number, i64 own)
    void reach_stage(i64 line, i64 run, int stage, int error_flags, int descriptor)
    int error_flags_at(i64 line, i64 name, i64 run, int stage)
    int descriptor_on(i64 line)
    int barriers_on(i64 line)
    int team_on(i64 line)
    void publish(Descriptor *descriptor, const Descriptor *draft)
    Edge *other_end(const Export *near, i64 index, i64 rank, Export *far)
