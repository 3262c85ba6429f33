"""`qtool merge`: one calibration from several."""

from collections.abc import Sequence
from pathlib import Path

from qtool.calibration.file import read_calibration, write_calibration
from qtool.calibration.record import Calibration
from qtool.files import check_output


def merge(sources: Sequence[Path], output: Path) -> Calibration:
    check_output(output, sources)
    merged = read_calibration(sources[0])
    for source in sources[1:]:
        merged.merge(read_calibration(source), str(source))
    merged.warn_of_missing_shards()
    write_calibration(merged, output)
    return merged
