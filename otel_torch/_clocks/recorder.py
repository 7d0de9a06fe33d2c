"""Records marks on one CUDA device. Import it only once CUDA is in use.

Any thread may record. It takes no lock: it pops an event from the pool and queues the mark for the reader.
"""

from __future__ import annotations

from ctypes import c_void_p
from threading import get_ident
from time import monotonic_ns

import torch

from otel_torch._clocks import cudart, marks
from otel_torch._clocks.events import EventPool
from otel_torch._clocks.marks import CudaDevice, CudaStream, CudaTimestamp
from otel_torch._clocks.peak_flops import peak_flops
from otel_torch._clocks.reader import ReaderThread
from otel_torch._common.spans import Stream

# torch has 128 streams a device. Only a program that keeps making its own gets further.
_MAX_STREAMS = 1024
# With so many marks queued, the reader is woken early, which keeps the pool small.
_WAKE_READER_AT = 1024

_current_device = torch._C._cuda_getDevice


class EventRecorder:
    def __init__(self, index: int) -> None:
        self.device = CudaDevice(index)
        self.streams: dict[int, CudaStream] = {}  # by address
        self._peak_flops = peak_flops(torch.cuda.get_device_name(index))
        self._pool = EventPool()
        self.reader = ReaderThread(self.device, self._pool)

    def stream_of(self, stream: torch.Stream) -> CudaStream:
        identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        address = torch.cuda.Stream(**identity).cuda_stream
        if known := self.streams.get(address):
            return known
        if len(self.streams) >= _MAX_STREAMS:
            self.streams.clear()
        label = Stream(f"cuda:{self.device.index}", stream.stream_id, self._peak_flops)
        return self.streams.setdefault(address, CudaStream(self.device, c_void_p(address), address, label))

    def record(self, stream: CudaStream) -> CudaTimestamp:
        device = self.device
        if device.failure:
            return marks.FAILED
        if _current_device() != device.index:
            # This guard does not switch back to a device that has no context, which would create one.
            with torch.cuda.device(device.index):
                return self.record(stream)
        try:
            # The default stream cannot be captured.
            if stream.address and cudart.is_capturing(stream.handle):
                return marks.CAPTURING
            event = self._pool.take()
            if event is None:
                return marks.POOL_EXHAUSTED
            mark = CudaTimestamp()
            mark.stream = stream
            mark.event = event
            mark.thread = get_ident()
            mark.recorded_at = monotonic_ns()
            cudart.record(event, stream.handle)
        except cudart.CudaError as error:
            device.fail(error)
            return marks.FAILED
        recorded = self.reader.recorded
        recorded.append(mark)
        if len(recorded) == _WAKE_READER_AT:
            self.reader.wake()
        return mark
