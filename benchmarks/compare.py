"""Times a recipe's training loader beside its peers, on the same samples."""

import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from headrace.engine.config import Config
from headrace.engine.data import Labels
from headrace.engine.dense import LOADER_OF_CROP
from headrace.engine.distributed import World, choose_device
from headrace.engine.errors import RunError
from headrace.pipelines.loader import Loader
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.packs.reader import Pack
from headrace.pipelines.resources import usable_cores
from headrace.pipelines.sources.base import ImageSource, Source
from headrace.pipelines.sources.files import Files
from headrace.pipelines.sources.opening import open_images
from headrace.pipelines.video.files import VideoFiles
from headrace.pipelines.video.opening import open_videos

from . import image_peers, video_peers
from .affinity import restrict_cores, select_cpus
from .machine import hardware, versions
from .timing import Contender, consume, endless, interleaved_rates
from .work import PEER_ERRORS, Batches, Peer, Unavailable, Work, summarize_error

OURS = "headrace"


def compare(
    config: Config,
    peers: Sequence[str] | None = None,
    originals: str | None = None,
    samples: int = 5000,
    rounds: int = 5,
    seconds: float = 2,
    cache: bool = False,
    core_count: int | None = None,
) -> dict[str, Any]:
    """Peers read `originals`, the files that a pack was made from, or else copies out of it.

    `core_count` restricts Headrace's loader only.
    """
    if min(samples, rounds, seconds) <= 0:
        raise RunError("--samples, --rounds and --seconds must be positive")
    if core_count is not None and core_count < 1:
        raise RunError(f"--cores must be positive, not {core_count}")
    with restrict_cores(core_count):  # The default of data.workers follows the affinity mask.
        loader = _our_loader(config, samples, cache)
    with loader, tempfile.TemporaryDirectory() as scratch:
        chosen = choose_peers(known_peers(config), peers)
        ours = Contender(endless(loader), loader.workers, core_count=core_count)
        contenders: dict[str, Batches] = {OURS: ours}
        shape, cached = next(ours).shape, loader.caches
        if cached:
            consume(ours, len(loader))
        unavailable, peer_workers = {}, count_peer_workers(loader, core_count)
        if chosen:
            work = peers_work(config, loader, originals, Path(scratch), peer_workers)
        for name, peer in chosen.items():
            try:
                contenders[name] = _start(peer, work, shape)
            except PEER_ERRORS as error:
                unavailable[name] = summarize_error(error)
        rates = interleaved_rates(contenders, peer_workers, rounds, seconds)

    return {
        "source": str(config.data.train),
        "samples": loader.samples,
        "batch_shape": list(shape),
        "workers": loader.workers,
        "cpus": select_cpus(core_count) if core_count else None,
        "peer_workers": peer_workers,
        "backend": loader.backend,
        "cached": cached,
        "results": summarize_rates(rates),
        "tuning": {
            name: contender.tuning
            for name, contender in contenders.items()
            if isinstance(contender, Contender) and contender.tuning
        },
        "unavailable": unavailable,
        "hardware": hardware(loader.device),
        "versions": versions(),
    }


def count_peer_workers(loader: Loader, core_count: int | None = None) -> int:
    """All cores where Headrace uses only a few by design, and otherwise Headrace's count."""
    return usable_cores() if core_count or loader.backend == "triton" else loader.workers


def summarize_rates(rates: Mapping[str, Sequence[float]]) -> dict[str, dict[str, Any]]:
    medians = {name: statistics.median(values) for name, values in rates.items()}
    return {
        name: {"rate": rate, "rounds": rates[name], "speedup": medians[OURS] / rate}
        for name, rate in medians.items()
    }


def as_table(report: dict[str, Any]) -> str:
    machine, cache = report["hardware"], "no decoded cache"
    if report["cached"] and report["backend"] == "triton":
        cache = "the pack on the device, the peers' images decoded in memory"
    elif report["cached"]:
        cache = "every loader's pictures decoded in memory"
    affinity = f" on {len(report['cpus'])} cores" if report["cpus"] else ""
    lines = [
        f"{report['source']}: {report['samples']:,} samples, warm page cache, {cache}",
        f"uint8 batches of {'×'.join(map(str, report['batch_shape']))}, "
        f"{report['workers']} workers{affinity}, {report['backend']} backend; "
        f"peers have {report['peer_workers']} workers",
        f"{machine['cpu']}, {machine['cores']} cores, {machine['gpu'] or 'no GPU'}",
        "",
        f"{'loader':<14}{'samples/s':>11}{'range':>22}{'speed-up':>11}",
    ]
    for name, result in report["results"].items():
        spread = f"{min(result['rounds']):,.1f}-{max(result['rounds']):,.1f}"
        speedup = "" if name == OURS else f"{result['speedup']:.2f}x"
        lines.append(f"{name:<14}{result['rate']:>11,.1f}{spread:>22}{speedup:>11}".rstrip())
    if "ffcv" in report["results"]:
        lines.append("FFCV re-encodes every image: at the pack's quality if it has one, else 90.")
    lines += [f"{name:<14}not run: {why}" for name, why in report["unavailable"].items()]
    for name, tuning in report["tuning"].items():
        lines += ["", *format_tuning(name, tuning)]
    return "\n".join(lines)


def format_tuning(peer_name: str, tuning: dict[str, Any]) -> list[str]:
    """The chosen settings, then each candidate by its differences from them."""

    def format_settings(settings: dict[str, Any], omitted: dict[str, Any]) -> str:
        return ", ".join(f"{k}={v}" for k, v in settings.items() if omitted.get(k) != v)

    lines = [f"Settings of {peer_name}: {format_settings(tuning['settings'], {})}"]
    for candidate in tuning["candidates"]:
        changes = format_settings(candidate["settings"], tuning["settings"]) or "chosen"
        result = candidate.get("error") or f"{candidate['rate']:,.0f} samples/s"
        lines.append(f"- {changes}: {result}")
    return lines


def _our_loader(config: Config, samples: int, cache: bool) -> Loader:
    world = World(choose_device(config.run.device))

    def open_share(share: float) -> Loader:
        changes = {"cache": cache, "fraction": config.data.fraction * share}
        data = config.data.model_copy(update=changes)
        return data.train_loader(world, Labels(), config.run.seed, normalize=False)

    loader, wanted = open_share(1), max(samples, config.data.batch_size + 1)
    return loader if loader.samples <= wanted else open_share(wanted / loader.samples)


def known_peers(config: Config) -> Mapping[str, Peer]:
    if config.data.crop.kind in LOADER_OF_CROP:
        return {}
    return (video_peers if config.data.video else image_peers).PEERS


def choose_peers(known: Mapping[str, Peer], names: Sequence[str] | None) -> Mapping[str, Peer]:
    if unknown := set(names or ()) - set(known):
        choices = ", ".join([*known, "none"])
        raise RunError(f"--peers: there is no {min(unknown)!r}; choose from {choices}")
    return {name: peer for name, peer in known.items() if names is None or name in names}


def peers_work(
    config: Config, loader: Loader, originals: str | None, scratch: Path, workers: int
) -> Work:
    source, indices = loader.source, loader.subset().tolist()
    stored_as = PackOptions(**source.manifest["options"]) if isinstance(source, Pack) else None
    if originals:
        files = open_videos(originals) if config.data.video else open_images(originals)
        if any(i >= len(files) or files.name(i) != source.name(i) for i in indices):
            raise RunError(f"--originals: {originals} does not list the samples of {source.path}")
        source = files
    if config.data.video and not isinstance(source, VideoFiles):
        raise RunError(
            "the peers read video files: name them with --originals, or add --peers none"
        )
    paths = [_as_file(source, index, scratch) for index in indices]
    labels = source.labels[indices].tolist()
    stored_as = stored_as or PackOptions()
    machine = workers, loader.device
    return Work(paths, labels, config.data, *machine, stored_as, scratch, loader.caches)


def _as_file(source: Source, index: int, scratch: Path) -> str:
    if isinstance(source, Files):
        return source.file(index)
    assert isinstance(source, ImageSource)
    path = scratch / f"{index}.jpg"
    path.write_bytes(source.read(index))
    return str(path)


def _start(peer: Peer, work: Work, shape: Sequence[int]) -> Batches:
    batches = peer(work)
    first = next(batches)
    if first.shape != shape or first.element_size() != 1:
        raise Unavailable(f"it gives {first.dtype} batches of {list(first.shape)}")
    return batches
