cimport cython

from otel_torch._tracing.passes cimport Passes
from otel_torch._tracing.pending cimport Pending
from otel_torch._tracing.records cimport Record, Trace
from otel_torch._tracing.scope cimport Scope, make_current
from otel_torch._tracing.stretch cimport Stretch, beneath, lies_in, parent_from, stretch_above
from otel_torch._tracing.tracer cimport Tracer

cdef object StretchSpan, SPAN_KEY, get_context, value_in
cdef long long _BACKWARDS_WITHOUT_UPDATE


cdef class Loop:
    cdef public Tracer tracer
    cdef public Passes passes
    cdef public Pending pending
    cdef public Scope outermost, update_span
    cdef public object thread, initialised
    cdef public long depth
    cdef public bint nested, paused, by_hand, only_marked, stepped, updates_in_the_open, updated_inside
    cdef public set _updated
    cdef set _updated_before
    cdef object _life, _iterator, _eval_iterator, _step_iterator, _between, _caller
    cdef bint _fed, _rolls_out, _last_was_fetch, _batch_may_remain

    cpdef fetch(self, at, iterator)
    cpdef call(self, at, bint trains, bint evaluates)
    @cython.locals(stretch=Stretch)
    cdef Stretch carry_on(self, current, bint trains, bint is_backward)
    cpdef backward(self, at)
    cpdef update(self, at, optimizer)
    cpdef Trace open_step(self, Pending pending, number)
    cpdef Pending before_step_by_hand(self, at)
    cdef _count_backward(self, Pending pending, bint fetched_ahead)
    cpdef Pending _begin(self, at)
    cdef Pending _train(self, at)
    cpdef _decide(self, Pending pending, Trace trace)
    @cython.locals(stretch=Stretch)
    cpdef _parent(self, at, bint becomes_current)
    cdef bint _goes_on(self, Stretch stretch)
