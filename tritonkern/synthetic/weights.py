"""Random weights in any GGUF format, for benchmarks and tests."""

import math
from collections.abc import Sequence

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tritonkern.ref.formats import Format, format_of
from tritonkern.ref.quant import FLOAT_KINDS, dequantize, write_fields

# Larger tensors repeat this many blocks. It is prime, so rows and experts still differ from each other.
POOL = 65537


def _blocks(form: Format, count: int, scale: float, generator: torch.Generator) -> Tensor:
    def uniform(high: int, span: int) -> Tensor:
        shape = (count, form.block_weights // span)
        return torch.randint(high, shape, generator=generator, device=generator.device, dtype=torch.int32)

    fields = {name: uniform(1 << field.width, field.span) for name, field in form.fields.items()}
    scales = scale * (1 + uniform(1000, form.block_weights) / 1000)
    if form.fields["scale"].width == 8:
        fields["scale"] = (scales.log2().round() + 128).int()
    elif "minimum" in fields:  # centre the weights on zero
        fields["scale"] = scales.half().view(torch.int16).int()
        fields["minimum"] = (scales * ((1 << form.fields["codes"].width) - 1) / 2).half().view(torch.int16).int()
    else:
        fields["scale"] = (scales * (1 - 2 * uniform(2, form.block_weights))).half().view(torch.int16).int()
    return write_fields(fields, form)


def random_blocks(
    ggml_type: Type | int | str,
    shape: Sequence[int],
    device: torch.device | str = "cpu",
    seed: int = 0,
    deviation: float | None = None,
) -> Tensor:
    """uint8 [*shape[:-1], row bytes], whose weights have a standard deviation of about 1 / sqrt(row length)."""
    form = format_of(ggml_type)
    if torch.device(device).type == "meta":
        return torch.empty(
            (*shape[:-1], shape[-1] // form.block_weights * form.block_bytes), dtype=torch.uint8, device=device
        )
    generator = torch.Generator(device).manual_seed(seed)
    deviation = deviation or shape[-1] ** -0.5
    if form.kind in FLOAT_KINDS:
        weights = torch.randn(tuple(shape), generator=generator, device=device) * deviation
        return weights.to(FLOAT_KINDS[form.kind]).view(torch.uint8)
    count = math.prod(shape) // form.block_weights
    scale = deviation / dequantize(_blocks(form, 64, 1.0, generator), form.type).std().item()
    pool = _blocks(form, min(count, POOL), scale, generator)
    return pool.repeat(-(-count // POOL), 1)[:count].view(*shape[:-1], -1)
