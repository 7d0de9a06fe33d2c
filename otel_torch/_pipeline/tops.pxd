cimport cython

from otel_torch._finished cimport SpanData
from otel_torch._tracing.records cimport Record, Trace
from otel_torch._tracing.tracer cimport Tracer


@cython.final
cdef class Tops:
    cdef readonly object source, group, ranks_in_trace
    cdef readonly bint sends_root
    cdef Tracer _tracer
    cdef dict _identity, _sites, _sampling, _roots, _ranks
    cdef object _launcher, _groups, _name

    cpdef identify(self, Record record)
    cpdef make_rank(self, Trace trace, Record top)
    cpdef SpanData root(self, Trace trace, Record top)
