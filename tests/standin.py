"""A stand-in accelerator on the CPU, which refuses what CUDA refuses and counts waits for the device.

    OMP_NUM_THREADS=1 python tests/standin.py compare organism:base organism:rl --problems 3 --device standin --out RUN

or `import standin` before anything makes a tensor, and pass device="standin" ("standin:1" is a second card).
Registration cannot be undone, so a test should run it in a subprocess.

Refused: an operation on tensors of two devices (but for CPU scalars, CPU indices and copies), `.numpy()` and
`np.asarray` on a device tensor, and a CPU generator for a device tensor.
Noted in `WIDTHS`: the last axis of each tensor that goes to the host, by the kit's line.
Counted in `WAITS`, by kind and the kit's line: reads by the host, data-dependent shapes, and blocking uploads.
With STANDIN_LENIENT=1 a refusal is noted in `FAULTS` and the work goes on, so that one run lists them all.
Not covered: kernels, CUDA graphs, torch.compile, memory, and code under `device.type == "cuda"`.
"""

import atexit
import functools
import os
import sys
from collections import Counter

import torch
from torch.utils import backend_registration as registration

NAME, aten = "standin", torch.ops.aten
WAITS, FAULTS, OPS = Counter(), Counter(), Counter()
WIDTHS = set()
LENIENT = bool(os.environ.get("STANDIN_LENIENT"))


class _Module(registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, *_):
        pass


registration._setup_privateuseone_for_python_backend(NAME, _Module())
torch.__future__.set_swap_module_params_on_conversion(True)  # So that tied weights stay tied, as on CUDA.
torch.autograd.set_multithreading_enabled(False)
torch.inference_mode = lambda mode=True: torch.set_grad_enabled(not mode)  # Wrappers cannot be views in that mode.
CPU = torch.device("cpu")


def _swap(one, other):
    """Torch's own refuses a tensor that has a weak reference, which moving one on CUDA does not mind."""
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    torch._C._swap_tensor_impl(one, other)


torch.utils.swap_tensors = _swap


def _where():
    frame = sys._getframe(1)
    while frame and "/entrance_lens/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/entrance_lens/')[2]}:{frame.f_lineno}" if frame else "elsewhere"


def _refuse(error):
    FAULTS[_where(), str(error)] += 1
    if LENIENT and FAULTS[_where(), str(error)] == 1:
        print(f"FAULT {_where()}: {error}", file=sys.stderr, flush=True)
    if not LENIENT:
        raise error


def _indexed(device):
    return torch.device(NAME, device.index or 0) if device is not None and device.type == NAME else device


_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default}
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount"}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device):
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=device
        )
        self.held = held
        return self

    def __init__(self, *_):
        pass

    def __repr__(self):
        return f"OnDevice({self.held!r}, {self.device})"

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            _refuse(TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first."))
        return self.detach().cpu().numpy()

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), twin)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, dict(kwargs or {}))


@functools.cache
def _name_and_whether_it_writes(func):
    return func._schema.name[6:], func._schema.is_mutable


def _in_float32(func, *args, **kwargs):
    """Summed in float32 and rounded once, as on CUDA. Most CPUs take many times longer in bfloat16."""
    return func(*(x.float() for x in args), **kwargs).bfloat16()


def _run(func, args, kwargs):
    devices, given = set(), {}
    name, writes = _name_and_whether_it_writes(func)
    OPS["all"] += 1

    def bare(x):
        if isinstance(x, OnDevice):
            devices.add(x.device)
            given[id(x.held)] = x
            return x.held
        if isinstance(x, torch.Tensor):
            given[id(x)] = x
            if x.ndim:
                devices.add(x.device)
        return [bare(one) for one in x] if isinstance(x, list | tuple) else x

    target = _indexed(kwargs.get("device"))
    if target is not None and target.type == NAME:
        kwargs["device"] = CPU
    own, named = bare(args), {key: bare(value) for key, value in kwargs.items()}
    home = next((device for device in devices if device.type == NAME), CPU)
    if func is aten.copy_.default:
        if (args[0].device == CPU) != (args[1].device == CPU):
            WAITS["download" if args[0].device == CPU else "upload", _where()] += 1
    elif func in _INDEXING:
        home, indices = args[0].device, [index for index in args[1] if index is not None]
        values = [value.device for value in args[2:3] if value.ndim]
        if any(index.device not in (home, CPU) for index in indices) or any(device != home for device in values):
            _refuse(RuntimeError(f"{name}: indices or values are not on the indexed tensor's device ({home})"))
        for index in indices:
            if index.device != home or index.dtype == torch.bool:
                WAITS["upload" if index.device != home else "mask", _where()] += 1
    elif len(devices) > 1 or (writes and isinstance(args[0], torch.Tensor) and args[0].device != home):
        _refuse(
            RuntimeError(f"{name}: expected all tensors to be on the same device, found {sorted(map(str, devices))}")
        )
    if named.get("generator") is not None:
        _refuse(RuntimeError(f"{name}: expected a '{NAME}' device type for generator but found 'cpu'"))
    if name in _WAITING or (name == "_to_copy" and target == CPU):
        WAITS["download" if name == "_to_copy" else name, _where()] += 1
    if name == "_to_copy" and target == CPU and args[0].ndim:
        WIDTHS.add((args[0].shape[-1], _where()))
    is_half_product = func in _PRODUCTS and all(x.dtype == torch.bfloat16 for x in own)
    result = _in_float32(func, *own, **named) if is_half_product else func(*own, **named)
    home = target or home

    def wrapped(x):
        if isinstance(x, torch.Tensor):
            if writes and id(x) in given:
                outer = given[id(x)]
                if outer.shape != x.shape or outer.stride() != x.stride():  # `out=` has resized it.
                    with torch._C._DisableTorchDispatch():
                        outer.data = OnDevice(x, outer.device)
                return outer
            return OnDevice(x, home) if home.type == NAME else x
        return type(x)(map(wrapped, x)) if isinstance(x, list | tuple) else x

    return wrapped(result)


def _copy_from(source, destination, non_blocking=False):
    return _run(aten.copy_.default, (destination, source), {})


_library = torch.library.Library("aten", "IMPL")
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start,
            aten.arange.start_step, aten.eye.default, aten.eye.m):  # fmt: skip
    _library.impl(_op, lambda *args, _op=_op, **kwargs: _run(_op, args, kwargs), "PrivateUse1")
_library.impl(aten._efficientzerotensor.default, lambda size, **kwargs: torch.zeros(size, **kwargs), "PrivateUse1")
_library.impl(aten._copy_from.default, _copy_from, "PrivateUse1")


def report():
    print(f"stand-in: {OPS['all']:,} operations, {WAITS.total():,} waits, {len(FAULTS)} faults", file=sys.stderr)
    for (where, message), count in FAULTS.items():
        print(f"  FAULT {where} x{count}: {message}", file=sys.stderr)


if __name__ == "__main__":
    import runpy

    atexit.register(report)
    runpy.run_module("entrance_lens", run_name="__main__")
