"""Builds a file's decoder and its MTP head, and refuses tensors that neither uses."""

from collections.abc import Iterable

from tritonkern.nets.architectures import ARCHITECTURES, HEADS
from tritonkern.nets.decoder import Decoder
from tritonkern.nets.mtp_head import MtpHead
from tritonkern.nets.reader import Reader
from tritonkern.runtime.errors import ModelFileError, UnsupportedError


def _head_blocks(reader: Reader) -> range:
    """The numbers of the MTP blocks, which come after the trunk's."""
    hparams = reader.hparams
    blocks, drafting = hparams.count("block_count"), hparams.count("nextn_predict_layers", 0, least=0)
    if drafting >= blocks or drafting > len(reader.file.tensors):
        raise hparams.wrong("nextn_predict_layers", f"fewer than the {blocks} blocks")
    return range(blocks - drafting, blocks)


def _check_used(reader: Reader, names: Iterable[str]) -> None:
    if unused := [name for name in names if name not in reader.used]:
        file, more = reader.file, f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise UnsupportedError(f"{file.name} has a tensor that {file.architecture} does not use: {unused[0]!r}{more}")


def build_decoder(reader: Reader) -> Decoder:
    """The trunk alone."""
    file = reader.file
    if file.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UnsupportedError(f"the architecture {file.architecture!r:.60} is not supported; these are: {known}")
    heads = _head_blocks(reader)
    decoder = ARCHITECTURES[file.architecture](reader, map(reader.block, range(heads.start)))
    skipped = tuple(f"blk.{index}." for index in heads)
    _check_used(reader, (name for name in file.tensors if not name.startswith(skipped)))
    return decoder


def declares_head(reader: Reader) -> bool:
    return bool(_head_blocks(reader))


def build_head(reader: Reader, trunk: Decoder) -> MtpHead:
    """The first MTP block of `reader`'s file, which may be another than the trunk's."""
    file = reader.file
    if file.architecture != trunk.architecture:
        raise ModelFileError(f"the MTP head in {file.name} is for {file.architecture!r:.60}, not {trunk.architecture}")
    if file.architecture not in HEADS:
        raise UnsupportedError(f"MTP is not supported for {file.architecture}; it is for {', '.join(HEADS)}")
    if not declares_head(reader):
        raise ModelFileError(f"{file.name} has no MTP head: {file.architecture}.nextn_predict_layers is not set")
    if reader.hparams.hidden_size != trunk.hidden_size:
        raise ModelFileError(
            f"the MTP head in {file.name} has a hidden size of {reader.hparams.hidden_size}, not {trunk.hidden_size}"
        )
    block = reader.block(_head_blocks(reader).start)
    if not block.has("nextn.eh_proj.weight"):
        missing = block.full_name("nextn.eh_proj.weight")
        raise ModelFileError(f"{file.name} declares an MTP head, but its tensors are missing ({missing})")
    head = MtpHead(block, HEADS[file.architecture](block), trunk)
    _check_used(reader, (name for name in file.tensors if name.startswith(block.full_name(""))))
    return head
