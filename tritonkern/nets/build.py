"""Builds a file's network and its MTP head, and refuses tensors that neither uses."""

from collections.abc import Iterable

from tritonkern.nets.architectures import ARCHITECTURES, HEADS
from tritonkern.nets.decoder import Network
from tritonkern.nets.mtp_head import Head
from tritonkern.nets.reader import Reader
from tritonkern.runtime.errors import ModelFileError, UnsupportedError


def _head_blocks(reader: Reader) -> range:
    """The numbers of the MTP blocks, which come after the trunk's."""
    settings = reader.settings
    blocks, drafting = settings.count("block_count"), settings.count("nextn_predict_layers", 0, least=0)
    if drafting >= blocks or drafting > len(reader.file.tensors):
        raise settings.wrong("nextn_predict_layers", f"fewer than the {blocks} blocks")
    return range(blocks - drafting, blocks)


def _check_used(reader: Reader, names: Iterable[str]) -> None:
    if unused := [name for name in names if name not in reader.used]:
        file, more = reader.file, f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise UnsupportedError(f"{file.name} has a tensor that {file.architecture} does not use: {unused[0]!r}{more}")


def build_network(reader: Reader) -> Network:
    """The trunk alone."""
    file = reader.file
    if file.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UnsupportedError(f"the architecture {file.architecture!r:.60} is not supported; these are: {known}")
    heads = _head_blocks(reader)
    network = ARCHITECTURES[file.architecture](reader, map(reader.block, range(heads.start)))
    skipped = tuple(f"blk.{index}." for index in heads)
    _check_used(reader, (name for name in file.tensors if not name.startswith(skipped)))
    return network


def declares_head(reader: Reader) -> bool:
    return bool(_head_blocks(reader))


def build_head(reader: Reader, trunk: Network) -> Head:
    """The first MTP block of `reader`'s file, which may be another than the trunk's."""
    file = reader.file
    if file.architecture != trunk.architecture:
        raise ModelFileError(f"the MTP head in {file.name} is for {file.architecture!r:.60}, not {trunk.architecture}")
    if file.architecture not in HEADS:
        raise UnsupportedError(f"MTP is not supported for {file.architecture}; it is for {', '.join(HEADS)}")
    if not declares_head(reader):
        raise ModelFileError(f"{file.name} has no MTP head: {file.architecture}.nextn_predict_layers is not set")
    if reader.settings.width != trunk.width:
        raise ModelFileError(f"the MTP head in {file.name} has a width of {reader.settings.width}, not {trunk.width}")
    block = reader.block(_head_blocks(reader).start)
    if not block.has("nextn.eh_proj.weight"):
        missing = block.full_name("nextn.eh_proj.weight")
        raise ModelFileError(f"{file.name} declares an MTP head, but its tensors are missing ({missing})")
    head = Head(block, HEADS[file.architecture](block), trunk)
    _check_used(reader, (name for name in file.tensors if name.startswith(block.full_name(""))))
    return head
