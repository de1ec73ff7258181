"""What the manual shows stays. After a change, run this file as a script, and read the diff for lines that break."""

import dataclasses
import importlib
import inspect
import re
import sys
from pathlib import Path

import oneshape
from oneshape import config
from oneshape.cli.arguments import make_parser
from oneshape.collators.registry import family
from oneshape.config.media import ProcessorOptions
from oneshape.config.steering import SkipConfig
from oneshape.config.tokenizer import TokenizerOptions
from oneshape.planning.pack import Packing
from oneshape.schedule.report import Draw, Report, SourceReport, StageReport
from oneshape.tools import inspection, showing, verification
from oneshape.tools.inspection import Alternative

ROOT = Path(__file__).parent.parent
PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ["", ".collators", ".collators.parts", ".sharding.jax", ".sharding.xla", ".testing", ".tools"]
MODULES += [".adapters.maxtext", ".adapters.tunix", ".encoders"]
KEYS = [
    config.Config,
    config.SourceConfig,
    config.ValidationConfig,
    config.MixConfig,
    config.StageConfig,
    SkipConfig,
    TokenizerOptions,
    ProcessorOptions,
]
# Users get these from functions, and never make them.
RESULTS = [
    oneshape.Pipeline,
    Packing,
    Report,
    SourceReport,
    StageReport,
    Draw,
    inspection.Inspection,
    Alternative,
    showing.ShownBatch,
    showing.Appearance,
    showing.Segment,
    showing.Stretch,
    verification.Verification,
    verification.Check,
]
# These override the Trainer's methods, so transformers decides what they are.
OF_TRAINER = {"evaluation_loop", "get_batch_samples", "loss_is_scaled_for_ga", "training_step"}
OF_TRAINER |= {"get_eval_dataloader", "get_resumed_dataloader", "get_train_dataloader"}
# Of the parts, the constructors are public, and these members, which a subclass provides or calls.
OF_PARTS = {
    "Composite": ["markers", "parts", "to_upstream", "tokens"],
    "Media": ["features", "stride", "take"],
    "Pairs": ["side", "to_upstream"],
    "Part": ["budget", "convert", "places", "row_spec", "select", "size", "to_upstream", "write"],
}


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return re.sub(r" at 0x\w+", "", str(found.replace(parameters=parameters, return_annotation=found.empty)))


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("oneshape")]
    names = {key for base in own for key in [*vars(base), *vars(base).get("__annotations__", ())]}
    names -= OF_TRAINER
    for key in OF_PARTS.get(cls.__name__, []) if ".parts." in name else sorted(k for k in names if k[0] != "_"):
        member = getattr(cls, key, None)
        yield f"{name}.{key}{signature(member) if inspect.isroutine(member) and callable(member) else ''}"


def options(name, cls):
    for field in dataclasses.fields(cls):
        if field.init:
            yield f"{name}: {field.name}{'' if field.default is dataclasses.MISSING else f' = {field.default!r}'}"


def offered():
    for module in (importlib.import_module(f"oneshape{suffix}") for suffix in MODULES):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            is_class = inspect.isclass(value) and not issubclass(value, Exception)
            yield name + (signature(value) if inspect.isroutine(value) or (is_class and value not in RESULTS) else "")
            if is_class and value not in RESULTS:
                yield from members(name, value)
    for cls in RESULTS:
        yield from members(cls.__name__, cls)
    for cls in KEYS:
        yield from options(f"key of {cls.__name__}", cls)
    for name in oneshape.collators.names():
        yield from options(f"option of {name}", family(name))
    (commands,) = make_parser()._subparsers._group_actions
    for name, parser in commands.choices.items():
        yield from (f"oneshape {name} {(action.option_strings or [action.dest])[-1]}" for action in parser._actions)


def public_api():
    """The lines of `offered` whose last name stands in the code of a page or of an example."""
    pages = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    code = [
        *re.findall(r"(?s)```.*?```|`[^`\n]+`|\n    oneshape [^\n]*", pages),
        *(path.read_text() for path in ROOT.glob("examples/*.py")),
    ]
    shown = {word for text in code for word in re.findall(r"--[\w-]+|\w+", text)}
    return [line for line in offered() if re.split(r"[. ]", re.split(r"\(| = ", line)[0])[-1] in shown]


def test_the_public_names_and_signatures_are_the_pinned_ones(monkeypatch):
    # Most platforms have no torch_xla.
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    assert public_api() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
