"""Writing small logs, and reading batches back as Python values."""

from dcn.files import Log


def rows_of(batches):
    """Each row's values as they came: None if there is none, and a list if there are several."""

    def value(batch, column, row):
        cells = [batch.raw(cell) for cell in batch.cells(column, row)]
        return cells if len(cells) > 1 else cells[0] if cells else None

    return [
        [value(batch, column, row) for column in range(len(batch.names))]
        for batch in batches
        for row in range(batch.rows)
    ]


def written(folder, content, name="log.csv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def log_of(folder, content, name="log.csv", **options):
    return Log([written(folder, content, name)], **{"anchors": ["click"], **options})


def read(log, names=None, **options):
    return rows_of(log.batches(names or log.names, **options))


def places(log):
    batches = log.batches(log.names)
    return [b.locate(b.first_row + row).rpartition("/")[2] for b in batches for row in range(b.rows)]
