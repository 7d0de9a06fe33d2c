cimport cython

from otel_torch._finished cimport Batch, SpanData

cdef object _UNSET


@cython.final
cdef class Layout:
    cdef readonly bytes source_attributes
    cdef readonly object keys, clashes
    cdef readonly dict sites


cdef class Encoder:
    cdef readonly object _limits
    cdef bytes _closing, _host_clock
    cdef dict _layouts, _pairs, _streams
    cdef object _resource

    @cython.locals(layout=Layout, span=SpanData, index=Py_ssize_t, length=Py_ssize_t)
    cdef Py_ssize_t _encode(self, Batch batch, Py_ssize_t start, Py_ssize_t stop, list pieces)
    @cython.locals(site=bytes)
    cdef bytes _body(self, SpanData span, Batch batch, Layout layout, bytes shared)
    @cython.locals(fixed=bytes)
    cdef bytes _device_clock(self, SpanData span, stream)
    cdef bytes _attributes(self, attributes)
    cpdef bytes _opening(self, trace_id)
    cpdef bytes _span(self, SpanData span, bytes opening, long long wall_offset, bytes body)
    cpdef bytes _integer(self, key, value)


cdef bint _belong_together(Batch one, Batch other)
