"""The one network that every side trains."""

WIDTH = 16
CROSS_LAYERS = 3
DEEP = [400, 400, 400]
DROPOUT = 0.0
BATCH_SIZE = 4096
THREADS = 2


def dcn_settings(*, epochs: int = 1, arithmetic: str = "auto") -> dict:
    return {
        "features": {"min_count": 1, "numeric": "scalar"},
        "model": {
            "cross": "vector",
            "cross_layers": CROSS_LAYERS,
            "deep": DEEP,
            "embedding_dim": WIDTH,
            "dropout": DROPOUT,
            "batch_norm": True,  # torch-rechub always has it
        },
        "training": {
            "epochs": epochs,
            "patience": epochs,
            "batch_size": BATCH_SIZE,
            "arithmetic": arithmetic,
            "threads": THREADS,
        },
    }
