cimport cython

from otel_torch._pacing cimport Pacer
from otel_torch._pipeline.assembly cimport Assembly
from otel_torch._pipeline.release cimport Releaser
from otel_torch._tracing.records cimport Record, Trace
from otel_torch._tracing.stretch cimport stretch_above
from otel_torch._tracing.tracer cimport Tracer


@cython.final
cdef class Assembler:
    cdef public long long last_progress
    cdef Tracer _tracer
    cdef Releaser _releaser
    cdef Pacer _pacer
    cdef list _undecided
    cdef dict _active
    cdef object _shed, _meet_by, _shed_count

    @cython.locals(assembly=Assembly)
    cpdef collect(self, bint flushing)
    @cython.locals(record=Record, current=Trace, known=Trace, trace=Trace, assembly=Assembly)
    cdef _take(self, list records, bint shedding)
    @cython.locals(assembly=Assembly)
    cdef Assembly _assembly_of(self, Trace trace, Record record, bint shedding)
    @cython.locals(assembly=Assembly)
    cdef _release_ready(self, long long now, bint flushing)
    cdef _release(self, Trace trace, Assembly assembly, bint flushing)
