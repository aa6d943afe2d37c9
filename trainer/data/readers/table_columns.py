"""A table's further columns, such as each image's patient and view, for the images that are scored."""

from pathlib import Path

from trainer.data.readers.list_paths import ListRoot
from trainer.data.readers.list_text import ListFile
from trainer.data.readers.table import Table
from trainer.data.sources import FileImages, Images, PathBlock


def attach(images: Images) -> None:
    """Reads the table again to fill `images.columns`. Training images have no need of them."""
    if not (isinstance(images, FileImages) and images.lines and len(images)):
        return
    config, split, numbers = images.lines
    file = ListFile(Path(config.lists[split]), f"{split}_list", config.encoding)
    table, wanted = Table(file, config, ListRoot(config, split).exists), set(numbers.tolist())
    rows: dict[int, list[str]] = {}
    names: dict[int, str] = {}
    for number, row in table.rows:
        if not (names := names or table.further_columns(len(row))):
            return
        if number in wanted and len(row) > max(names):
            rows[number] = row
    if len(rows) == len(wanted):  # The file may have changed since its images were read.
        images.columns = {
            name: PathBlock(rows[number][place] for number in numbers.tolist())
            for place, name in names.items()
        }
