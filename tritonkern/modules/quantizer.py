"""Round float weights to GGUF blocks, for every format whose codes are plain integers.

A group of weights becomes step * code - offset. The search for each group's step and offset is written once, and
reads the sizes from the format's record.
"""

from collections.abc import Iterable, Iterator
from itertools import product

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tritonkern.quant import QuantWeight
from tritonkern.ref.formats import FORMATS, Field, Format, format_of
from tritonkern.ref.quant import write_fields
from tritonkern.runtime.checks import FLOATS, check_tensor
from tritonkern.runtime.errors import UnsupportedError

QUANTIZABLE = [form.type for form in FORMATS.values() if form.kind == "integer"]
# By how many codes a group's range is widened or narrowed, to find a grid that its weights lie close to.
STRETCHES = [eighths / 8 for eighths in range(-8, 9)]
# Weights quantized at a time: few enough for the CPU's cache, and on a GPU enough to hide the launch overhead.
CPU_CHUNK, GPU_CHUNK = 1 << 18, 1 << 24

Grid = tuple[Tensor, Tensor]
"""Each group's step and offset, or what stands for them in the block."""


def quantizable_format(ggml_type: Type | int | str) -> Format:
    if any(ggml_type in (each, each.name) for each in QUANTIZABLE):
        return format_of(ggml_type)
    name = next((each.name for each in Type if each == ggml_type), ggml_type)
    raise UnsupportedError(f"cannot quantize to {name}, only to {', '.join(each.name for each in QUANTIZABLE)}")


def _limits(field: Field) -> tuple[int, int]:
    """The integers that a field is given. An 8-bit one leaves out -128, which SIMD kernels cannot negate."""
    return max(-int(field.zero), -127), (1 << field.width) - 1 - int(field.zero)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return (a / b).nan_to_num(0, 0, 0)


def _extreme(values: Tensor) -> Tensor:
    """The value of largest magnitude along the last axis, with its sign."""
    least, most = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    return torch.where(-least > most, least, most)


def _total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


class _Groups:
    """Weights [blocks, groups, span], each group of which shares a step and an offset."""

    def __init__(self, weights: Tensor, form: Format) -> None:
        self.form, self.x = form, weights.unflatten(-1, (-1, form.fields.get("subscale", form.fields["scale"]).span))
        self.low, self.high = _limits(form.fields["codes"])
        # A model suffers more from errors in its large weights, so those count for more.
        self.importance = 1 + _divide(self.x.abs(), self.x.square().mean(-1, keepdim=True).sqrt()) / 2

    def codes(self, step: Tensor, offset: Tensor) -> Tensor:
        return (self.x + offset).mul_(_divide(torch.ones_like(step), step)).round_().clamp_(self.low, self.high)

    def error(self, step: Tensor, offset: Tensor) -> Tensor:
        return _total(self.codes(step, offset).mul_(step).sub_(offset).sub_(self.x).square_().mul_(self.importance))

    def best(self, grids: Iterable[Grid], units: tuple[Tensor | float, Tensor | float] = (1, 1)) -> Grid:
        """For each group, the first grid with the least error. Steps and offsets are counted in `units`."""
        steps, offsets = (torch.stack(each) for each in zip(*grids, strict=True))
        errors = torch.stack(list(map(self.error, steps * units[0], offsets * units[1])))
        choice = errors.nan_to_num(torch.inf, torch.inf).min(0, keepdim=True).indices
        return steps.gather(0, choice)[0], offsets.gather(0, choice)[0]

    def candidates(self) -> Iterator[Grid]:
        """The grid that just spans each group, then least-squares fits to the codes that nearby grids give."""
        x, importance, fields = self.x, self.importance, self.form.fields
        if "minimum" in fields:
            least_offset = 0 if "subminimum" in fields else -torch.inf
            offset = (-x.amin(-1, keepdim=True)).clamp(min=least_offset)
            reach, end = x.amax(-1, keepdim=True) + offset, self.high
            mean = _total(importance * x) / _total(importance)
        else:
            reach, end = _extreme(x), self.low
            offset = torch.zeros_like(reach)
        yield reach / end, offset
        for stretch in STRETCHES:
            step = reach / (end + stretch)
            if "minimum" in fields:
                codes = self.codes(step, offset + step * stretch / 2)
                centre = _total(importance * codes) / _total(importance)
                codes -= centre
            else:
                codes = self.codes(step, offset)
            weighted = importance * codes
            step = _divide(_total(weighted * x), _total(weighted * codes))
            yield step, (step * centre - mean).clamp(min=least_offset) if "minimum" in fields else offset


def _two_levels(values: Tensor, field: Field | None) -> tuple[Tensor, list[Tensor]]:
    """A block's fp16 unit, and for each group the multiples of it that are next to its value."""
    if field is None:
        return torch.zeros_like(values[:, :1]), [values]
    low, high = _limits(field)
    unit = (_extreme(values.mT) / (low or high)).half().float()
    nearest = _divide(values, unit).round()
    return unit, [(nearest + shift).clamp(low, high) for shift in (0, -1, 1)]


def _fields(weights: Tensor, form: Format) -> dict[str, Tensor]:
    """float32 [blocks, weights a block] -> the value of each field, which may include some that the format lacks."""
    groups = _Groups(weights, form)
    if "subscale" not in form.fields:
        step, offset = groups.best((a.half().float(), b.half().float()) for a, b in groups.candidates())
        return {"scale": step, "minimum": offset, "codes": groups.codes(step, offset)}
    step, offset = groups.best(groups.candidates())
    scale, subscales = _two_levels(step, form.fields["subscale"])
    minimum, subminima = _two_levels(offset, form.fields.get("subminimum"))
    subscale, subminimum = groups.best(product(subscales, subminima), (scale, minimum))
    codes = groups.codes(scale * subscale, minimum * subminimum)
    return {"scale": scale, "minimum": minimum, "subscale": subscale, "subminimum": subminimum, "codes": codes}


def _blocks(weights: Tensor, form: Format) -> Tensor:
    values, fields = _fields(weights.float(), form), {}
    for name, field in form.fields.items():
        value = values[name].flatten(1)
        is_float = name in ("scale", "minimum")
        if is_float and not value.isfinite().all():
            raise ValueError(
                f"weights of {weights.abs().max():g} are too large for the fp16 scales of {form.type.name}"
            )
        fields[name] = (value.half().view(torch.int16) if is_float else value + field.zero).int()
    return write_fields(fields, form)


@torch.no_grad()
def quantize(weights: Tensor, ggml_type: Type | int | str) -> QuantWeight:
    """Quantize [N, K] or [experts, N, K] on the device that it is on. K is a multiple of the format's block."""
    form = quantizable_format(ggml_type)
    check_tensor("weights", weights, dtypes=(*FLOATS, torch.float64))
    if weights.dim() not in (2, 3) or weights.numel() == 0 or weights.shape[-1] % form.block_weights:
        raise ValueError(
            f"weights has shape {list(weights.shape)}; expected [N, K] or [experts, N, K], not empty,"
            f" with K a multiple of {form.block_weights} for {form.type.name}"
        )
    if weights.is_meta or not (weights.amin().isfinite() and weights.amax().isfinite()):
        raise ValueError("weights is on the meta device, or holds NaN or infinity; expected finite values")
    count = (CPU_CHUNK if weights.is_cpu else GPU_CHUNK) // form.block_weights
    blocks = torch.cat([_blocks(chunk, form) for chunk in weights.reshape(-1, form.block_weights).split(count)])
    return QuantWeight.from_blocks(blocks.view(*weights.shape[:-1], -1), form.type)
