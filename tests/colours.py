"""A tiny synthetic world whose true click probabilities are known."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dcn import Predictor

RATES = {"red": 0.05, "green": 0.2, "blue": 0.5}
COLOURS = [{"colour": colour, "size": 0.5} for colour in RATES]


def colour_log(rows, seed=0):
    """Columns as arrays: `colour` sets the click rate, and `size` is noise."""
    random = np.random.default_rng(seed)
    which = random.integers(0, 3, rows)
    clicks = random.random(rows) < np.array(list(RATES.values()))[which]
    return {"colour": np.array(list(RATES))[which], "size": random.random(rows), "click": clicks.astype(int)}


def colour_rates(model, colours=RATES):
    """Each colour's score, averaged over the noise."""
    predictor, sizes = Predictor.load(model), np.linspace(0, 1, 50).tolist()
    return [predictor.predict({"size": sizes}, {"colour": colour}).mean() for colour in colours]


def save(path, columns, rows=slice(None)):
    pq.write_table(pa.table({name: np.asarray(column)[rows] for name, column in columns.items()}), path)
    return path
