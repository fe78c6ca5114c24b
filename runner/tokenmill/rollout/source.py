"""A rollout's code, read once. The job is known by this text and runs it, whatever becomes of the files."""

import ast
import hashlib
import importlib
import importlib.util
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from tokenmill.errors import InvalidJob

_FILE_MODULE = "__rollout__"  # a file may be called anything, such as select.py or best-of-n.py


class File(NamedTuple):
    path: str
    text: str


class Source(BaseModel):
    """The function's module, and the user's own modules that it imports, each by the name that it is imported by."""

    module: str
    function: str
    files: dict[str, File]

    def digests(self) -> dict[str, str]:
        """What the job is known by. Where the files lie is no part of it."""
        texts = {f"the rollout's module {name}": file.text for name, file in self.files.items() if name != self.module}
        texts["the rollout"] = f"{self.function}\n{self.files[self.module].text}"
        return {name: hashlib.sha256(text.encode()).hexdigest()[:20] for name, text in texts.items()}

    def folders(self) -> set[Path]:
        return {Path(file.path).parent for file in self.files.values()}

    def named_strings(self) -> Iterator[tuple[str, str, str]]:
        """The place, name and value of each string that is assigned, passed by keyword or put in a dict."""
        for path, node in self.nodes():
            pairs: Iterable[tuple[Any, Any]] = ()
            if isinstance(node, ast.Assign | ast.AnnAssign):
                pairs = [(node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value)]
            elif isinstance(node, ast.keyword):
                pairs = [(ast.Name(node.arg or ""), node.value)]
            elif isinstance(node, ast.Dict):
                pairs = zip(node.keys, node.values, strict=True)
            for name, value in pairs:
                if name and isinstance(value, ast.Constant) and isinstance(value.value, str):
                    yield f"{path}:{value.lineno}", ["", *re.findall(r"[\w-]+", ast.unparse(name))][-1], value.value

    def nodes(self) -> Iterator[tuple[str, ast.AST]]:
        """Every node of every file's syntax tree, with the file's path."""
        return ((file.path, node) for file in self.files.values() for node in ast.walk(_parse(file)))

    def import_module(self) -> ModuleType:
        """Run the code, in this process."""
        sys.meta_path.insert(0, _Importer(self.files))
        return importlib.import_module(self.module)


def read_source(rollout: str) -> Source:
    """From `file.py:function` or `module:function`, or from the JSON that `submit` saved of either."""
    place, _, function = rollout.rpartition(":")
    path = Path(place)
    try:
        if path.suffix == ".json":
            return Source.model_validate_json(path.read_bytes())
        if path.suffix == ".py":
            module, folder, files = _FILE_MODULE, path.parent, {_FILE_MODULE: _read(path)}
        else:
            module, folder = place, _folder_of(place)
            files = _find(module, folder)
            if module not in files:
                raise InvalidJob(f"rollout: there is no module {module} in {folder}")
        # Beside an installed package lie libraries, which are not the user's code.
        prefix = f"{module.partition('.')[0]}." if folder.name.endswith("-packages") else ""
        unread = list(files)
        while unread:
            importer = unread.pop()
            for name in _imported_names(importer, files[importer]):
                if name.startswith(prefix) and name.partition(".")[0] not in {*sys.stdlib_module_names, "tokenmill"}:
                    found = {key: file for key, file in _find(name, folder).items() if key not in files}
                    files |= found
                    unread += found
    except OSError as error:
        raise InvalidJob(f"rollout: cannot read {error.filename}: {error.strerror}") from None
    except ValidationError:
        raise InvalidJob(f"rollout: {path} should be a Python file") from None
    return Source(module=module, function=function, files=files)


def _folder_of(module: str) -> Path:
    """The folder that its top package lies in. Nothing is imported."""
    top = module.partition(".")[0]
    spec = PathFinder.find_spec(top, [*sys.path, str(Path.cwd())]) or importlib.util.find_spec(top)
    if spec is None or not (spec.submodule_search_locations or spec.has_location):
        raise InvalidJob(
            f"rollout: there is no module {top} in the working directory or on PYTHONPATH. For a file, write {top}.py"
        )
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent


def _find(name: str, folder: Path) -> dict[str, File]:
    """The module and the packages above it, or nothing if the folder does not hold it."""
    path = folder.joinpath(*name.split("."))
    found = next((each for each in (path / "__init__.py", path.with_suffix(".py")) if each.is_file()), None)
    files = {name: _read(found)} if found else {}
    while files and (name := name.rpartition(".")[0]):
        path = path.parent
        init = path / "__init__.py"
        files[name] = _read(init) if init.is_file() else File(str(init), "")
    return files


def _read(path: Path) -> File:
    try:
        return File(str(path), importlib.util.decode_source(path.read_bytes()))
    except (SyntaxError, UnicodeDecodeError):
        raise InvalidJob(f"rollout: {path} is not UTF-8 text. Save it as that") from None


def _parse(file: File) -> ast.Module:
    try:
        return ast.parse(file.text, file.path)
    except (SyntaxError, ValueError) as error:
        raise InvalidJob(f"rollout: {file.path} is not valid Python: {error}") from None


def _imported_names(module: str, file: File) -> Iterator[str]:
    """All that may be modules, also where they are imported inside a function."""
    package = module.split(".")[: None if _is_package(file) else -1]
    for node in ast.walk(_parse(file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            above = package[: len(package) - node.level + 1] if node.level else []
            base = ".".join(filter(None, [*above, node.module]))
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _is_package(file: File) -> bool:
    return Path(file.path).name == "__init__.py"


class _Importer:
    """Imports the texts as if from their files, so that `__file__` still finds the data beside them."""

    def __init__(self, files: dict[str, File]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if (file := self._files.get(name)) is None:
            return None
        folders = [str(Path(file.path).parent)] if _is_package(file) else None
        return importlib.util.spec_from_file_location(name, file.path, loader=self, submodule_search_locations=folders)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, text = self._files[module.__name__]
        linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        exec(compile(text, path, "exec"), vars(module))
