"""Stubs for `torch.cuda`. Kernels run at once, but a non-blocking copy completes when awaited."""

import threading
from contextlib import contextmanager, nullcontext

import torch
from triton_interpreter import GPUS

from simulated_cuda.memory import CUDA, is_cuda_device, suspend_simulation
from simulated_cuda.trace import record_synchronization

_TOTAL_BYTES = 80 * 10**9
_pending_copies = {}  # for each completion callback, the host storage that it writes, if any
_lock = threading.RLock()


class Stream:
    device = CUDA

    def __init__(self, device=None, priority=0):
        self.copies = []  # enqueued on this stream, or on one that it waits for

    def __enter__(self):
        _thread_state.streams.append(self)
        return self

    def __exit__(self, *_):
        _thread_state.streams.pop()

    def wait_event(self, event):
        with _lock:
            self.copies += event.copies

    wait_stream = wait_event

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def query(self):
        """Report completion, so that a polling loop ends."""
        with _lock:
            copies, self.copies = self.copies, []
            _complete_copies(copies)
        return True

    def synchronize(self, operation="Stream.synchronize"):
        record_synchronization(operation)
        self.query()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.copies = []

    def record(self, stream=None):
        self.copies = list((stream or get_current_stream()).copies)

    def wait(self, stream=None):
        (stream or get_current_stream()).wait_event(self)

    query = Stream.query

    def synchronize(self):
        record_synchronization("Event.synchronize")
        self.query()


_default_stream = Stream()


class _ThreadState(threading.local):
    def __init__(self):
        self.streams = [_default_stream]


_thread_state = _ThreadState()


def get_current_stream(device=None):
    return _thread_state.streams[-1]


@suspend_simulation()
def enqueue_download(destination):
    """Poison `destination`, which already has the copied values, until the copy is awaited."""
    values, destination = destination.detach().clone(), destination.data
    if destination.dtype == torch.bool:
        destination.logical_not_()
    else:
        destination.fill_(
            torch.nan if values.is_floating_point() else torch.iinfo(values.dtype).max
        )
    _enqueue_copy(lambda: destination.copy_(values), destination.untyped_storage())


@suspend_simulation()
def enqueue_upload(source):
    """Raise when the copy is awaited, if the pinned `source` has changed in the meantime."""

    def read_bytes():
        return (
            source.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        )

    def check_unchanged():
        if not torch.equal(read_bytes(), expected):
            raise RuntimeError("Pinned memory was modified during a non-blocking copy from it.")

    expected = read_bytes()
    _enqueue_copy(check_unchanged)


def complete_downloads_into(tensor):
    """Complete the current stream's copies into `tensor`, which precede a later copy from it."""
    storage, copies = tensor.untyped_storage(), get_current_stream().copies
    _complete_copies([copy for copy in copies if _pending_copies.get(copy) is storage])


def complete_all_copies():
    _complete_copies(list(_pending_copies))


def create_patches():
    def synchronize_device(device=None):
        record_synchronization("synchronize")
        complete_all_copies()

    def map_autocast_device(function, index):
        def call_for_cpu(*args, **options):
            args = [*args]
            if args[index : index + 1] == ["cuda"]:
                args[index] = "cpu"
            if options.get("device_type") == "cuda":
                options["device_type"] = "cpu"
            return function(*args, **options)

        return call_for_cpu

    properties = type(GPUS[90])(**vars(GPUS[90]), name="Simulated GPU", total_memory=_TOTAL_BYTES)
    shared = {"synchronize": synchronize_device, "current_stream": get_current_stream}
    return {
        torch.accelerator: shared | {"device_index": lambda index: nullcontext()},
        torch.cuda: shared
        | {
            "Stream": Stream,
            "Event": Event,
            "stream": lambda stream: stream or nullcontext(),
            "default_stream": lambda device=None: _default_stream,
            "device": _select_device,
            "device_of": lambda tensor: nullcontext(),
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "mem_get_info": lambda device=None: (_TOTAL_BYTES, _TOTAL_BYTES),
            "get_device_capability": lambda device=None: (properties.major, properties.minor),
            "get_device_properties": lambda device=None: properties,
            "is_current_stream_capturing": lambda: False,
        },
        torch.autocast: {"__init__": map_autocast_device(torch.autocast.__init__, 1)},
        torch: {
            name: map_autocast_device(getattr(torch, name), 0)
            for name in ("is_autocast_enabled", "get_autocast_dtype")
        },
    }


@contextmanager
def _select_device(device):
    if device is not None and not is_cuda_device(device):
        raise ValueError(f"Expected a cuda device, but got: {device}")
    yield


def _enqueue_copy(complete, storage=None):
    with _lock:
        _pending_copies[complete] = storage
        get_current_stream().copies.append(complete)


def _complete_copies(copies):
    with _lock:
        for complete in copies:
            if complete in _pending_copies:
                del _pending_copies[complete]
                with suspend_simulation():
                    complete()
