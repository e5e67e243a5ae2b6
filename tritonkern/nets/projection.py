"""Fused projections: matrices that read the same input are stacked, so that they cost one GEMM for each quant type."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.mmq import matmul
from tritonkern.mmq.prologue import Rows
from tritonkern.mmq.tiles import DECODE_TOKENS
from tritonkern.nets.reader import Reader
from tritonkern.quant import QuantWeight


def output_dtype(x: Tensor | Rows, dtype: torch.dtype) -> torch.dtype:
    """What an op on `x` writes. In decoding, activations cost nothing beside the weights, so they stay in float32."""
    return torch.float32 if len(x.values if isinstance(x, Rows) else x) <= DECODE_TOKENS else dtype


class FusedGemm(NamedTuple):
    """Stacked matrices of one quant type. The output is split into `sizes` columns."""

    weight: QuantWeight
    bias: Tensor | None
    sizes: list[int]


class Projection(NamedTuple):
    """Matrix i, in the order that they were asked for, is output order[i] of the `gemms`."""

    gemms: list[FusedGemm]
    order: list[int]
    dtype: torch.dtype

    def __call__(self, x: Tensor | Rows) -> tuple[Tensor, ...]:
        """[T, K] -> one [T, N] for each matrix. They may be slices of a wider tensor."""
        outputs: list[Tensor] = []
        for weight, bias, sizes in self.gemms:
            y = matmul(x, weight, out_dtype=output_dtype(x, self.dtype))
            outputs += (y if bias is None else y.add_(bias)).split_with_sizes(sizes, 1)
        return tuple(outputs[index] for index in self.order)

    def zeros(self) -> tuple[Tensor, ...]:
        """Zeros in the layout of one token's outputs, for which no weight is read."""
        outputs: list[Tensor] = []
        for weight, _, sizes in self.gemms:
            outputs += torch.zeros(1, sum(sizes), dtype=torch.float32, device=weight.device).split_with_sizes(sizes, 1)
        return tuple(outputs[index] for index in self.order)


def tensor_names(reader: Reader, rows: Mapping[str, int], fused: str) -> dict[str, list[int]]:
    """The tensors that hold the matrices named in `rows`. Some converters store them already stacked, as `fused`."""
    return {fused: list(rows.values())} if reader.has(f"{fused}.weight") else {name: [n] for name, n in rows.items()}


def read_projection(
    reader: Reader,
    in_features: int,
    rows: Mapping[str, int | list[int]],
    reorder: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> Projection:
    """The tensors named in `rows`, with their biases. A list of row counts means a tensor of several matrices.

    `reorder` permutes the rows of the first tensor.
    """
    sizes = {name: [count] if isinstance(count, int) else count for name, count in rows.items()}
    groups: dict[tuple[int, bool], list[tuple[str, Tensor, Tensor | None]]] = {}
    for name in sizes:
        blocks, ggml_type = reader.stored(f"{name}.weight", sum(sizes[name]), in_features)
        bias = reader.optional_floats(f"{name}.bias", sum(sizes[name]))
        if not groups:
            blocks, bias = reorder(blocks), None if bias is None else reorder(bias)
        groups.setdefault((ggml_type, bias is None), []).append((name, blocks, bias))
    gemms, outputs = [], []
    for (ggml_type, unbiased), members in groups.items():
        names, matrices, biases = map(list, zip(*members, strict=True))
        weight = QuantWeight.from_blocks(_stack(matrices), ggml_type, reader.device)
        gemms.append(
            FusedGemm(weight, None if unbiased else _stack(biases), [n for each in names for n in sizes[each]])
        )
        outputs += [(name, index) for name in names for index in range(len(sizes[name]))]
    order = [outputs.index((name, index)) for name in sizes for index in range(len(sizes[name]))]
    return Projection(gemms, order, reader.dtype)


def _stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
