"""What happens to records between the reader and the encoder: the source's `transform`, and then its `where`."""

import ast
import atexit
import functools
import importlib
import importlib.util
import operator
import os
import re
import shutil
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import psutil

from oneshape.config.where import ABSENT, Where, cell_of, keeps
from oneshape.core.code import code_digest
from oneshape.core.errors import ConfigError, DataError
from oneshape.fs.folder import fingerprint
from oneshape.readers.chunk import Record

Files = tuple[tuple[str, bytes], ...]
"""Python files, each with its path from the folder that it is imported from."""


class Transform:
    """`name` is `module:function`. The module is looked for in `base`, in the working folder and then on `sys.path`.

    Attributes:
        digest: Covers the module, and those of the user's own that it imports.
    """

    def __init__(self, name: str, base: str) -> None:
        if not (parts := re.fullmatch(r"(\w[\w./-]*?)(?:\.py)?:([\w.]+)", name)):
            raise ConfigError(f"transform: found {name!r}, expected module:function, as convert:to_chat.")
        self.name, self._module, self._attribute = name, parts[1].replace("/", "."), parts[2]
        folders = [folder for folder in map(os.path.abspath, (base, "", *sys.path)) if not _has_libraries(folder)]
        self._folder = next((folder for folder in folders if _file_of(self._module, folder)), "")
        self._files = _files(self._module, self._folder) if self._folder and self._module != "__main__" else ()
        function = self._function
        self.digest = fingerprint([code.hex() for _, code in self._files] or code_digest(function))

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the files, and so runs the code that the digest stands for even if it cannot see them."""
        return {key: value for key, value in vars(self).items() if key != "_function" or not self._files}

    def __call__(self, record: dict[str, Any]) -> list[Any]:
        """The records that become of one, or its error."""
        function = self._function
        # With an array, `ids + [2]` would add 2 to every id.
        plain = {key: v.tolist() if isinstance(v, np.ndarray) and v.ndim == 1 else v for key, v in record.items()}
        try:
            result = function(plain)
            made = [] if result is None else list(result) if isinstance(result, list | tuple | Iterator) else [result]
        except (Exception, SystemExit) as error:
            return [DataError(f"the transform {self.name} raised {self._described(error)}.")]
        for each in made:
            if not isinstance(each, Mapping) or not all(isinstance(key, str) for key in each):
                expected = "a dict with string keys, a list of such dicts, or None"
                return [DataError(f"the transform {self.name} returned {each!r:.60}, expected {expected}.")]
        return [dict(each) for each in made]

    @functools.cached_property
    def _function(self) -> Callable[[dict[str, Any]], Any]:
        try:
            module = _imported(self._module, self._folder, self._files)
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"transform: importing {self._module} raised {self._described(error)}. It must be a module that works, "
                "beside the configuration, in the working folder or installed."
            ) from error
        with suppress(AttributeError):
            if callable(function := operator.attrgetter(self._attribute)(module)):
                return function
        raise ConfigError(f"transform: the module {self._module} has no function {self._attribute}. Check its name.")

    def _described(self, error: BaseException) -> str:
        """An exception, and the last line of the user's code that it passed."""
        own = tuple(os.sep + path for path, _ in self._files)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(own)]
        place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
        return f"{type(error).__name__}: {str(error).rstrip('.')}".removesuffix(": ") + place


class Sieve:
    """Passes on what becomes of a source's records, with a blank for each one that is left out."""

    def __init__(self, transform: Transform | None, where: Where) -> None:
        self._transform, self._where = transform, where
        self._discarded = self._filtered = 0
        self._found: set[str] = set()

    def __call__(self, records: Iterable[Record]) -> Iterable[Record]:
        records = self._transformed(records, self._transform) if self._transform else records
        return map(self._chosen, records) if self._where else records

    @property
    def counts(self) -> dict[str, Any]:
        """For a shard's description: how many records each step has left out, and which columns of `where` exist."""
        counts = {"filtered": self._filtered, "where_found": sorted(self._found)} if self._where else {}
        return counts | ({"discarded": self._discarded} if self._transform else {})

    def _transformed(self, records: Iterable[Record], transform: Transform) -> Iterator[Record]:
        for number, value in records:
            made = transform(value) if isinstance(value, dict) else [value]
            self._discarded += not made
            yield from (Record(number, each) for each in made or [None])

    def _chosen(self, record: Record) -> Record:
        number, value = record
        if not isinstance(value, dict):
            return record
        if len(self._found) < len(self._where):
            self._found.update(name for name in self._where if cell_of(value, name) is not ABSENT)
        try:
            if keeps(self._where, value):
                return record
        except DataError as error:
            return Record(number, error)
        self._filtered += 1
        return Record(number, None)


def _has_libraries(folder: str) -> bool:
    return folder.endswith(("site-packages", "dist-packages")) or folder.startswith(sysconfig.get_path("stdlib"))


def _file_of(module: str, folder: str) -> str | None:
    stem = module.replace(".", os.sep)
    return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if Path(folder, path).is_file()), None)


def _files(module: str, folder: str) -> Files:
    """The module's file, and those in the same folder that it imports anywhere, however indirectly."""
    found: dict[str, bytes] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        pending += [name.rpartition(".")[0]] if "." in name else []
        if name.partition(".")[0] == "oneshape" or (path := _file_of(name, folder)) is None or path in found:
            continue
        # Whatever is wrong here, importing will say.
        with suppress(OSError, SyntaxError, ValueError, ImportError):
            found[path] = Path(folder, path).read_bytes()
            for node in ast.walk(ast.parse(found[path])):
                if isinstance(node, ast.Import):
                    pending += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    package = os.path.dirname(path).replace(os.sep, ".")
                    above = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    pending += [f"{above}.{alias.name}" for alias in node.names]
    return tuple(sorted(found.items()))


@functools.lru_cache(1)
def _imported(module: str, folder: str, files: Files) -> ModuleType:
    """The module as these files have it, although the process may have imported an earlier version or a namesake."""
    if not files:
        return importlib.import_module(module)
    if _files(module, folder) != files:
        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="oneshape-"), ignore_errors=True)
        for path, code in files:
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(code)
    paths = {re.sub(r"(/__init__)?\.py$", "", path).replace(os.sep, "."): Path(folder, path) for path, _ in files}
    loaded = {name: sys.modules[name] for name in paths if name in sys.modules}
    namesakes = {name: each for name, each in loaded.items() if getattr(each, "__file__", "") != str(paths[name])}
    # The start of a process is known only to the second.
    if namesakes or any(paths[name].stat().st_ctime > psutil.Process().create_time() - 1 for name in loaded):
        for name in loaded:
            del sys.modules[name]
    # Compiled files would miss an edit that keeps the size and the second.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    finally:
        sys.dont_write_bytecode = before
        sys.modules.update(namesakes)
        # It stays for imports within functions, but where it hides nothing.
        sys.path.remove(folder)
        sys.path += [] if folder in sys.path else [folder]
