"""scikit-learn's logistic regression on one-hot ids and buckets, beside the scaled numbers."""

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks.accuracy.encoding import Encoded, encode
from benchmarks.accuracy.search import Fit, Task, compete


def space(task: Task) -> dict[str, list]:
    if not task.dataset.binary:
        return {"C": [1, 0.1], "min_count": [1], "buckets": [32, 100]}
    has_numbers = bool(task.dataset.numeric(task.frames["train"]))
    return {
        "C": [0.1, 0.01, 0.03, 0.3, 1, 3],
        "min_count": [2, 1, 10],
        "buckets": [32, 10, 100] if has_numbers else [0],
    }


def one_hot(split: Encoded, sizes: dict[str, int]) -> sparse.csr_array:
    count = len(split.labels)
    blocks = [sparse.coo_array(values[:, None].astype(float)) for values in split.numbers.values()]
    for name, ids in split.ids.items():
        rows = np.arange(count).repeat(ids.size // count)
        ones = np.ones(count) if ids.ndim == 1 else (ids.ravel() > 0).astype(float)
        blocks.append(sparse.coo_array((ones, (rows, ids.ravel())), shape=(count, sizes[name])))
    return sparse.hstack(blocks, format="csr")


def fit(task: Task, settings: dict, seed: int) -> Fit:
    splits, sizes = encode(
        task.dataset, task.frames, min_count=settings["min_count"], buckets=settings["buckets"]
    )
    inputs = {name: one_hot(split, sizes) for name, split in splits.items()}
    model = LogisticRegression(C=settings["C"], solver="newton-cg", tol=1e-5, max_iter=100, random_state=seed)
    model.fit(inputs["train"], splits["train"].labels)
    valid, test = model.predict_proba(inputs["valid"]), model.predict_proba(inputs["test"])
    return Fit(valid=valid, test=test, rounds=int(model.n_iter_.max()))


if __name__ == "__main__":
    with threadpool_limits(1):
        compete(fit, space)
