"""How a weight lies in GPU memory. The layout is derived from the format's record.

Rows are grouped in panels of 16. A panel is one run of 32-bit words: a plane for each field, then an int16 exponent
for each row. A field whose width is no power of two takes several planes; Q5_0's codes take one of 4 bits and one of 1.

Inside a plane, a row's words are cut into chunks: the words of 32 weights, or one word if that covers more. The order
is [chunk, row, word], so any tile is read in long contiguous runs, 16 bytes to a thread.

Codes are ordered so that one mask picks two adjacent weights from the halves of a word, and so that the eight weights
of a word belong to one lane of a matrix instruction. Weight 8j + 2t + h of a chunk lies in half h and nibble j of
word t. Narrower planes pack several t into a nibble; the 8-bit plane has one word for every two j.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate

from tritonkern.ref.formats import FORMATS, Format
from tritonkern.ref.quant import FLOAT_KINDS
from tritonkern.runtime.launch import ceil_div, ceil_pow2

PANEL = 16
CHUNK = 32
EXPONENT_WORDS = PANEL // 2
PREFETCH_STEPS = 64  # a fraction of a panel is prefetched in units of one over this
COUNTING = 64  # a format's constants start with the integers below this
# A minimum is stored in the bits above its scale, so that one load fetches both.
PARTNERS = {"scale": "minimum", "subscale": "subminimum"}


@dataclass(frozen=True, eq=False)
class Plane:
    """`width` bits for every `span` weights. `higher` has the next ones, which make `bits` in all.

    `index` numbers the planes. Those of a grid format are read `by_lane`: a lane dequantizes a whole chunk, as a lookup
    gives several weights.
    """

    index: int
    width: int
    span: int
    chunk_words: int
    chunk_weights: int
    higher: "Plane | None"
    by_lane: bool

    @property
    def bits(self) -> int:
        return sum(plane.width for plane in planes_of(self))


@dataclass(frozen=True, eq=False)
class Layout(int):
    """All that a kernel knows about a format, as a compile-time constant. See `Format` for the meaning of the fields.

    `group` weights share a scale. Kernels see codes minus `centre`: where a format has a minimum, that keeps the fp16
    offset small, so that its rounding error is small too. The record is also its ggml type `number`, because
    Triton's hooks write a kernel's constants as JSON.
    """

    number: int
    name: str
    kind: str
    codes: Plane
    scale: Plane | None
    subscale: Plane | None
    signs: Plane | None
    nudge: Plane | None
    group: int
    centre: int
    has_minimum: bool
    subscale_zero: float
    sign_bits: int
    unit: float

    def __new__(cls, number: int, **_: object) -> "Layout":
        return super().__new__(cls, number)


def stored_width(form: Format, name: str) -> int:
    """Subscales are widened to a power of two, which costs under 4% of memory and saves a load."""
    width = form.fields[name].width
    return ceil_pow2(width) if name.startswith("sub") else width


def planes_of(first: Plane | None) -> list[Plane]:
    return [first, *planes_of(first.higher)] if first else []


def _chain(index: int, width: int, span: int, by_lane: bool) -> Plane | None:
    if width == 0:
        return None
    widest = 1 << (width.bit_length() - 1)
    words = max(widest // span, 1)
    return Plane(
        index,
        widest,
        span,
        words,
        32 * words * span // widest,
        _chain(index + 1, width - widest, span, by_lane),
        by_lane,
    )


def _derive(form: Format) -> Layout:
    fields, count = form.fields, 0
    chains: dict[str, Plane | None] = dict.fromkeys(("codes", "scale", "subscale", "signs", "nudge"))
    for name in filter(fields.__contains__, chains):
        width = stored_width(form, name) * (2 if PARTNERS.get(name) in fields else 1)
        chains[name] = _chain(count, width, fields[name].span, form.kind == "grid")
        count += len(planes_of(chains[name]))
    codes = chains.pop("codes")
    assert codes is not None
    return Layout(
        int(form.type),
        name=form.type.name,
        kind="float" if form.kind in FLOAT_KINDS else form.kind,
        codes=codes,
        **chains,
        group=min(CHUNK, fields["subscale"].span) if "subscale" in fields else CHUNK,
        centre=1 << (fields["codes"].width - 1) if form.kind == "integer" else 0,
        has_minimum="minimum" in fields,
        subscale_zero=float(fields["subscale"].zero) if "subscale" in fields else 0.0,
        sign_bits=fields["signs"].width if "signs" in fields else 0,
        unit=form.unit / 8 if "nudge" in fields else float(form.unit),  # nudged values are dequantized in eighths
    )


@cache
def layout_of(ggml_type: int) -> Layout:
    return _derive(FORMATS[ggml_type])  # type: ignore[index]


def row_words(plane: Plane, columns: int) -> int:
    return ceil_div(columns, plane.chunk_weights) * plane.chunk_words


@lru_cache(maxsize=1024)
def plane_offsets(layout: Layout, columns: int) -> tuple[int, ...]:
    """The word at which each plane starts in a panel, and last the word at which the exponents do."""
    chains = layout.codes, layout.scale, layout.subscale, layout.signs, layout.nudge
    return tuple(accumulate((PANEL * row_words(p, columns) for chain in chains for p in planes_of(chain)), initial=0))
