"""What the examples share: opening a model, and stepping a decoder on a shared cache."""

import numpy as np
import onnxruntime as ort

PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
DEVICE = "cuda" if PROVIDERS["cuda"] in ort.get_available_providers() else "cpu"
TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


def open_model(path, device, *, in_a_cuda_graph=False):
    if device == "cpu":
        return ort.InferenceSession(path, providers=[PROVIDERS[device]])
    ort.preload_dlls()
    settings = {"enable_cuda_graph": int(in_a_cuda_graph)}
    return ort.InferenceSession(path, providers=[(PROVIDERS[device], settings)])


def suited(session, feed):
    """Return those of `feed` that the model takes, each in the type that it wants."""
    wanted = (each for each in session.get_inputs() if each.name in feed)
    return {each.name: np.array(feed[each.name], TYPES[each.type], order="C") for each in wanted}


def on_device(array, device):
    return ort.OrtValue.ortvalue_from_numpy(array, device, 0)


def past_of(present):
    """Return the input that an output comes back as, in optimum's names or transformers' own."""
    return present.replace("present.", "past_key_values.").replace("output.", "input.")


def is_buffer(name):
    """Whether it holds keys or values. Anything else in a cache is a state of a fixed size."""
    return name.endswith(("key", "value", "keys", "values"))


class BoundRun:
    """A run whose tensors stay at their addresses, so that a CUDA graph can replay it.

    `caches` holds a tensor for each past. The model writes keys and values into those very tensors.
    A new state goes to a tensor of its own, and is copied back after the run.
    """

    def __init__(self, session, feed, caches, device, *, is_repeated):
        self._session, self._binding = session, session.io_binding()
        self._inputs = {name: on_device(e, device) for name, e in suited(session, feed).items()}
        taken = {each.name for each in session.get_inputs()}
        for name, value in (self._inputs | caches).items():
            if name in taken:
                self._binding.bind_ortvalue_input(name, value)
        logits, *presents = session.get_outputs()
        shape = (*np.shape(feed["input_ids"]), logits.shape[-1])
        self._logits = on_device(np.zeros(shape, TYPES[logits.type]), device)
        self._binding.bind_ortvalue_output(logits.name, self._logits)
        self._states = []
        for each in presents:
            past = present = caches[past_of(each.name)]
            if not is_buffer(each.name):
                present = on_device(past.numpy().copy(), device)
                self._states.append((past, present))
            self._binding.bind_ortvalue_output(each.name, present)
        self._options = ort.RunOptions()
        if not is_repeated:  # A prompt has a shape of its own, and stays out of the CUDA graph.
            self._options.add_run_config_entry("gpu_graph_id", "-1")

    def next_tokens(self, feed):
        """Return the likeliest token for each row."""
        for name, array in suited(self._session, feed).items():
            self._inputs[name].update_inplace(array)
        self._session.run_with_iobinding(self._binding, self._options)
        for past, present in self._states:
            past.update_inplace(present)
        return self._logits.numpy()[:, -1].argmax(axis=1)
