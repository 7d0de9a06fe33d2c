cimport cython

from otel_torch._clocks.marks cimport Mark
from otel_torch._tracing.placing cimport find_parent, mark_for
from otel_torch._tracing.records cimport Record
from otel_torch._tracing.tracer cimport Tracer, _Process, active

cdef _Process process
cdef object Context, SPAN_KEY, attach, detach, get_context, put_in, value_in
cdef long long AUTOMATIC
cdef dict _user_sites
cdef list _spare_records


cdef class Scope:
    cdef public Tracer tracer
    cdef public Record record
    cdef readonly object _token
    cdef object _in_profiler, _listener

    @cython.final
    cdef inline hold(self, Tracer tracer, Record record)
    cpdef begin(self, context, parent, long long start, Mark mark)
    @cython.final
    cdef inline enter(self, context)
    cpdef leave(self)


cdef class OpenBlock(Scope):
    cdef public long long device
    cdef public bint memory
    cdef object _peak


cpdef user_site(name)
@cython.locals(record=Record)
cpdef Record new_record(site)
cpdef make_current(span, context)
cdef _begun_record(Scope span)
