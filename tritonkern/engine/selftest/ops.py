"""Runs one of a model's op calls on random activations, and compares it with the op's float64 reference.

The call keeps its weights, shapes and strides, so it runs the same compiled variant as the model does. The reference
computes only a sample of a large result, which keeps it cheap on cards that are slow in float64.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tritonkern.mmq.prologue import Rows
from tritonkern.quant.layout import PANEL
from tritonkern.quant.packing import unpack
from tritonkern.ref import attention, quant
from tritonkern.ref.accuracy import Q8_0_ERROR, TOLERANCES, relative_error
from tritonkern.ref.attention import KVPages
from tritonkern.ref.formats import format_of
from tritonkern.ref.verify import FORBIDDEN
from tritonkern.runtime.intercepting import Op

Arguments = dict[str, Any]
# What the kernels gave, and what the reference did.
Pairs = Iterator[tuple[Tensor, Tensor]]

# The arguments that hold one entry for each token, and those that hold a state.
PER_TOKEN = {
    *("x", "dt", "B", "C", "z", "q", "k", "v", "g", "beta", "up", "gate", "row_gate"),
    *("residual", "first", "second", "target_logits"),
}
STATES = {"initial_state", "states"}
# A matmul's sample is this many tokens by twice as many rows. Other ops are compared up to MOST_TOKENS.
SAMPLE, MOST_TOKENS = 256, 1024
# Enough keys that a decoding program of attention takes several blocks.
DECODING_START, PREFILL_START = 4200, 37
# A row of the sampler's settings with every filter, every penalty and a grammar.
SETTINGS = 1, 40, 0.9, 0.01, 1.5, 0.5, 0.25, 1
# The limit is this many times the loosest promise of any op, and for a single row ROW_MARGIN times more.
MARGIN, ROW_MARGIN = 2, 5


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)


def _wide(args: Arguments, tokens: Any = ...) -> Arguments:
    """A float64 copy, with only `tokens` of each argument that has them."""
    return {
        name: _widened(value[tokens] if name in PER_TOKEN and value is not None else value)
        for name, value in args.items()
    }


def _tensors(result: Any) -> tuple[Tensor, ...]:
    return () if result is None else (result,) if isinstance(result, Tensor) else tuple(result)


def _blocks(data: Tensor, ggml_type: int, columns: int, rows: Tensor) -> Tensor:
    """Some `rows` of a matrix, as the file stores them."""
    if data.dtype == torch.uint8:
        return data[rows]
    panels, index = (rows // PANEL).unique(return_inverse=True)
    return unpack(data[panels], format_of(ggml_type), len(panels) * PANEL, columns)[index * PANEL + rows % PANEL]


class Comparison:
    """Has a method for each op that needs its own sample or inputs. The others are compared `whole`."""

    def __init__(self, op: Op, args: Arguments) -> None:
        self.op, self.args, self.device = op, dict(args), next(iter(args.values())).device
        self.generator = torch.Generator(self.device).manual_seed(0)

    def failure(self) -> str | None:
        """How the kernels differ from the reference, or None if they agree. FloatingPointError if nobody can tell."""
        for name in (PER_TOKEN | STATES) & self.args.keys():
            if self.args[name] is not None:
                self.args[name].normal_(generator=self.generator)
        types = {value.dtype for value in self.args.values() if isinstance(value, Tensor)}
        rounds_to_bf16 = torch.bfloat16 in (*types, self.args.get("dtype"))
        limit = MARGIN * TOLERANCES["moe_block"][torch.bfloat16 if rounds_to_bf16 else torch.float16]
        limit += Q8_0_ERROR if torch.int8 in types else 0
        for out, expected in self._method()():
            if not out.is_floating_point():
                if wrong := int((out != expected).sum()):
                    return f"{wrong:,} of {out.numel():,} integers differ"
                continue
            if not expected.isfinite().all():
                raise FloatingPointError("the op's weights are not finite")
            if out.dim() > 2:  # a row is all of a token's heads
                out, expected = out.flatten(2), expected.flatten(2)
            error, worst = relative_error(out, expected), relative_error(out, expected, per_row=True)
            if error > limit or worst > ROW_MARGIN * limit:
                return f"its relative error is {error:.2g} ({worst:.2g} in the worst row), and the limit is {limit:.2g}"
        return None

    def _method(self) -> Callable[[], Pairs]:
        parameters = self.op.parameters
        if parameters[0] == "values":
            return self.row_writer
        if "initial_state" in parameters:
            return self.scan
        return self.step if "record" in parameters else getattr(self, self.op.name, self.whole)

    def _run(self, **changes: Any) -> Any:
        return self.op.launcher(*(self.args | changes).values())

    def _integers(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self.generator, device=self.device)

    def _sample(self, count: int) -> Tensor:
        """Up to SAMPLE of `count`, from the last one back. An odd stride reaches every position within a tile."""
        stride = max(count // SAMPLE - 1, 0) | 1
        return torch.arange(count - 1, -1, -stride, device=self.device)[:SAMPLE]

    def _scale_rows(self) -> Tensor | None:
        scales = self.args["scales"]
        return None if scales is None else scales.uniform_(0.5, 1, generator=self.generator)

    def whole(self) -> Pairs:
        wide = _wide(self.args)
        yield from zip(_tensors(self._run()), _tensors(self.op.reference(*wide.values())), strict=True)
        yield from ((self.args[name], wide[name]) for name in self.op.mutates)

    def row_writer(self) -> Pairs:
        tokens, (values, scales) = slice(-MOST_TOKENS, None), list(self.args.values())[:2]
        wide = _wide(self.args | {"values": values[tokens], "scales": None}, tokens)
        self._run()
        self.op.reference(*wide.values())
        yield Rows(values[tokens], None if scales is None else scales[tokens]).floats(), wide["values"]
        yield from ((self.args[name][tokens], wide[name]) for name in self.op.mutates[2:])

    def scan(self) -> Pairs:
        """The first sequence has every token."""
        tokens = slice(None), slice(MOST_TOKENS)
        (out, state), expected = self._run(cu_seqlens=self._whole_sequence()), _wide(self.args, tokens)
        alone = {"cu_seqlens": None, "initial_state": expected["initial_state"][:1]}
        expected_out, expected_state = self.op.reference(*(expected | alone).values())
        yield out[tokens], expected_out
        if out.shape[1] <= MOST_TOKENS:
            yield state[:1], expected_state

    def _whole_sequence(self) -> Tensor | None:
        bounds, length = self.args["cu_seqlens"], next(iter(self.args.values())).shape[1]
        return None if bounds is None else bounds.new_tensor([0] + [length] * (len(bounds) - 1))

    def step(self) -> Pairs:
        """A speculative step, and then a plain one that accepts it. Only the slots in use are widened."""
        slots = self.args["slots"] = torch.arange(len(self.args["slots"]), device=self.device)
        states, record = self.args["states"], self.args["record"]
        wide = _wide(self.args | {"states": states[slots], "record": record[slots], "slots": None})
        count = min(list(self.args.values())[1].shape[1], record.shape[-2])
        for speculative, tokens, accepted in (True, slice(count), 0), (False, slice(None), count):
            rollback = {"speculative": speculative, "accepted": torch.full_like(slots, accepted)}
            given, wide_given = (
                {name: value[:, tokens] for name, value in args.items() if name in PER_TOKEN and value is not None}
                for args in (self.args, wide)
            )
            yield self._run(**given, **rollback), self.op.reference(*(wide | wide_given | rollback).values())
        yield states[slots], wide["states"]

    def matmul(self) -> Pairs:
        args, scales = self.args, self._scale_rows()
        tokens, rows = self._sample(len(args["x"])), torch.arange(args["n"], device=self.device)
        rows = rows if len(rows) <= 2 * SAMPLE else torch.cat([rows[:SAMPLE], rows[-SAMPLE:]])
        x = Rows(args["x"][tokens].double(), None if scales is None else scales[tokens]).floats()
        blocks = _blocks(args["data"], args["ggml_type"], x.shape[1], rows)
        sample = {"x": x, "scales": None, "data": blocks, "dtype": torch.float64}
        yield self._run()[tokens[:, None], rows], self.op.reference(*(args | sample).values())

    def moe_block(self) -> Pairs:
        """Every expert runs, but only the first and the last have a weight, so that only those two are expanded."""
        args, scales, experts = self.args, self._scale_rows(), len(self.args["data"][0])
        ids = args["ids"].copy_(self._integers(experts, *args["ids"].shape))
        ids[-1, 0], ids[0, -1] = 0, experts - 1
        compared = (ids == 0) | (ids == experts - 1)
        args["weights"].copy_(compared)
        tokens = compared.any(1).nonzero()[:, 0]
        tokens = tokens[self._sample(len(tokens))]
        inner, width = args["inner"], args["width"]
        shapes = (inner, args["x"].shape[1]), (width, inner), (inner, args["x"].shape[1])
        stacks = [
            torch.stack([_blocks(data[e], kind, columns, torch.arange(rows, device=self.device)) for e in (0, -1)])
            for data, kind, (rows, columns) in zip(args["data"], args["types"], shapes, strict=False)
        ]
        x = Rows(args["x"][tokens].double(), None if scales is None else scales[tokens]).floats()
        routing = {"ids": (ids[tokens] > 0).long().where(compared[tokens], -1), "weights": args["weights"][tokens]}
        sample = {"x": x, "scales": None, **routing, "data": stacks, "dtype": torch.float64}
        yield self._run()[tokens], self.op.reference(*(args | sample).values())

    def expand(self) -> Pairs:
        args = self.args
        ids = self._integers(args["rows"], *args["ids"].shape)
        sample = self._sample(len(ids))[:32]
        blocks = _blocks(args["data"], args["ggml_type"], args["columns"], ids[sample])
        yield self._run(ids=ids)[sample], quant.dequantize(blocks, args["ggml_type"])

    def choose_experts(self) -> Pairs:
        """Whole eighths tie exactly or not at all, so rounding cannot change the choice."""
        logits, bias = self.args["logits"], self.args["bias"]
        logits.copy_(self._integers(32, *logits.shape) / 8)
        self.args["bias"] = None if bias is None else self._integers(2, len(bias)).float()
        return self.whole()

    def verify_drafts(self) -> Pairs:
        logits, settings = self.args["target_logits"], self.args["settings"]
        self.args["draft_tokens"].copy_(logits.mul_(4)[:, :-1].argmax(2))
        self.args["settings"] = settings.new_tensor(SETTINGS).repeat(len(settings), 1)
        return self.whole()

    def process_logits(self) -> Pairs:
        """Forbidden tokens are compared apart, since their logits would hide every other error."""
        args, (batch, _, vocabulary) = self.args, self.args["logits"].shape
        args["settings"] = args["settings"].new_tensor(SETTINGS).repeat(batch, 1)
        args["slots"] = torch.arange(batch, device=self.device)
        for name in "logits", "bias":
            args[name] = torch.randn(args[name].shape, generator=self.generator, device=self.device)
        for name, count in ("seen", 6), ("masks", 1 << 31):
            args[name] = self._integers(count, *args[name].shape).int()
        args["drafts"].copy_(self._integers(vocabulary, *args["drafts"].shape))
        out, expected = self._run(), self.op.reference(*_wide(args).values())
        yield out == FORBIDDEN, expected == FORBIDDEN
        yield out.where(out != FORBIDDEN, 0), expected.where(expected != FORBIDDEN, 0)

    def commit_tokens(self) -> Pairs:
        """On copies, which leave the padding rows as they are."""
        args, rows = self.args, len(self.args["slots"])
        args["tokens"] = self._integers(min(args["stops"].shape[1], 3), *args["tokens"].shape)
        args["slots"], args["limits"] = torch.arange(rows, device=self.device), torch.full_like(args["limits"], 4)
        args |= {name: args[name].clone() for name in ("seen", "positions", "lengths", "counts")}
        return self.whole()

    def _place_tokens(self, start: int) -> tuple[KVPages, Tensor, slice]:
        """Put the new tokens at `start`, or as near as the pool allows, in pages that the sequences do not share.

        The first sequence gets as many as it can use, the last pages first. Returns its table and its positions.
        """
        args, cache = self.args, KVPages(*(self.args[name] for name in KVPages._fields))
        (pages, _, page_size, _), length = cache.keys.shape, args["q"].shape[1]
        table = args["tables"].fill_(-1)[0, :pages]
        table.copy_(torch.arange(pages - 1, pages - 1 - len(table), -1))
        capacity = len(table) * page_size
        start = max(min(start, capacity - length), 0)
        args["slots"] = torch.arange(len(args["slots"]), device=self.device)
        args["starts"], args["cu_seqlens"] = torch.full_like(args["starts"], start), self._whole_sequence()
        return cache, table, slice(start, min(start + length, start + MOST_TOKENS, capacity))

    def rope_and_store(self) -> Pairs:
        args, (cache, table, positions) = self.args, self._place_tokens(PREFILL_START)
        tokens = 0, slice(positions.stop - positions.start)
        self._run()
        q, k, v = (args[name][tokens][None].double() for name in "qkv")
        rope = args["frequencies"], args["interleaved"]
        q, k = attention.norm_and_rotate(q, k, args["starts"][:1], *rope, args["gains"], args["eps"])
        for stored, expected in zip(cache.read(table, positions.stop, positions.start), (k, v), strict=True):
            yield stored.transpose(0, 1)[None], expected
        if args["rotated_q"] is not None:
            yield args["rotated_q"][tokens][None], q

    def attention(self) -> Pairs:
        args = self.args
        cache, table, positions = self._place_tokens(DECODING_START if args["decoding"] else PREFILL_START)
        shape = 2, positions.stop, cache.keys.shape[1], cache.keys.shape[3]
        cache.write(table, 0, *torch.randn(shape, generator=self.generator, device=self.device))
        tokens, stored = (0, slice(positions.stop - positions.start)), cache.read(table, positions.stop)
        softmax = args["scale"], args["window"], args["sinks"]
        yield self._run()[tokens][None], attention.causal_attention(args["q"][tokens].double(), *stored, *softmax)[None]
