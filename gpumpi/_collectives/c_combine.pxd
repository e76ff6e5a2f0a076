from gpumpi._collectives.c_reduction cimport Reduction

cdef extern from "gpumpi/_collectives/combine.h" nogil:
    enum: OF_F2, OF_BF2, OF_F8
    void combine_on_host(const Reduction *task)
