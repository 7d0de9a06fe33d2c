from otel_torch._export.encoding cimport Encoder
from otel_torch._finished cimport SpanData


cdef class JsonEncoder(Encoder):
    cpdef bytes _opening(self, trace_id)
    cpdef bytes _span(self, SpanData span, bytes opening, long long wall_offset, bytes body)
    cpdef bytes _integer(self, key, value)
