"""One version of a user's Python files, which imports as it would in a script, apart from other folders' files."""

import ast
import builtins
import importlib
import io
import linecache
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

_PRIVATE = "postrain_user_"  # starts the name of a module that cannot have its file's
_lock = threading.RLock()
_active: "Snapshot | None" = None


class _File(NamedTuple):
    path: str
    source: bytes | None  # None for a package that is only a folder


class Snapshot:
    """The files that a folder's rewards or environments import, as they were at the start. It can be pickled.

    Python has one table of modules, in which two folders' `helper` would meet. So one snapshot at a time is active,
    and has its modules in that table. An import statement in a user's file activates the file's own snapshot.
    """

    def __init__(self, folder: Path) -> None:
        self.words: set[str] = set()  # the names and strings in the files that are imported
        self._folder = str(folder)
        self._loaded: dict[Path, str] = {}  # the module of each file that a setting names
        self._files: dict[str, _File] = {}  # by module
        self._names: dict[str, str | None] = {}  # the module for a name in an import statement; None for a library
        self._added: list[str] = []  # what the files put on sys.path
        self._path_before: list[str] | None = None  # set while files are being read
        self._inactive: dict[str, ModuleType] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inactive": {}, "_path_before": None}

    def has(self, path: Path) -> bool:
        return path in self._loaded

    def load(self, path: Path) -> ModuleType:
        """Imports a file of the folder. The first time, this reads all that it may import later."""
        self.activate()
        if self.has(path):
            return importlib.import_module(self._loaded[path])
        name = self._loaded[path] = _PRIVATE + path.stem.replace(".", "_")
        self._files.setdefault(name, _File(str(path), path.read_bytes()))
        self._path_before = list(sys.path)
        if self._is_taken(path.stem):  # in regex.py, `import regex` means the library
            self._names[path.stem] = None
        try:
            module = importlib.import_module(name)
            self._follow_imports(name)
            for sibling in Path(self._folder).glob("*.py"):  # whose name may be computed
                self._read(sibling.stem)
            return module
        finally:
            self._added += [entry for entry in sys.path if entry not in self._path_before]
            self._path_before = None

    def activate(self) -> None:
        global _active
        with _lock:
            if _active is self:
                return
            if _active is not None:
                _active._deactivate()
            sys.modules.update(self._inactive)
            sys.meta_path.insert(0, self)
            sys.path += [_PathEntry(self._folder), *self._added]
            _active = self

    def _deactivate(self) -> None:
        loaded = {name: sys.modules[name] for name in self._files if name in sys.modules}
        self._inactive = {name: module for name, module in loaded.items() if self._made(module)}
        for name in self._inactive:
            del sys.modules[name]
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        sys.path[:] = [entry for entry in sys.path if not isinstance(entry, _PathEntry) and entry not in self._added]

    def _made(self, module: ModuleType) -> bool:
        return getattr(getattr(module, "__loader__", None), "snapshot", None) is self

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Answers Python's import system."""
        if path is None:
            self._read(name)
        if (file := self._files.get(name)) is None:
            return None
        inside = [str(Path(file.path).parent)] if Path(file.path).name == "__init__.py" else None
        return spec_from_file_location(
            name, file.path, loader=_Loader(name, file, self), submodule_search_locations=inside
        )

    def import_(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Carries out an import statement in one of the files."""
        self.activate()
        if not level:
            first, dot, rest = name.partition(".")
            self._read(first)
            name = (self._names.get(first) or first) + dot + rest
        return builtins.__import__(name, globals, locals, fromlist, level)

    def _is_taken(self, name: str) -> bool:
        """Whether a module of this name is installed or in use, so that other code in the process may mean that."""
        if name in sys.modules:
            return not self._made(sys.modules[name])
        found = PathFinder.find_spec(name, [entry for entry in sys.path if _is_library(entry)])
        return name in sys.stdlib_module_names or bool(found and found.origin)

    def _read(self, name: str) -> None:
        """Adds the top-level module or package of this name, if it is the user's own."""
        if self._path_before is None or name in self._names or not name.isidentifier() or name in self._files:
            return
        added = [entry for entry in sys.path if entry not in self._path_before]
        ahead = takewhile(lambda entry: entry in added or entry == self._folder, sys.path)
        found = PathFinder.find_spec(name, [*ahead, self._folder, *self._added, *sys.path])
        if found is None or name == "postrain" or _is_part_of_python(name):
            return
        place = Path(found.origin or next(iter(found.submodule_search_locations or ())))
        package = found.submodule_search_locations is not None
        root = place.parent if package and found.origin else place
        own = {self._folder, *added, *self._added, "", *os.environ.get("PYTHONPATH", "").split(os.pathsep)}
        if root.parent.resolve() not in {Path(entry).resolve() for entry in own if not _is_library(entry)}:
            return
        if found.origin and place.suffix != ".py":  # a compiled module
            return
        if name in sys.modules and (not found.origin or getattr(sys.modules[name], "__file__", None) == found.origin):
            return  # the calling program has imported it, and shares its state
        module = self._names[name] = _PRIVATE + name if self._is_taken(name) else name
        for path in root.rglob("*.py") if package else [root]:
            parts = path.relative_to(root).with_suffix("").parts if package else ()
            with suppress(OSError):  # such as an editor's dangling link
                inner = parts[:-1] if parts[-1:] == ("__init__",) else parts
                self._files[".".join([module, *inner])] = _File(str(path), path.read_bytes())
            for depth in range(len(parts)):
                folder = _File(str(root.joinpath(*parts[:depth], "__init__.py")), None)
                self._files.setdefault(".".join([module, *parts[:depth]]), folder)

    def _follow_imports(self, start: str) -> None:
        """Reads the modules that a file imports inside its functions, and theirs."""
        waiting = [start]
        seen = {start}
        while waiting:
            first = waiting.pop()
            sources = [file.source for name, file in self._files.items() if name.partition(".")[0] == first]
            for word, may_be_module in (each for source in sources for each in words_in(source or b"")):
                self.words.add(word)
                if may_be_module:
                    self._read(word)
                    if (module := self._names.get(word)) and module not in seen:
                        seen.add(module)
                        waiting.append(module)


def words_in(source: bytes) -> Iterator[tuple[str, bool]]:
    """Yields the imports, parameters and strings of a file, each with whether it may name a module."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # importing the file reports it
        return
    computes_imports = b"import_module" in source or b"__import__" in source
    for node in nodes:
        match node:
            case ast.Import(names=names):
                yield from ((alias.name.partition(".")[0], True) for alias in names)
            case ast.ImportFrom(module=str(module), level=0):
                yield module.partition(".")[0], True
            case ast.arg(arg=name):
                yield name, False
            case ast.Constant(value=str(text)) if (word := text.partition(".")[0]).isidentifier():
                yield word, computes_imports


def _is_library(folder: str) -> bool:
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(map(Path(folder).absolute().is_relative_to, installed))


def _is_part_of_python(name: str) -> bool:
    """Whether this is a standard module without a file of Python source, such as `math` or `os`."""
    if name not in sys.stdlib_module_names:
        return False
    spec = PathFinder.find_spec(name, [sysconfig.get_path("stdlib")])
    return spec is None or FrozenImporter.find_spec(name) is not None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: _File, snapshot: Snapshot) -> None:
        super().__init__(name, file.path)
        self.snapshot = snapshot
        self._source = file.source or b""

    def get_code(self, fullname: str) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        # For tracebacks and `inspect`. An entry without a time is never compared with the disk.
        lines = io.StringIO(decode_source(self._source)).readlines()
        linecache.cache[self.path] = (len(self._source), None, lines, self.path)
        return code

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.snapshot.import_}
        super().exec_module(module)


class _PathEntry(str):
    """The active snapshot's folder in sys.path. multiprocessing pickles that list for a process that it spawns, and
    so takes the snapshot along, before the process needs any of the user's functions."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (_active, str(self))


def _inherit(snapshot: Snapshot, folder: str) -> _PathEntry:
    if _active is None:
        snapshot.activate()
    return _PathEntry(folder)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # another thread may have held it during the fork


os.register_at_fork(after_in_child=_renew_lock)
