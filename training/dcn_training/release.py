"""From a trained model to a version's folder: export, check against PyTorch, measure and describe."""

import tempfile
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from dcn.compiled import Doubles
from dcn.encoder import Encoder
from dcn.errors import ModelError
from dcn.evaluation import metrics_of
from dcn.manifest import GRAPH_FILE, REPORT_FILE, TABLES_FILE, Check, History, Manifest
from dcn.predictor import Predictor, probabilities_of
from dcn.vocabulary import INDEX_FILE
from dcn_training import examples, insights, precision
from dcn_training.cache import Cache
from dcn_training.export import export, fix_features
from dcn_training.learning import Learned
from dcn_training.plan import Plan
from dcn_training.precision import Exported, Scored
from dcn_training.rawrows import take_columns, take_rows
from dcn_training.report import write_report

SAMPLE_ROWS = 16_000  # for int8's scales, and for the report
EXPORT_TOLERANCE = 1e-4
REPLAY_TOLERANCE = {"float32": 1e-4, "int8": 1e-2}  # another CPU may round int8 the other way


class Release:
    """Writes all that serving needs into `folder`, and holds what was measured on it."""

    def __init__(self, plan: Plan, learned: Learned, valid: Cache, folder: Path, scratch: Path) -> None:
        self._plan, self._learned, self._valid, self.folder = plan, learned, valid, folder
        self._model = fix_features(learned.model, plan.settings.data.fixed)
        self._threads = torch.get_num_threads()
        np.save(folder / INDEX_FILE, self._model.schema.index)
        export(self._model, folder)
        self._exported = Exported(folder, self._model, self._threads)
        self._scored = self._exported.score(valid)
        self.manifest = self._describe("float32", ())
        self._check_against_pytorch()
        if plan.settings.export.precision != "float32":
            objection = self._try_int8(Path(tempfile.mkdtemp(dir=scratch)))
            notes = (f"Exported as float32: {objection}.",) if objection else ()
            self.manifest = self._describe("float32" if objection else "int8", notes)

    def _predictor(self) -> Predictor:
        return Predictor(self.folder, self.manifest, self._threads)

    def _check_against_pytorch(self) -> None:
        """Raw rows through the served path must get the scores that PyTorch gives them."""
        batch, schema = self._learned.rows.raw.batches[0], self._model.schema
        batch = take_columns(take_rows(batch, np.arange(min(batch.rows, 1000))), self.manifest.names)
        encoded = Encoder(schema.features, schema.index).encode(batch)
        expected = precision.flat(probabilities_of(self._model.logits(encoded)))
        gap = float(np.abs(self._predictor().score([batch]).probabilities - expected).max())
        if not gap <= EXPORT_TOLERANCE:
            raise ModelError(f"the exported model differs from PyTorch by {gap:.2g}, so it was not published")

    def _try_int8(self, trial: Path) -> str | None:
        """Replace the float32 graph, or say why not."""
        settings = self._plan.settings
        by_choice = settings.export.precision == "int8"
        if not settings.model.deep:
            return "int8 is for the deep network, and there is none"
        judges = self._valid if self._valid.rows >= precision.FEWEST_ROWS else self._learned.rows.train
        if judges.rows < precision.FEWEST_ROWS and not by_choice:
            return f"judging int8 takes {precision.FEWEST_ROWS:,} rows"
        export(self._model, trial, self._learned.rows.train.sample(SAMPLE_ROWS).encoded)
        exported = Exported(trial, self._model, self._threads)
        if exported.depends_on_neighbours(self._valid):
            return "in int8 this network's scores would depend on the size of the request"
        scored = exported.score(self._valid)
        if not by_choice:
            own = judges is self._valid
            pair = (self._scored, scored) if own else (self._exported.score(judges), exported.score(judges))
            if objection := precision.objection_to_int8(*pair):
                return objection
        for name in (GRAPH_FILE, TABLES_FILE):
            (trial / name).replace(self.folder / name)
        self._exported, self._scored = exported, scored
        return None

    @cached_property
    def _sample(self) -> insights.Sample:
        """Drawn when first needed, and so scored by the graph that was chosen."""
        block = self._valid.sample(SAMPLE_ROWS)
        return insights.Sample(
            block.encoded, block.labels, block.weights, self._exported.probabilities(block.encoded)
        )

    def _describe(self, chosen: Literal["float32", "int8"], notes: tuple[str, ...]) -> Manifest:
        plan, learned, schema, scored = self._plan, self._learned, self._model.schema, self._scored
        features = tuple(
            feature.model_copy(update={"rates": rates})
            for feature, rates in zip(schema.features, learned.rows.rates, strict=True)
        )
        served = tuple(feature for feature in features if feature.name not in plan.settings.data.fixed)
        widths = {table.width for table in self._model.tables}
        return Manifest(
            created=datetime.now(UTC),
            label=schema.label,
            features=served,
            fixed=features[len(served) :],
            accepted=plan.accepted,
            reading=plan.reading,
            settings=plan.settings.model_dump(mode="json"),
            precision=chosen,
            fills=tuple(self._model.network.fill.tolist()),
            table_width=widths.pop() if len(widths) == 1 else None,
            metrics=metrics_of(scored.labels, scored.probabilities, scored.weights),
            history=History(
                rows=learned.train_rows,
                class_shares=tuple(learned.rows.class_shares),
                mean_scores=_class_means(scored),
                epochs=tuple(learned.epochs),
                notes=notes,
            ),
            example=examples.example_request(schema, served),
        )

    def raw_scores(self) -> Doubles:
        batches = (take_columns(batch, self.manifest.names) for batch in self._learned.rows.raw.batches)
        return self._predictor().score(batches).probabilities

    def leaks(self) -> dict[str, float]:
        return insights.likely_leaks(self._model.schema.features, self._sample)

    def checks(self) -> tuple[Check, ...]:
        predictor, tolerance = self._predictor(), REPLAY_TOLERANCE[self.manifest.precision]
        rows = examples.instances(self._model.schema, len(self.manifest.features), 5)
        return tuple(
            Check(instances=request, scores=predictor.predict(request).tolist(), tolerance=tolerance)
            for request in ([*rows, {}], rows[:1])
        )

    def write_report(self, folder: Path, manifest: Manifest) -> None:
        previous = self._plan.active.manifest if self._plan.active else None
        write_report(folder / REPORT_FILE, manifest, previous, self._sample, self._exported.probabilities)


def _class_means(scored: Scored) -> tuple[float, ...]:
    means = scored.means().tolist()
    return (1 - means[0], means[0]) if len(means) == 1 else tuple(means)
