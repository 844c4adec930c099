"""What PyTorch's operations and Triton's kernels do on the pretended GPU: they are counted, and compute nothing.

Results get their shapes from the meta device. Whatever the host reads back is zero, and every condition is true.
"""

import functools
import re

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
PRODUCTS = re.compile(r"^(mm|addmm|bmm|baddbmm)_?$|matmul|product")
GATHERS = {"index", "index_select", "gather"}
SCATTERS = {"index_copy", "index_add", "_index_put_impl_", "scatter", "scatter_add"}
# A CPU build makes these out of other operations, where CUDA has one kernel.
FUSED = (
    "_chunk_cat", "_chunk_cat.out", "split_with_sizes_copy.out", "_foreach_copy_", "_foreach_norm.Scalar",
    "_foreach_add_.Scalar", "_foreach_mul_.Scalar", "_foreach_zero_", "native_layer_norm",
)  # fmt: skip


class Operations:
    """The kernels of the "cuda" device."""

    def __init__(self, device):
        self.device = device
        self._layouts = {}
        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")

    def install(self):
        everything, named = self._libraries
        everything.fallback(self._run, "CUDA")
        for name in FUSED:
            packet, _, overload = name.partition(".")
            named.impl(
                name, functools.partial(self._run, getattr(getattr(aten, packet), overload or "default")), "CUDA"
            )
        named.impl("copy_", self._copy, "CUDA")
        named.impl("_local_scalar_dense", self._item, "CUDA")
        named.impl("equal", self._equal, "CUDA")
        named.impl("nonzero", self._nonzero, "CUDA")
        named.impl("_grouped_mm", self._grouped_product, "CUDA")
        named.impl("_conv_depthwise2d", self._depthwise_convolution, "CUDA")
        named.impl("record_stream", lambda *_: None, "CUDA")
        JITFunction.run = lambda kernel, *arguments, **options: self._launch(kernel, arguments, options)

    def _run(self, operation, *arguments, **options):
        name, written, returned = _describe(operation)
        tensors = _tensors((*arguments, *options.values()))
        if name not in ("index", "_index_put_impl_"):
            _require_on_device(name, [tensor for tensor in tensors if tensor.ndim])
        elif not all(tensor.is_cuda for tensor in tensors if tensor.ndim):
            self.device.wait("indexing from the host")
        if not written:
            result = _allocate(self._layout(operation, arguments, options))
            self._count(name, tensors, _tensors([result]))
            return result

        targets = [arguments[place] if isinstance(place, int) else options[place] for place in written]
        if any(isinstance(place, str) and not _has_contents(options[place]) for place in written) and returned:
            layouts = self._layout(operation, arguments, options)  # an `out` without a size gets one
            for target, layout in zip(targets, [layouts] if returned == 1 else layouts, strict=True):
                target.resize_(layout.shape)
        outputs = _tensors(targets)
        is_overwritten = isinstance(written[0], str) or name in ("fill_", "zero_", "_foreach_copy_", "_foreach_zero_")
        inputs = _tensors(arguments[isinstance(written[0], int) :]) if is_overwritten else tensors
        self._count(name, inputs, outputs)
        return None if not returned else targets[0] if returned == 1 else tuple(targets)

    def _layout(self, operation, arguments, options):
        """The operation's result on the meta device, which is slow enough to be worth remembering."""
        key = operation, _signature(arguments), tuple(options), _signature(options.values())
        if key not in self._layouts:
            with torch.inference_mode(False), torch.no_grad():
                named = {name: _on_meta(value) for name, value in options.items()}
                self._layouts[key] = operation(*_on_meta(arguments), **named)
        return self._layouts[key]

    def _count(self, name, inputs, outputs):
        if not any(tensor.numel() for tensor in outputs):
            return
        if PRODUCTS.search(name):
            if inputs[-1].dtype != inputs[-2].dtype:
                raise RuntimeError(f"{name} expected operands of one type, not {inputs[-2].dtype}, {inputs[-1].dtype}")
            self.device.launch(name)
        elif "attention" in name:
            self.device.launch(name)
        elif name in GATHERS:
            self.device.launch(name, 2 * self._bytes(outputs))
        elif name in SCATTERS and inputs[0] is outputs[0]:
            self.device.launch(name, 2 * self._bytes(inputs[1:]))
        else:
            self.device.launch(name, self._bytes(inputs + outputs))

    def _launch(self, kernel, arguments, options):
        name = f"triton:{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        tensors = _tensors((*arguments, *options.values()))
        _require_on_device(name, tensors)
        if PRODUCTS.search(name) or "attention" in name:
            self.device.launch(name)
        else:
            rest = [tensor for tensor in tensors if tensor.untyped_storage().data_ptr() not in self.device.caches]
            self.device.launch(name, self._bytes(rest))

    def _copy(self, target, source, non_blocking=False):
        if not isinstance(source, Tensor):
            source = torch.tensor(source)
        source.expand(target.shape)  # raises unless the shapes fit
        if not target.numel():
            return target
        if target.is_cuda and source.is_cuda:
            self.device.launch("copy_" if target.dtype == source.dtype else "cast", self._bytes([target, source]))
            return target
        if not non_blocking or self.device.is_capturing:
            self.device.wait("a copy to the device" if target.is_cuda else "a copy to the host")
        if target.is_cpu and target.numel() < 2**19:
            target.fill_(target.dtype == torch.bool)
        return target

    def _item(self, tensor):
        self.device.wait("item")
        return True if tensor.dtype == torch.bool else 0.0 if tensor.is_floating_point() else 0

    def _equal(self, one, other):
        _require_on_device("equal", [one, other])
        self.device.wait("equal")
        return one.shape == other.shape

    def _nonzero(self, tensor):
        self.device.wait("nonzero")
        return torch.empty(0, tensor.ndim, dtype=torch.int64, device=CUDA)

    def _grouped_product(self, left, right, offs=None, bias=None, out_dtype=None):
        if left.dtype != torch.bfloat16:
            self.device.wait("_grouped_mm")  # CUDA has a kernel for that type alone, and otherwise loops on the host
        groups = [len(offs)] if left.ndim == right.ndim == 2 else []
        self.device.launch("_grouped_mm")
        return left.new_empty(*groups, *left.shape[:-1], right.shape[-1], dtype=out_dtype or left.dtype)

    def _depthwise_convolution(self, x, weight, _, bias, stride, padding, dilation):
        """The meta device knows only the general convolution."""
        return self._run(
            aten.convolution.default, x, weight, bias, stride, padding, dilation, False, [0, 0], x.shape[1]
        )

    @staticmethod
    def _bytes(tensors):
        """An expanded tensor is read only once."""
        return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


@functools.cache
def _describe(operation):
    """Its name, the positions or keywords of the arguments that it writes, and how many results it has."""
    schema = operation._schema
    written = [
        argument.name if argument.kwarg_only else position
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return operation.overloadpacket.__name__, written, len(schema.returns)


def _require_on_device(name, tensors):
    if not all(tensor.is_cuda for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got some on the host")


def _has_contents(value):
    return not isinstance(value, Tensor) or value.numel() > 0


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _signature(values):
    return tuple(
        (value.shape, value.stride(), value.dtype)
        if isinstance(value, Tensor)
        else _signature(value)
        if isinstance(value, list | tuple)
        else (type(value), value)
        for value in values
    )


def _on_meta(value):
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return [_on_meta(item) for item in value]
    return torch.device("meta") if isinstance(value, torch.device) else value


def _allocate(layout):
    if isinstance(layout, Tensor):
        return torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=CUDA)
    return type(layout)(map(_allocate, layout)) if isinstance(layout, list | tuple) else layout
