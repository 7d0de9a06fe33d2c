cimport cython

from otel_torch._export.encoding cimport Encoder
from otel_torch._finished cimport SpanData

cdef object _child_ids, _root_ids, _times, _PARENT_TAG, _START_TAG, _END_TAG
cdef list _SPAN_HEADERS


cdef class ProtobufEncoder(Encoder):
    cpdef bytes _opening(self, trace_id)
    @cython.locals(ids=bytes, times=bytes, header=bytes)
    cpdef bytes _span(self, SpanData span, bytes opening, long long wall_offset, bytes body)
    cpdef bytes _integer(self, key, value)


cdef bytes _varint(number)
