"""`report.html` stands alone, has every part, and shows any name as text."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

from dcn.encoder import Encoded
from dcn.features import Feature
from dcn.manifest import Label, Manifest
from dcn_training.insights import Sample
from dcn_training.report import write_report

PARTS = ["Learning curves", "Reliability", "ROC", "Feature importance", "Strongest pairs", "Features"]
HOSTILE = '"></title></svg><script>alert(1)</script><img src=x>&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)

    def check_stands_alone(self):
        assert not self.tags & {"script", "img", "link", "iframe", "object", "a"}
        assert not [name for name, _ in self.attributes if re.search("^on|src|href", name)]
        assert not [value for _, value in self.attributes if re.search(r"\b(nan|inf)\b", value)]
        assert not re.search(r"url\(|@import", "".join(self.texts))


@pytest.mark.parametrize("fixture", ["rich_model", "classes_model"])
def test_a_trained_version_has_a_small_report_with_every_part(fixture, request):
    path = request.getfixturevalue(fixture) / "1" / "report.html"
    page = Page(path)
    page.check_stands_alone()
    assert set(PARTS) | set(Manifest.read(path.parent).names) <= set(page.texts)
    assert path.stat().st_size < 100_000


@pytest.mark.parametrize("labels", [[0, 1, 2] * 20, [1] * 5, [0], []])
def test_names_stay_text_and_scant_rows_do_no_harm(demo_model, tmp_path, labels):
    before = Manifest.read(demo_model / "1")
    manifest = before.model_copy(
        update={
            "label": Label(name=HOSTILE, task="multiclass", classes=(HOSTILE, "b", "c")),
            "features": (Feature(name=HOSTILE, kind="numeric"), Feature(name="other", kind="numeric")),
            "fixed": (),
            "metrics": {"logloss": before.metrics["logloss"] + 0.25},
            "settings": {"data": {"label": HOSTILE}},
            "history": before.history.model_copy(update={"leaks": (HOSTILE,), "notes": (HOSTILE,)}),
        }
    )

    def score(encoded):
        odds = np.exp(encoded.numbers @ np.array([[1, 0, -1], [0, 1, 0]]))
        return odds / odds.sum(axis=1, keepdims=True)

    numbers = np.random.default_rng(0).standard_normal((len(labels), 2), np.float32)
    encoded = Encoded(np.empty((len(labels), 0), np.int32), numbers, [])
    sample = Sample(encoded, np.array(labels, int), None, score(encoded))
    write_report(tmp_path / "report.html", manifest, before, sample, score)
    page = Page(tmp_path / "report.html")
    page.check_stands_alone()
    assert {HOSTILE, f"Likely leak: {HOSTILE}", "+0.2500, worse", "Feature country"} <= set(page.texts)
