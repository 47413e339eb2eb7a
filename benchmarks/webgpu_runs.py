"""A run on WebGPU that can be repeated, with its caches and outputs on the device."""

import numpy as np

from onnx_sdpa_fuse.backends.devices.providers import HOST, WEBGPU
from onnx_sdpa_fuse.check.running import sessions
from onnx_sdpa_fuse.check.running.fallbacks import heavy_on_the_host

from . import measure
from .webgpu_cases import cache_slot

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def _value(array, memory):
    return sessions.onnxruntime().OrtValue.ortvalue_from_numpy(array, memory, 0)


def _filled_up(array, axis, size):
    room = [(0, 0)] * array.ndim
    room[axis] = 0, size - array.shape[axis]
    return np.pad(array, room)


def _capacity(session):
    """Return that of a shared cache; None if the cache grows, or there is none."""
    lengths = (each.shape[2] for each in session.native.get_inputs() if cache_slot(each.name))
    return next((each for each in lengths if isinstance(each, int)), None)


def _feed_for(session, case, is_captured):
    capacity, feed = _capacity(session), {}
    for each in session.native.get_inputs():
        array = case.feed[cache_slot(each.name) or each.name]
        if capacity and cache_slot(each.name):
            array = _filled_up(array, 2, capacity)
        if capacity and is_captured and each.name == "attention_mask":
            array = _filled_up(array, 1, capacity)  # A captured run keeps its shapes.
        feed[each.name] = np.ascontiguousarray(array, _TYPES.get(each.type))
    return feed


class Run:
    """Integers come from the host in each run, as a new token does."""

    def __init__(self, session, case, is_captured=False):
        self._native, self._binding = session.native, session.native.io_binding()
        self.feed = _feed_for(session, case, is_captured)
        self._inputs, self._uploads = {}, []
        for name, array in self.feed.items():
            self._bind_input(name, array, is_captured)
        head, *presents = self._native.get_outputs()
        self._head = _value(np.zeros(case.expected.shape, _TYPES[head.type]), WEBGPU.memory)
        self._binding.bind_ortvalue_output(head.name, self._head)
        self._bind_presents([each.name for each in presents], bool(_capacity(session)))
        self._fence = [[_value(np.zeros(4, np.float32), each.memory)] for each in (WEBGPU, HOST)]

    def _bind_input(self, name, array, is_captured):
        is_integer = array.dtype.kind != "f"
        is_on_host = (is_integer and not is_captured) or not array.size
        value = self._inputs[name] = _value(array, (HOST if is_on_host else WEBGPU).memory)
        self._binding.bind_ortvalue_input(name, value)
        if is_integer and is_captured:
            self._uploads.append((_value(array, HOST.memory), value))

    def _bind_presents(self, names, is_shared):
        pasts = {cache_slot(name): value for name, value in self._inputs.items()}
        for name in names:
            if is_shared:
                self._binding.bind_ortvalue_output(name, pasts[cache_slot(name)])
            else:
                self._binding.bind_output(name, WEBGPU.memory)

    def __call__(self):
        copy = sessions.onnxruntime().copy_tensors
        if self._uploads:
            copy(*map(list, zip(*self._uploads, strict=True)))
        sessions.attempt(lambda: self._native.run_with_iobinding(self._binding))
        copy(*self._fence)  # A run returns at once. A copy to the host waits for it.

    def output(self):
        array = np.zeros(self._head.shape(), _TYPES[self._head.data_type()])
        sessions.onnxruntime().copy_tensors([self._head], [_value(array, HOST.memory)])
        return array.astype(np.float32)


def started(variant, case):
    """Return a run that has compiled its shaders, and has been captured if it is to be."""
    session = measure.open_session(variant.path, WEBGPU)
    if variant.is_captured:
        sizes = session.sizes_in(_feed_for(session, case, is_captured=True))
        settings = {"enableGraphCapture": 1}
        session = sessions.Session(variant.path, WEBGPU, settings=settings, fixed_sizes=sizes)
    run = Run(session, case, variant.is_captured)
    for _ in range(3 if variant.is_captured else 1):
        run()
    return run


def placement(variant, case):
    """Say how many of the nodes that run do so on the CPU, and name the heavy ones."""
    session = sessions.Session(variant.path, WEBGPU, profile=variant.path.with_suffix(""))
    (run := Run(session, case))()
    ran = session.profile()
    on_host = sum(details["provider"] == HOST.name for _, _, details in ran)
    heavy = dict.fromkeys(each.split()[0] for each in heavy_on_the_host(ran, WEBGPU, [run.feed]))
    return f"{on_host} of {len(ran)} nodes on the CPU" + (
        f", heavy: {' '.join(heavy)}" if heavy else ""
    )
