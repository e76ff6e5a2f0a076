cdef extern from "Python.h":
    enum: PyBUF_STRIDES, PyBUF_FORMAT
    ctypedef struct View "Py_buffer":
        void *buf
        Py_ssize_t len, itemsize
        int readonly
        char *format
    bint has_view "PyObject_CheckBuffer"(object)
    int get_view "PyObject_GetBuffer"(object, View *view, int flags) except -1
    void release_view "PyBuffer_Release"(View *view)
    bint is_contiguous "PyBuffer_IsContiguous"(View *view, char order)
    long long identity "(long long)"(object)
