"""The sizes of published models, op by op."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

Shape = TypeVar("Shape")

# fmt: off
# (N, K). Output matrices are apart, because a prompt passes only its last token through them.
DENSE = {
    "nemotron-super": [(18560, 4096), (4096, 8192), (4096, 4096), (256, 4096), (1024, 4096), (4096, 1024),
                       (5376, 4096), (4096, 5376)],
    "nemotron-nano": [(10304, 2688), (2688, 4096), (4096, 2688), (256, 2688), (3712, 2688), (2688, 3712)],
    "mamba2-2.7b": [(10576, 2560), (2560, 5120)],
    "granite-tiny": [(6448, 1536), (1536, 3072), (1536, 1536), (512, 1536), (1024, 1536), (1536, 1024)],
    "granite-small": [(16768, 4096), (4096, 8192), (4096, 4096), (1024, 4096), (1536, 4096), (4096, 1536)],
    "qwen-27b": [(10240, 5120), (6144, 5120), (5120, 6144), (12288, 5120), (1024, 5120), (17408, 5120), (5120, 17408)],
    "qwen-4b": [(8192, 2560), (4096, 2560), (2560, 4096), (1024, 2560), (9216, 2560), (2560, 9216)],
    "qwen-35b": [(8192, 2048), (4096, 2048), (2048, 4096), (512, 2048), (2048, 512)],
}
# fmt: on
OUTPUT = {"nemotron-super": [(131072, 4096)], "granite-tiny": [(100352, 1536)], "qwen-27b": [(248320, 5120)]}
# (experts, top_k, intermediate size, hidden or latent size)
MOE = {
    "nemotron-super": [(512, 22, 2688, 1024)],
    "nemotron-nano": [(128, 6, 1856, 2688)],
    "granite-tiny": [(64, 6, 512, 1536)],
    "granite-small": [(72, 10, 768, 4096)],
    "qwen-35b": [(256, 8, 512, 2048)],
}
# (heads of 64, groups with a state of 128)
SSD = {
    "nemotron-super": [(128, 8)],
    "nemotron-nano": [(64, 8)],
    "mamba2-2.7b": [(80, 1)],
    "granite-tiny": [(48, 1)],
    "granite-small": [(128, 1)],
}
# (value heads, key heads), of 128
DELTA = {"qwen-27b": [(48, 16)], "qwen-4b": [(32, 16)], "qwen-35b": [(32, 16)]}


def of_models(table: Mapping[str, list[Shape]], models: Iterable[str]) -> list[Shape]:
    """Each distinct shape once."""
    return list(dict.fromkeys(shape for model in models for shape in table.get(model, [])))
