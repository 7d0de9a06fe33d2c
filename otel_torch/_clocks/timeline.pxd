cimport cython

from otel_torch._clocks.marks cimport Mark


@cython.final
cdef class Ruler:
    cdef object _recycle, _references

    cpdef read(self, event)


@cython.final
cdef class Timeline:
    cdef list _knots, _offsets

    @cython.locals(mark=Mark)
    cpdef place(self, marks)
