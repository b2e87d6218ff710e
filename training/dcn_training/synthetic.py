"""A synthetic log of ad impressions whose true click probabilities are known.

There is one world: a seed only picks which impressions are drawn from it. As `day` advances, its effects
drift and some users and ads give way to new ones.
"""

import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dcn.compiled import Doubles, Integers
from dcn.errors import SettingsError

LABEL, TRUTH, SEPARATOR = "click", "true_probability", "|"
CONTEXT = ("user_id", "age", "country", "device", "site", "holiday")  # the same for every ad on a page
CROSSES = (("country", "holiday"), ("device", "tags"), ("age", "price"), ("site", "device", "holiday"))

COUNTRIES = ("US", "IN", "BR", "GB", "DE", "JP", "FR", "MX", "CA", "ES", "KR", "AU")
DEVICES = ("phone", "desktop", "tablet")
SITES = ("news", "video", "social", "search", "weather", "recipes", "forum", "maps")
TAGS = ("food", "holiday", "travel", "fashion", "games", "sport", "music", "home", "cars", "books")

_FIRST_AD = 1001
_LIFETIME = 100  # days for which a user or an ad lasts
_TURN = 0.02  # radians a day by which every effect turns towards an unrelated one


def click_log(
    rows: int, *, seed: int = 0, click_rate: float = 0.1, day: int = 0, users: int = 2000, ads: int = 800
) -> Any:
    """An Arrow table of ten features, `click` and `true_probability`. `click_rate` is that of day 0."""
    if not 0 < click_rate < 1 or min(users, ads) < 1 or min(rows, seed, day) < 0:
        raise SettingsError(
            "a synthetic log needs a click rate between 0 and 1, and counts that are positive"
        )
    random = np.random.default_rng([seed, day])
    columns, logits = _impressions(rows, random, day, users, ads)
    truth = _sigmoid(logits + _intercept(click_rate, users, ads))
    return pa.table({**columns, LABEL: (random.random(rows) < truth).astype(np.int8), TRUTH: truth})


def write_log(
    path: Path,
    rows: int,
    *,
    seed: int = 0,
    click_rate: float = 0.1,
    day: int = 0,
    users: int = 2000,
    ads: int = 800,
) -> Path:
    """Save `click_log` as Parquet or CSV, by the name's ending."""
    return write_table(path, click_log(rows, seed=seed, click_rate=click_rate, day=day, users=users, ads=ads))


def write_table(path: Path, log: Any) -> Path:
    """Save rows of `click_log` without the true probabilities. In CSV, tags are joined with `|`."""
    log = log.select([name for name in log.column_names if name != TRUTH])
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(log, path)
        return path
    for at, field in enumerate(log.schema):
        if pa.types.is_list(field.type):
            log = log.set_column(at, field.name, pc.binary_join(log[at], SEPARATOR))
    with pa.output_stream(path) as stream:  # compresses if the name ends in .gz
        pyarrow.csv.write_csv(log, stream)
    return path


def _impressions(
    rows: int, random: np.random.Generator, day: int, users: int, ads: int
) -> tuple[dict[str, Any], Doubles]:
    """The feature columns, and each row's logit before the intercept."""

    def effect(name: str, keys: Integers) -> Doubles:
        """A standard normal number for each key, which changes a little from day to day."""
        distinct = np.arange(keys.max(initial=0) + 1)
        looked_up = len(distinct) < len(keys)
        angle = 2 * np.pi * _trait(name, distinct if looked_up else keys) + _TURN * day
        radius = np.sqrt(-2 * np.log(_trait(name + " size", distinct if looked_up else keys)))
        effects: Doubles = radius * np.cos(angle)
        return effects[keys] if looked_up else effects

    user, ad = _live_ids("user", random, rows, users, day), _live_ids("ad", random, rows, ads, day)
    country = _long_tail(_trait("home", user), len(COUNTRIES), 2)
    age = 18 + (_trait("age", user) ** 1.5 * 55).astype(np.int64)
    device = _long_tail(random.random(rows), len(DEVICES), 1)
    site = _long_tail(random.random(rows), len(SITES), 4)
    holiday = random.random(rows) < 0.3
    position = 1 + _long_tail(random.random(rows), 8, 3)
    price = np.round(np.exp(4.5 * _trait("list price", ad) + 0.2 * random.standard_normal(rows) - 0.5), 2)
    no_age, no_price = _trait("no age", user) < 0.1, random.random(rows) < 0.03

    # An ad has up to three different tags, and one ad in twenty has none.
    tag_count = np.searchsorted([0.05, 0.4, 0.8], _trait("tag count", ad))
    first_tag, stride = (_trait("first tag", ad) * len(TAGS)).astype(np.int64), 1 + ad % 4
    tags = (first_tag[:, None] + stride[:, None] * np.arange(3)) % len(TAGS)
    has_tag = np.arange(3) < tag_count[:, None]
    tag_effects = effect("device x tag", (tags * len(DEVICES) + device[:, None]).ravel()).reshape(rows, 3)

    # A missing value has no effect, so the true probability depends on nothing that the log hides.
    season = np.where(holiday, 0.7, -0.3)
    older, dearer = np.where(no_age, 0, (age - 40) / 16), np.where(no_price, 0, (np.log(price) - 1.75) / 1.3)
    logits = (
        0.35 * effect("user", user)
        + 0.45 * effect("ad", ad)
        + 0.2 * effect("country", country)
        + 0.2 * effect("site", site)
        - 0.5 * np.log(position)
        - 0.2 * dearer
        + 1.1 * effect("country x holiday", country) * season
        + 0.6 * (tag_effects * has_tag).sum(axis=1) / np.maximum(tag_count, 1)
        + 0.35 * older * dearer
        + 0.9 * effect("site x device x holiday", site * len(DEVICES) + device) * season
    )
    offsets = pa.array(np.r_[0, np.cumsum(tag_count)], pa.int32())
    return {
        "user_id": pc.binary_join_element_wise("u", pa.array(user).cast(pa.string()), ""),
        "age": pa.array(age, mask=no_age),
        "country": pa.array(COUNTRIES).take(country),
        "device": pa.array(DEVICES).take(device),
        "site": pa.array(SITES).take(site),
        "holiday": holiday,
        "ad_id": _FIRST_AD + ad,
        "position": position,
        "price": pa.array(price, mask=no_price),
        "tags": pa.ListArray.from_arrays(offsets, pa.array(TAGS).take(tags[has_tag])),
    }, logits


def _trait(name: str, keys: Integers) -> Doubles:
    """A number strictly between 0 and 1 for each key, which looks random and never changes."""
    mixed = keys.astype(np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
    for _ in range(3):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return ((mixed >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


def _long_tail(uniform: Doubles, count: int, head: int) -> Integers:
    """Ranks below `count`, where rank `r` is about as likely as `1 / (r + head)`."""
    return np.minimum(head * ((1 + count / head) ** uniform - 1), count - 1).astype(np.int64)


def _live_ids(name: str, random: np.random.Generator, rows: int, count: int, day: int) -> Integers:
    """Each rank of popularity passes to a new id once in a lifetime."""
    ranks = _long_tail(random.random(rows), count, 20)
    ids: Integers = ranks + count * (day / _LIFETIME + _trait(name + " life", ranks)).astype(np.int64)
    return ids


def _sigmoid(logits: Doubles) -> Doubles:
    shares: Doubles = 1 / (1 + np.exp(-logits))
    return shares


@cache
def _intercept(click_rate: float, users: int, ads: int) -> float:
    logits = _impressions(50_000, np.random.default_rng(2**32), 0, users, ads)[1]
    intercept = 0.0
    for _ in range(20):  # the mean's log odds follow the intercept almost one for one
        rate = _sigmoid(logits + intercept).mean()
        intercept += float(np.log(click_rate / (1 - click_rate) * (1 - rate) / rate))
    return intercept
