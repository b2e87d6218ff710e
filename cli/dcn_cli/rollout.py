"""`dcn rollout` and `dcn prune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dcn.errors import ModelError, SettingsError

if TYPE_CHECKING:
    from dcn.rollout import Rollout

Model = Annotated[Path, typer.Argument(help="A model's folder.")]


def rollout(
    model: Model,
    promote: Annotated[int | None, typer.Option(min=1, help="Let a held-back version go live.")] = None,
    reject: Annotated[
        int | None, typer.Option(min=1, help="Roll a version back. Later ones go live.")
    ] = None,
    pin: Annotated[int | None, typer.Option(min=1, help="Serve this version, whatever comes later.")] = None,
    unpin: Annotated[bool, typer.Option("--unpin", help="Follow the newest version again.")] = False,
    canary: Annotated[int | None, typer.Option(min=1, help="Give a version part of the traffic.")] = None,
    share: Annotated[float | None, typer.Option(help="The canary's part.", show_default="0.1")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Choose which version serves. Every server of the folder follows. With no flag, show the state."""
    from dcn import store
    from dcn.rollout import Rollout

    _need_versions(model)
    actions = sum(map(bool, (promote, reject, pin, unpin, canary)))
    if actions > 1:
        raise SettingsError("Give one of --promote, --reject, --pin, --unpin and --canary at a time")
    if share is not None and not canary:
        raise SettingsError("--share goes with --canary N")
    if share is not None and not 0 <= share <= 1:
        raise SettingsError(f"--share is between 0 and 1, such as 0.1 for a tenth, not {share:g}")
    if (named := promote or reject or pin or canary) and named not in (present := store.versions(model)):
        raise ModelError(f"{model} has no version {named}. It has {_listed(present)}.")
    if named and not reject:
        store.verify(model / str(named))

    def change(before: Rollout) -> Rollout:
        if canary and canary == before.pinned:
            raise SettingsError(f"Version {canary} is pinned, so it takes all the traffic. Unpin it first.")
        if canary:
            kept = before.share if before.canary == canary else 0.1
            after = before.with_canary(canary, kept if share is None else share)
        else:
            after = (
                before.promote(promote) if promote else before.reject(reject) if reject else before.pin(pin)
            )
        if store.active_version(model, after) is None and store.active_version(model, before) is not None:
            raise ModelError("That would leave no version to serve. Train or promote another first.")
        return after

    state = store.change_rollout(model, change) if actions else Rollout.read(model)
    _show(state, store.active_version(model, state), store.versions(model), promote, as_json)


def _show(
    state: "Rollout", active: int | None, present: list[int], promoted: int | None, as_json: bool
) -> None:
    from dcn_cli import output

    if promoted and promoted != active:
        reason = "is pinned: use --unpin" if state.pinned else f"is newer: reject it, or use --pin {promoted}"
        output.warn(f"Version {promoted} is not live, because version {state.pinned or active} {reason}.")
    if as_json:
        return output.print_json({"active": active, **state.model_dump(), "versions": present})
    print(f"active: {active or 'none'}{' (pinned)' if active and active == state.pinned else ''}")
    if state.pinned and state.pinned != active:
        print(f"pinned: {state.pinned}, which is missing or damaged")
    if state.canary:
        print(f"canary: {state.canary}, with {state.share * 100:g}% of the traffic")
    for name, numbers in (("staged", state.staged), ("rejected", state.rejected)):
        if shown := [number for number in numbers if number in present]:
            print(f"{name}: {_listed(shown)}")


def prune(
    model: Model,
    keep: Annotated[int, typer.Option(min=0, help="How many of the newest versions to keep.")],
) -> None:
    """Delete old versions, but never the active one or one that the rollout needs."""
    from dcn import store

    _need_versions(model)
    print(f"deleted: {_listed(store.prune(model, keep))}")
    print(f"kept: {_listed(store.versions(model))}")


def _need_versions(model: Path) -> None:
    from dcn import store

    if store.is_version(model):
        raise SettingsError(f"{model} is one version. Give the model's folder, which holds the versions.")
    if not store.versions(model):
        raise ModelError(f"{model} has no versions. `dcn train --out` makes one.")


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers)) or "none"
