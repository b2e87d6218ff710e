"""Training small models quickly."""

from dcn_training import Settings, train

SMALL = {
    "data": {"label": "click"},
    "model": {"deep": [16, 8], "embedding_dim": 4},
    "training": {"epochs": 2, "batch_size": 128, "threads": 1, "learning_rate": 0.01},
}


def small_settings(**tables):
    names = SMALL.keys() | tables.keys()
    return Settings.parse({name: SMALL.get(name, {}) | tables.get(name, {}) for name in names})


def fit(files, out, *, valid=(), warm_start=False, stage=False, **tables):
    settings = small_settings(**tables)
    return train(files, out=out, valid=valid, settings=settings, warm_start=warm_start, stage=stage)
