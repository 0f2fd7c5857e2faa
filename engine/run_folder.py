"""The run folder: one recipe, one live job, and the checkpoint to carry on from."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from math import isnan
from pathlib import Path

from .checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from .config import PORTABLE_KEYS, Config, differences, load_config
from .errors import RunError
from .feed import Feed
from .files import replacing
from .fingerprint import validate_same_data
from .journal import METRICS
from .recipes import dump_recipe
from .section import validate
from .state import Validated

BEST, LAST, CONFIG = "best.pt", "last.pt", "config.yaml"
FOUND, TRACE = "found.yaml", "trace.json"
_HEADER = "# The resolved recipe of this run. Headrace rewrites this file.\n"


class FolderInUse(RunError):
    pass


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """A POSIX lock ends with its process and is not inherited, so a killed job leaves none."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise FolderInUse(f"run.dir: another job is running in {folder}") from None
        yield


def find_resume_point(config: Config, feed: Feed) -> Checkpoint | None:
    """The folder's newest checkpoint, if it has one. A folder of another run is refused.

    Its added key `best` is the validation whose weights best.pt holds, if any.
    """
    folder = Path(config.run.dir)
    found = {
        name: read_checkpoint(folder / name) for name in (LAST, BEST) if (folder / name).exists()
    }
    _refuse_other_work(folder, config, has_checkpoint=bool(found))
    if not found:
        return None
    newest = max(found, key=lambda name: (found[name]["step"], len(found[name]["history"])))
    saved = found[newest]
    _refuse_changes(validate(Config, saved["config"]), config)
    histories = [checkpoint["history"] for checkpoint in found.values()]
    # Compared as text, because a score may be NaN.
    if any(repr(entries[0]) != repr(entries[-1]) for entries in zip(*histories, strict=False)):
        raise RunError(f"{folder / BEST} and {LAST} are from different runs; remove one of them")
    if (saved["samples"], saved["num_classes"], saved["classes"]) != (feed.samples, *feed.labels):
        raise RunError(
            f"data.train: {config.data.train} has other samples or classes than the run in "
            f"{folder}, which had {saved['samples']} samples of {saved['num_classes']} classes"
        )
    validate_same_data(
        saved.get("fingerprint"),
        feed.fingerprint,
        f"data.train: {config.data.train}",
        f"To fine-tune on it, choose another run.dir and set model.pretrained={folder / newest}",
    )
    if saved["step"] > feed.clock.total_steps:
        raise RunError(
            f"train.epochs: the run in {folder} is at step {saved['step']}, "
            f"past the {feed.clock.total_steps} that are asked for"
        )
    if newest == BEST:  # It is written first, so a kill between the two leaves last.pt behind.
        write_checkpoint(saved, folder / LAST)
    best = _get_validation(found[BEST]) if BEST in found else None
    if (latest := _get_validation(saved)) and is_improvement(latest, best) and newest != BEST:
        best = latest  # best.pt was deleted, or replaced by an older one.
        write_checkpoint(saved, folder / BEST)
    return saved | {"best": best}


def is_improvement(validation: Validated, best: Validated | None) -> bool:
    return best is None or isnan(best["score"]) or validation["score"] > best["score"]


def _get_validation(checkpoint: Checkpoint) -> Validated | None:
    """Return the validation of the checkpoint's weights, unless it was saved between two."""
    return checkpoint["history"][-1] if checkpoint["scored"] else None


def write_config(config: Config) -> None:
    with replacing(Path(config.run.dir, CONFIG)) as partial:
        partial.write_text(_HEADER + dump_recipe(config.model_dump(mode="json")), encoding="utf-8")


def _refuse_other_work(folder: Path, config: Config, has_checkpoint: bool) -> None:
    """The folder may hold the user's own files, or a run that has not yet saved a checkpoint."""
    recipe, metrics = folder / CONFIG, folder / METRICS
    lines = metrics.read_bytes().splitlines() if metrics.exists() else []
    has_results = any(b'"evaluated"' not in line for line in lines)
    if recipe.exists() and recipe.read_bytes().startswith(_HEADER.encode()):
        # A start that failed before any result may be corrected and run again.
        if has_results and not has_checkpoint:
            _refuse_changes(load_config(str(recipe)), config)
        return
    outputs = [recipe]
    if not has_checkpoint:
        outputs += [folder / FOUND, folder / TRACE, *[metrics] * has_results]
    for path in filter(Path.exists, outputs):
        raise RunError(f"run.dir: training would overwrite {path}; choose another folder")


def _refuse_changes(old: Config, new: Config) -> None:
    changes = [
        f"{key} was {was}, and is now {now}"
        for key, (was, now) in differences(old, new).items()
        if key not in PORTABLE_KEYS
    ]
    if changes:
        raise RunError(
            f"{new.run.dir} holds a run of another recipe: {'; '.join(changes)}. "
            "Choose another run.dir, or delete this one"
        )
