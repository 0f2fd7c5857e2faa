"""Copies a video pack into the current pack format, without decoding it."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import DataError
from ..packs.image_headers import TILED_V1
from ..packs.images import upgrade_record
from ..packs.job import Encoded, Job
from ..packs.layout import SPOOL_FOLDER
from ..packs.options import PackOptions
from ..packs.spool import Spool
from .pack import LENGTHS, VideoPack


def make_upgrade_job(pack: VideoPack, destination: Path, options: PackOptions) -> Job:
    if options not in (PackOptions(), PackOptions(modality=pack.modality)):
        raise DataError(
            f"{pack.path} is a pack of videos already, and can only be copied without options. "
            "To re-encode the videos, pack the original files"
        )
    lengths = pack.lengths(workers=0)

    def encode(index: int) -> Encoded:
        numbers = pack.find_records(index, range(pack.count_records(index)))
        if not len(numbers):
            raise ValueError("the pack's tables list no records for it")

        def read_records() -> Iterator[bytes]:
            for part, kind in enumerate(pack.read_image_headers(numbers)["kind"]):
                record = pack.record(index, part)
                yield upgrade_record(record) if kind == TILED_V1 else record

        records = Spool(destination / SPOOL_FOLDER / str(index), read_records())
        source_bytes = pack.extents["size"][numbers].sum().item()
        return records, {"source_bytes": source_bytes, LENGTHS: lengths.item(index)}

    return Job(pack, pack.kind, options, encode, chunk=1, figure_tables=(LENGTHS,))
