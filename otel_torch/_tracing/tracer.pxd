cimport cython

from otel_torch._clocks.device cimport DeviceClock
from otel_torch._clocks.marks cimport Mark
from otel_torch._tracing.numbering cimport StepNumbers
from otel_torch._tracing.records cimport Record, Trace


@cython.final
cdef class Tracer:
    cdef public object identity, wall, settings, destinations_sample, lock, span_ids
    cdef public object setup, backward_loop, by_id
    cdef public DeviceClock clock
    cdef public StepNumbers steps
    cdef public Record backward, last_collective
    cdef public set open
    cdef public list loops, finished
    cdef readonly bint cuda_only
    cdef bint _host_only
    cdef object _naming, _roots, __weakref__

    cpdef Mark mark(self, device=*)
    cpdef tuple now(self)
    cpdef Record begin(self, site, parent, tuple at)
    cpdef finish(self, Record record, tuple at=*)
    cdef Mark mark_end(self, Record record)
    cdef finish_at(self, Record record, long long end, Mark mark)
    @cython.locals(placed=Record)
    cpdef Trace locate(self, Record record, bint insist=*)
    cpdef trace_id_of(self, Trace trace, group=*)
    cpdef is_sampled(self, Trace trace)
    cdef Trace _start_trace(self, Record top, above)


@cython.final
cdef class _Process:
    cdef public Tracer tracer
    cdef public object wake, busy_since, clock, profiler, listener
    cdef public bint has_traced, in_notebook, between_cells


cpdef Tracer active()
