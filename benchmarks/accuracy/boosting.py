"""CatBoost with its defaults, on the raw columns, keeping the number of trees that is best on `valid`."""

from catboost import CatBoostClassifier, Pool

from benchmarks.accuracy.search import Fit, Task, compete


def pool(task: Task, split: str) -> Pool:
    dataset, frame = task.dataset, task.frames[split]
    inputs = frame.drop(columns=[dataset.label, *dataset.lists])
    for name in dataset.lists:  # CatBoost has no lists, so each value becomes a flag
        values = frame[name].explode()
        for value in task.frames["train"][name].explode().dropna().unique():
            inputs[f"{name}_{value}"] = inputs.index.isin(values.index[values == value]).astype(int)
    inputs = inputs.astype(dict.fromkeys(dataset.categorical, object))
    return Pool(inputs, frame[dataset.label], cat_features=list(dataset.categorical), thread_count=1)


def fit(task: Task, settings: dict, seed: int) -> Fit:
    model = CatBoostClassifier(random_seed=seed, thread_count=1, allow_writing_files=False, verbose=200)
    valid = pool(task, "valid")
    model.fit(pool(task, "train"), eval_set=valid)
    test = model.predict_proba(pool(task, "test"))
    return Fit(valid=model.predict_proba(valid), test=test, rounds=model.tree_count_)


if __name__ == "__main__":
    compete(fit, lambda task: {})
