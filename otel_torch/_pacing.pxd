cimport cython


@cython.final
cdef class Pacer:
    cdef public bint hurry
    cdef long long _rested_at

    cpdef breathe(self)
