cimport cython

from otel_torch._finished cimport Batch
from otel_torch._pacing cimport Pacer
from otel_torch._pipeline.assembly cimport Assembly
from otel_torch._pipeline.thinning cimport Thinner
from otel_torch._pipeline.tops cimport Tops
from otel_torch._tracing.records cimport Record, Trace, above
from otel_torch._tracing.stretch cimport Stretch
from otel_torch._tracing.tracer cimport Tracer

cdef object _ERROR
cdef Py_ssize_t _PIECE


@cython.final
cdef class Releaser:
    cdef public list batches
    cdef Tracer _tracer
    cdef Pacer _pacer
    cdef Thinner _thinner
    cdef Tops _tops
    cdef object _observers, _left_out, _slow_steps

    @cython.locals(record=Record)
    cpdef release(self, Trace trace, Assembly assembly, bint flushing)
    cdef _release(self, Trace trace, Assembly assembly, bint flushing)
    @cython.locals(record=Record, ours=Record)
    cdef list _connect(self, Trace trace, Assembly assembly, list records, Tops tops)
    cdef _close_rank(self, Trace trace, Assembly assembly, Record top, Tops tops)
    cdef _show(self, Batch batch)
