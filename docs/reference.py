"""Writes keys.md and api.md from the code's signatures and docstrings: `python docs/reference.py`."""

import argparse
import dataclasses
import importlib
import inspect
import re
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import oneshape
from oneshape import config
from oneshape.cli.arguments import make_parser
from oneshape.collators.objectives.fim import FimOptions
from oneshape.collators.objectives.spans import SpanOptions
from oneshape.collators.registry import family
from oneshape.config.media import ProcessorOptions
from oneshape.config.steering import SkipConfig
from oneshape.config.tokenizer import TokenizerOptions
from oneshape.planning.pack import Packing
from oneshape.rollouts import Rollouts
from oneshape.schedule.report import Draw, Report, SourceReport, StageReport
from oneshape.tools import inspection, showing, verification

MODULES = ["", ".sharding.jax", ".sharding.xla", ".adapters.maxtext", ".adapters.tunix", ".tools", ".testing"]
MODULES += [".collators", ".collators.parts", ".encoders"]
KEYS = {
    "Top level": config.Config,
    "A source": config.SourceConfig,
    "`tokenizer`": TokenizerOptions,
    "`processor`": ProcessorOptions,
    "`validation`": config.ValidationConfig,
    "`mix`": config.MixConfig,
    "A stage": config.StageConfig,
    "A skip": SkipConfig,
}
OBJECTIVES = {"`fim`": FimOptions, "`span_corruption`": SpanOptions}
RESULTS = [Packing, Rollouts, Report, SourceReport, StageReport, Draw, inspection.Inspection]
RESULTS += [inspection.Alternative, showing.ShownBatch, showing.Appearance, showing.Segment, showing.Stretch]
RESULTS += [verification.Verification, verification.Check]
"""Users get these from functions, and never make them."""
COMMON = ("example_fields", "token_fields", "loss_weights", "pad_id", "pixel_dtype", "image_mean", "image_std")
# These override the methods of the Trainer or of Grain, or serve the core alone.
HIDDEN = {"evaluation_loop", "get_batch_samples", "loss_is_scaled_for_ga", "training_step", "save_model"}
HIDDEN |= {"get_eval_dataloader", "get_resumed_dataloader", "get_train_dataloader"}
HIDDEN |= {"admit", "convert_batch", "divide", "piece", "measure", "from_processor", "with_vocabulary", "media_layout"}
HIDDEN |= {"completed", "encode", "of", "columnar", "labelled", "with_media", "several_tokenizers"}
OF_PARTS = {
    "Composite": ["markers", "parts", "to_upstream", "tokens"],
    "Media": ["features", "stride", "take"],
    "Pairs": ["side", "to_upstream"],
    "Part": ["budget", "convert", "places", "row_spec", "select", "size", "to_upstream", "write"],
}
"""Of the parts, the constructors are public, and these members, which a subclass provides or calls."""
_NOTE = "<!-- docs/reference.py writes this page from the docstrings. Edit those, and run it. -->"


def parsed(thing: Any) -> tuple[list[str], dict[str, dict[str, str]]]:
    """The paragraphs of a docstring, and the entries of its sections, such as `Args`."""
    own = vars(thing).get("__doc__") if inspect.isclass(thing) else inspect.getdoc(thing)
    prose, *rest = re.split(r"(?m)^(Args|Attributes|Arrays):\n", inspect.cleandoc(own or ""))
    sections = {
        name: {
            key: " ".join(text.split()) for key, text in re.findall(r"(?m)^    (\S[^:\n]*): (.*(?:\n {8}.*)*)", body)
        }
        for name, body in zip(rest[::2], rest[1::2], strict=True)
    }
    # What does not end as a sentence is a diagram or code.
    return [
        each if each.endswith((".", ":")) and "   " not in each else f"```text\n{inspect.cleandoc(chr(10) + each)}\n```"
        for each in prose.strip().split("\n\n")
        if each
    ], sections


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """One paragraph, or none if there is no row."""
    lines = [f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |" for row in rows]
    return ["\n".join([f"| {' | '.join(heads)} |", "|" + "---|" * len(heads), *lines])] if lines else []


def described(thing: Any) -> list[str]:
    """A whole docstring."""
    prose, sections = parsed(thing)
    for name, entries in sections.items():
        head = {"Args": "Argument", "Attributes": "Attribute", "Arrays": "Array"}[name]
        prose += table([head, "Meaning"], ([f"`{key}`", text] for key, text in entries.items()))
    return prose


def keys_of(cls: type, wanted: Any = lambda name: True) -> list[str]:
    """The table of a dataclass's options. Each must be described, by the class or by one of its bases."""
    meanings = {key: text for base in cls.__mro__[-2::-1] for key, text in parsed(base)[1].get("Args", {}).items()}
    rows = []
    for field in (each for each in dataclasses.fields(cls) if each.init and wanted(each.name)):
        default = "unset" if field.default_factory is not dataclasses.MISSING else _as_yaml(field.default)
        options = (field.type, *typing.get_args(field.type))
        values = [v for each in options if typing.get_origin(each) is typing.Literal for v in typing.get_args(each)]
        unnamed = any(f"`{value}`" not in meanings[field.name] for value in values)
        listed = f" One of {', '.join(f'`{value}`' for value in values)}." if unnamed else ""
        rows.append([f"`{field.name}`", default, meanings[field.name] + listed])
    return table(["Key", "Default", "Meaning"], sorted(rows, key=lambda row: row[1] != "required"))


def _as_yaml(value: Any) -> str:
    if value is dataclasses.MISSING or value is None or value == ():
        return "required" if value is dataclasses.MISSING else "unset"
    return f"`{list(value) if isinstance(value, tuple) else str(value).lower() if isinstance(value, bool) else value}`"


def keys_page() -> Iterator[str]:
    """Every key of a configuration, and every collator."""
    yield from ("# Keys", _NOTE)
    yield (
        "This page lists every key of a [configuration](configuration.md), and then the options and arrays of every "
        "[collator](#collators)."
    )
    for title, cls in KEYS.items():
        yield from (f"## {title}", *parsed(cls)[0], *keys_of(cls))
    yield "## Collators"
    yield (
        "`B` is the batch size and `L` is `length`. [Collators](families.md) says which to choose. Token ids and the "
        "sizes of media default to those of the configuration's tokenizer or processor, if it has them. Most collators "
        "have these options, which their own tables leave out:"
    )
    yield from keys_of(family("qwen2vl"), COMMON.__contains__)
    for name in oneshape.collators.names():
        cls = family(name)
        yield f"### `{name}`"
        if cls.name != name:
            yield f"This is another name for `{cls.name}`."
            continue
        prose, sections = parsed(cls)
        own = sections.get("Args", {})
        yield from (*prose, *keys_of(cls, lambda key: key in own or key not in COMMON))  # noqa: B023
        yield from table(
            ["Array", "Contents"], ([f"`{key}`", text] for key, text in sections.get("Arrays", {}).items())
        )
    for title, cls in OBJECTIVES.items():
        yield from (f"### {title}", *parsed(cls)[0], *keys_of(cls))


def signature(function: Any) -> str:
    """Its parameters, without their annotations."""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return re.sub(r" at 0x\w+", "", str(found.replace(parameters=parameters, return_annotation=found.empty)))


def members(cls: type, is_part: bool = False) -> list[str]:
    """The public attributes and methods that oneshape gives a class."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("oneshape")]
    names = {key for base in own for key in [*vars(base), *vars(base).get("__annotations__", ())]} - HIDDEN
    return OF_PARTS.get(cls.__name__, []) if is_part else sorted(key for key in names if key[0] != "_")


def _class(name: str, cls: type, is_part: bool, is_made: bool) -> Iterator[str]:
    yield f"### `{name}`"
    yield from [f"`{name}{signature(cls)}`"] if is_made else []
    yield from described(cls)
    said = {key for entries in parsed(cls)[1].values() for key in entries}
    said |= {*inspect.signature(cls).parameters} if is_made else set()
    plain = []
    for key in (each for each in members(cls, is_part) if each not in said):
        member = inspect.getattr_static(cls, key, None)
        if inspect.isroutine(member) or isinstance(member, property):
            is_method = inspect.isroutine(bound := getattr(cls, key)) and callable(bound)
            yield f"#### `{name}.{key}{signature(bound) if is_method else ''}`"
            yield from described(bound)
        else:
            plain.append(f"`{key}`")
    yield from [f"Further attributes of `{name}`: {', '.join(plain)}."] if plain else []


def api_page() -> Iterator[str]:
    """Every public function, class and command."""
    yield from ("# Functions, classes and commands", _NOTE)
    yield "Every name that is not on this page is private, and may change in any version."
    first: dict[tuple[str, str | None], str] = {}
    for module in (importlib.import_module(f"oneshape{suffix}") for suffix in MODULES):
        yield from (f"## `{module.__name__}`", *parsed(module)[0][:1])
        shared = []
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                is_made = not issubclass(value, Exception) and value is not oneshape.Pipeline
                yield from _class(name, value, module.__name__.endswith("parts"), is_made)
            elif not inspect.isroutine(value):
                yield from [] if inspect.ismodule(value) else [f"### `{name}`", "This is a type for an option."]
            elif first.setdefault((name, value.__doc__), module.__name__) != module.__name__:
                shared.append(f"`{name}`")
            else:
                yield from (f"### `{name}`", f"`{name}{signature(value)}`", *described(value))
        yield from ["### As in JAX", f"These take and give tensors: {', '.join(shared)}."] if shared else []
    yield "## What functions return"
    for cls in RESULTS:
        yield from _class(cls.__name__, cls, False, False)
    yield "## Commands"
    for name, parser in commands().items():
        yield from (f"### `oneshape {name}`", str(parser.description))
        rows = ([_usage(each), each.help or ""] for each in parser._actions if each.dest != "help")
        yield from table(["Argument", "Meaning"], rows)


def commands() -> dict[str, argparse.ArgumentParser]:
    """The parser of each command."""
    (found,) = make_parser()._subparsers._group_actions
    return found.choices


def _usage(action: argparse.Action) -> str:
    value = ",".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    return f"`{' '.join([*action.option_strings, *[value] * (action.nargs != 0)])}`"


def pages() -> dict[Path, str]:
    """The text of each page."""
    made = {"keys.md": keys_page(), "api.md": api_page()}
    return {Path(__file__).with_name(name): "\n\n".join(parts) + "\n" for name, parts in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
