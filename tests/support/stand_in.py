"""A second torch device, "standin", for machines that have none. Importing this registers it for good.

Its tensors keep their values on the CPU, so it computes real results. It is as strict as CUDA and Apple's GPUs both:
it refuses to mix with CPU tensors, to become a NumPy array unasked, to hold float64, and to diagonalise a matrix.
`waits` records each operation for which a real GPU would have to stop and report to the host.

It uses private names of torch, which is why it lives among the tests.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.accelerator.empty_cache = lambda: None  # it has no allocator
torch.autograd.set_multithreading_enabled(False)  # the engine has no thread for this device

aten, DEVICE = torch.ops.aten, torch.device("standin", 0)
waits = []

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be on the CPU
_SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten.bincount, aten.unique_consecutive, aten._unique2}
_READ_BY_THE_HOST = {aten._local_scalar_dense, aten.equal, aten._linalg_check_errors}


def _must_wait(operator, arguments, to_host):
    has_mask = operator.overloadpacket in _INDEXING and any(
        x is not None and x.dtype == torch.bool for x in arguments[1]
    )
    return to_host or has_mask or operator.overloadpacket in _SIZED_BY_VALUES | _READ_BY_THE_HOST


def _check(operator, arguments, settings):
    checked = (arguments[0], arguments[2:]) if operator.overloadpacket in _INDEXING else (arguments, settings)
    on_host = [x for x in tree_leaves(checked) if isinstance(x, torch.Tensor) and x.is_cpu and x.ndim]
    if on_host and operator.overloadpacket is not aten.copy_:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got one on the CPU.")
    if operator.overloadpacket is aten._linalg_eigh:
        raise NotImplementedError(f"{operator} is not implemented for this device.")


class Remote(torch.Tensor):
    """A tensor on the device, whose values are held in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype in (torch.float64, torch.complex128):
            raise TypeError("This device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            remote = cls._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        remote.__dict__["_values"] = values
        return remote

    def __repr__(self):
        return f"Remote({self.__dict__['_values']})"

    def untyped_storage(self):
        return _local(self).untyped_storage()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    def quantile(self, *arguments, **settings):
        """torch finds the ranks in float64, but for the devices that it knows to lack it."""
        return Remote(_local(self).quantile(*arguments, **settings))

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("Can't convert a tensor on the device to NumPy. Copy it to the host first.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), settings=None):
        settings = dict(settings or {})
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            return operator.decompose(*arguments, **settings)  # inference mode passes these on whole
        _check(operator, arguments, settings)
        target = arguments[0].device if operator.overloadpacket is aten.copy_ else settings.get("device") or DEVICE
        if _must_wait(operator, arguments, target.type == "cpu"):
            waits.append(str(operator))
        if "device" in settings:
            settings["device"] = torch.device("cpu")
        given = {id(_local(x)): x for x in tree_leaves((arguments, settings)) if isinstance(x, cls)}
        arguments, settings = tree_map_only(cls, _local, (arguments, settings))
        result = operator(*arguments, **settings)
        if target.type == "cpu":
            return result
        writes = operator._schema.is_mutable
        return tree_map_only(torch.Tensor, lambda x: given[id(x)] if writes and id(x) in given else _remote(x), result)


def _local(tensor):
    return tensor.__dict__["_values"]


def _remote(values):
    return Remote(values.resolve_conj().resolve_neg())


def _factory(operator):
    return lambda *sizes, **settings: Remote(operator(*sizes, **settings | {"device": "cpu", "pin_memory": False}))


def _upload(source, target, non_blocking=False):
    _local(target).copy_(source)
    return target


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _upload, "PrivateUse1")
for _operator in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.eye.default):
    _library.impl(_operator, _factory(_operator), "PrivateUse1")
