"""One version of a user's Python files, which import each other and are kept apart from other folders' files."""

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
from collections.abc import Iterator, Sequence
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
        self._words: dict[Path, set[str]] = {}
        self._folder = str(folder)
        self._loaded: dict[Path, str] = {}  # the module of each file that a setting names
        self._files: dict[str, _File] = {}  # by module
        self._names: dict[str, str] = {}  # the module for a name in an import statement
        self._hidden: dict[str, Path] = {}  # the files that have a library's name, until that has been reported
        self._added: list[str] = []  # what the files put on sys.path
        self._path_before: list[str] | None = None  # set while files are being read
        self._inactive: dict[str, ModuleType] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inactive": {}, "_path_before": None}

    def has(self, path: Path) -> bool:
        return path in self._loaded

    def words(self, path: Path) -> set[str]:
        """Returns the imports, parameters and strings of a loaded file, and of the files that it imports."""
        return self._words[path]

    def load(self, path: Path) -> ModuleType:
        """Imports a file of the folder. The first time, this reads all that it may import later."""
        self.activate()
        if self.has(path):
            return importlib.import_module(self._loaded[path])
        name = self._loaded[path] = _PRIVATE + path.stem.replace(".", "_")
        self._files.setdefault(name, _File(str(path), path.read_bytes()))
        self._path_before = list(sys.path)
        try:
            return importlib.import_module(name)
        finally:
            self._words[path] = self._follow_imports(name)  # also after a failure, which its notices may explain
            for sibling in Path(self._folder).glob("*.py"):  # whose name may be computed
                self._read(sibling.stem)
            self._added += [entry for entry in sys.path if entry not in self._path_before]
            self._path_before = None

    def activate(self) -> None:
        """Puts this snapshot's modules into `sys.modules`, in place of the active one's."""
        global _active
        with _lock:
            if _active is self:
                return
            if _active is None:
                _watch_imports()
            else:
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

    def resolve(self, name: str) -> str:
        """Returns the module that an absolute import in one of the files means."""
        first, dot, rest = name.partition(".")
        self._read(first)
        return self._names.get(first, first) + dot + rest

    def _read(self, name: str) -> None:
        """Adds the top-level module or package of this name, if it is the user's own."""
        if self._path_before is None or name in self._names or not name.isidentifier() or name in self._files:
            return
        added = [entry for entry in sys.path if entry not in self._path_before]
        ahead = list(takewhile(lambda entry: entry in added or entry == self._folder, sys.path))
        found = PathFinder.find_spec(name, [*ahead, self._folder, *self._added, *sys.path])
        if found is None or name == "postrain":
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
        # As in any program, a folder at the head of sys.path hides a library that is still to be imported.
        is_ahead = root.parent.resolve() in {Path(entry).resolve() for entry in ahead}
        if _is_installed(name) and (not is_ahead or name in sys.modules or _is_part_of_python(name)):
            self._names[name] = name
            self._hidden[name] = root
            return
        module = self._names[name] = _PRIVATE + name if name in sys.modules else name
        for path in root.rglob("*.py") if package else [root]:
            parts = path.relative_to(root).with_suffix("").parts if package else ()
            with suppress(OSError):  # such as an editor's dangling link
                inner = parts[:-1] if parts[-1:] == ("__init__",) else parts
                self._files[".".join([module, *inner])] = _File(str(path), path.read_bytes())
            for depth in range(len(parts)):
                folder = _File(str(root.joinpath(*parts[:depth], "__init__.py")), None)
                self._files.setdefault(".".join([module, *parts[:depth]]), folder)

    def _follow_imports(self, start: str) -> set[str]:
        """Reads the modules that a file imports inside its functions, and theirs. Returns the words of them all."""
        waiting = [start]
        seen = {start}
        words = set()
        while waiting:
            first = waiting.pop()
            for file in [file for name, file in self._files.items() if name.partition(".")[0] == first]:
                for word, may_be_module in _words_in(file.source or b""):
                    words.add(word)
                    if not may_be_module:
                        continue
                    if (module := self.resolve(word)) not in seen:
                        seen.add(module)
                        waiting.append(module)
                    if word != Path(file.path).stem and (hidden := self._hidden.pop(word, None)):
                        print(f"{file.path} imports the library {word}. To get {hidden}, rename that.", file=sys.stderr)
        return words


def _watch_imports() -> None:
    """Makes each import statement in a user's file activate that file's snapshot. Other imports pass unchanged.

    A file cannot have an `__import__` of its own without its own copy of the builtins, which no patch would reach.
    """
    original = builtins.__import__

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
        if isinstance(globals, dict) and isinstance(loader := globals.get("__loader__"), _Loader):
            loader.snapshot.activate()
            name = name if level else loader.snapshot.resolve(name)
        return original(name, globals, locals, fromlist, level)

    # `warnings` passes over the frames of such a file, and so still blames the code that has the import statement.
    import_.__code__ = import_.__code__.replace(co_filename="<postrain's hook in importlib._bootstrap>")
    builtins.__import__ = import_


def _words_in(source: bytes) -> Iterator[tuple[str, bool]]:
    """Yields the imports, parameters and strings of a file, each with whether it may name a module."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # importing the file reports it
        return
    computes_imports = b"import_module" in source or b"__import__" in source
    for node in nodes:
        match node:
            case ast.Import(names=names):
                for alias in names:
                    yield alias.name.partition(".")[0], True
                    yield alias.name, False
            case ast.ImportFrom(module=str(module), names=names, level=0):
                yield module.partition(".")[0], True
                yield module, False
                yield from ((f"{module}.{alias.name}", False) for alias in names)
            case ast.arg(arg=name):
                yield name, False
            case ast.Constant(value=str(text)) if (word := text.partition(".")[0]).isidentifier():
                yield word, computes_imports


def _is_library(folder: str) -> bool:
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(map(Path(folder).absolute().is_relative_to, installed))


def _is_installed(name: str) -> bool:
    found = PathFinder.find_spec(name, list(filter(_is_library, sys.path)))
    return name in sys.stdlib_module_names or bool(found and found.origin)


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
