from gpumpi._collectives.c_reduction cimport Reduction

cdef extern from "gpumpi/_collectives/combine.h" nogil:
    void combine_on_host(const Reduction *task)
