cdef extern from "gpumpi/_library/imports.h":
    bint call_without_gil(int index, const char *path, const char *name, long long function)
