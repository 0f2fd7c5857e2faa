"""Convert one split to an LMDB pack. Running the command again finishes an interrupted one."""

import argparse

from headrace.tools import cli


def pack(arguments: argparse.Namespace) -> None:
    from headrace.pipelines.packing import pack_source, summarise
    from headrace.pipelines.packs.options import PackOptions

    report = pack_source(
        arguments.source,
        arguments.dest,
        PackOptions(
            arguments.max_side,
            arguments.short_side,
            arguments.quality,
            arguments.codec,
            arguments.crf,
            arguments.modality,
        ),
        workers=arguments.workers,
        overwrite=arguments.overwrite,
        skip_bad=arguments.skip_bad,
    )
    print(summarise(report))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="headrace pack", description=__doc__)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="class folders, a list, or any other kind of source")
    add("dest", metavar="DEST", help="the folder to create")
    add("--max-side", type=int, metavar="N", help="shrink so that the long side is at most N")
    add("--short-side", type=int, metavar="N", help="shrink so that the short side is at most N")
    add("--quality", type=int, metavar="Q", help="re-encode as JPEG of this quality (1-100)")
    add("--codec", choices=("h264", "jpeg"), help="for videos (default: h264; jpeg for frames)")
    add("--crf", type=float, metavar="C", help="h264's quality, 1-51; lower is better (20)")
    add("--modality", choices=("rgb", "flow"), default="rgb", help="what frame folders hold")
    add("--workers", type=int, metavar="N", help="processes (default: the usable cores)")
    add("--skip-bad", action="store_true", help="finish without the files that cannot be read")
    add("--overwrite", action="store_true", help="replace a finished pack at DEST")
    cli.run(parser, pack, argv)


if __name__ == "__main__":
    main()
