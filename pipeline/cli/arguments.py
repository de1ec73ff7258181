"""The commands and their arguments."""

import argparse


def make_parser() -> argparse.ArgumentParser:
    """The parser of the whole command line."""
    parser = argparse.ArgumentParser(
        prog="oneshape", description="Tightly packed training batches of exactly one shape."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    def on_a_split(name: str, summary: str) -> argparse.ArgumentParser:
        added = command(name, summary)
        added.add_argument("config", help="a YAML configuration")
        added.add_argument("--split", default="train", help="train (the default), validation or validation/NAME")
        return added

    demo = command("demo", "pack some text and train a small model on it, with no download")
    demo.add_argument("--collator", metavar="NAME", help="pack made-up examples of this family instead")

    prepare = command("prepare", "encode the sources and plan their rows, ahead of training")
    prepare.add_argument("config", help="a YAML configuration")
    where = prepare.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="processes to use (default: one for each core)")
    where.add_argument("--ray", metavar="ADDRESS", help="encode on this Ray cluster")
    prepare.add_argument(
        "--passes", type=int, metavar="N", help="for a large store in a bucket, the passes to copy in training order"
    )
    prepare.add_argument(
        "--pin", metavar="FILE", help="also write a configuration that names the stores, not the inputs"
    )

    cache = command("cache", "list stores and plans, and remove those that some configurations do not use")
    cache.add_argument(
        "configs", nargs="*", metavar="CONFIG", help="YAML configurations, whose stores and plans are used"
    )
    cache.add_argument("--folder", help="the cache, or its URL (default: that of the configurations, or .oneshape)")
    cache.add_argument(
        "--prune", nargs="*", metavar="STORE", help="remove what is unused and these stores, after asking"
    )
    cache.add_argument("--yes", action="store_true", help="do not ask")

    inspect = on_a_split("inspect", "show shapes, steps, fill and losses, and compare other budgets")
    inspect.add_argument("--json", action="store_true", help="print JSON, for scripts")
    inspect.add_argument("--devices", type=int, metavar="N", help="count attention tiles on so many (default: up to 8)")
    inspect.add_argument("--html", metavar="FILE", help="also write a page with the lengths, rows and decoded text")
    inspect.add_argument(
        "--compare",
        metavar="BUDGET=N,N",
        action="append",
        help="the budgets to compare, as tokens=1024,4096; may be repeated (default: halves and doubles of each)",
    )

    show = on_a_split("show", "decode one batch, or find the steps in which a record appears")
    which = show.add_mutually_exclusive_group()
    which.add_argument(
        "--step", type=int, metavar="N", help="the batch of this step, counted from 0 at the start of the run"
    )
    which.add_argument("--record", metavar="FILE:N", help="the steps in which line or record N of a file appears")
    show.add_argument("--position", metavar="FILE", help="go on from a position saved as JSON; alone, the next batch")
    show.add_argument("--rows", type=int, nargs="+", metavar="N", help="only these rows of the batch")
    show.add_argument("--names", metavar="FILE", help="append the examples' names to a .jsonl file, for `exclude`")
    show.add_argument("--full", action="store_true", help="do not shorten long texts")

    contamination = command("contamination", "list the examples that share words with a benchmark of `decontaminate`")
    contamination.add_argument("config", help="a YAML configuration")

    verify = on_a_split("verify", "check the store, the shape, coverage, the hosts' shards and resume")
    verify.add_argument("--hosts", type=int, metavar="N", help="default: up to 4, whatever divides the batch")
    verify.add_argument("--steps", type=int, metavar="N", default=64, help="how many batches to fill (default: 64)")

    export = on_a_split("export", "write the packed rows as ArrayRecord of tf.Example")
    export.add_argument("folder", help="where to write the files")

    maxtext = command("maxtext", "train MaxText on a configuration's batches")
    trainers = ("pre_train", "sft", "dpo", "distill")
    maxtext.add_argument("--trainer", choices=trainers, default=trainers[0], help="which of its programs to run")
    maxtext.add_argument("config", help="a YAML configuration")
    maxtext.add_argument("settings", nargs=argparse.REMAINDER, help="MaxText's own arguments, as steps=1000")
    return parser
