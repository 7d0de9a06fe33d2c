cdef object _UNSET


cdef class SpanData:
    cdef public object site, stream, attributes, events, links, status, status_message
    cdef public unsigned long long span_id, parent_id
    cdef public long long start, end, host_start, host_end, children_ns

    cdef fill(self, site, unsigned long long span_id)


cdef class Batch:
    cdef public object source, trace_id, spans, attributes, step, parent_sampled
    cdef public long long wall_offset
    cdef public bint sampled, precious
