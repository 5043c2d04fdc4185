"""Stand-ins for what the race needs of `torch.cuda`, so that its code runs on PyTorch's CPU build."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str) and value == "cuda" else value

        return function(*map(moved, args), **{name: moved(value) for name, value in (kwargs or {}).items()})


class Graph:
    """As on a card, a replay runs no Python of the caller's: just the same ops, on the same memory."""

    def __init__(self):
        self.calls = []

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, outputs in self.calls:
            for output, result in zip(outputs, tensors(op(*args, **kwargs)), strict=True):
                if output.data_ptr() != result.data_ptr():
                    output.copy_(result)


class Capture(TorchDispatchMode):
    """As on a card, it refuses to read a value back, and leaves all memory as it was."""

    def __init__(self, graph):
        super().__init__()
        self.graph, self.before = graph, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        for storage in (tensor.untyped_storage() for tensor in tensors((args, kwargs))):
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = op(*args, **kwargs)
        if op.namespace == "aten":  # not the profiler's marks
            self.graph.calls.append((op, args, kwargs, tensors(result)))
        return result

    def __exit__(self, *exception):
        super().__exit__(*exception)
        for storage, content in self.before.values():
            storage.copy_(content)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def install_graphs(replace=setattr):
    replace(torch.cuda, "synchronize", lambda: None)
    replace(torch.cuda, "Stream", object)
    replace(torch.cuda, "stream", contextlib.nullcontext)
    replace(torch.cuda, "CUDAGraph", Graph)
    replace(torch.cuda, "graph", Capture)


def install():
    install_graphs()
    autocast = torch.autocast
    torch.autocast = lambda device, *args, **kwargs: autocast("cpu", *args, **kwargs)
    torch.cuda.is_available = lambda: True
    CudaIsTheCpu().__enter__()
