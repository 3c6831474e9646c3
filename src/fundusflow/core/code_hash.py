"""Hashes of the code that a function runs, so that its results are recomputed when that changes.

A target is `module:name`, or a module alone for all of its definitions. Its hash covers the syntax
tree of each top-level definition that it references, directly or indirectly, in any fundusflow
module. Comments, docstrings and the descriptions of config keys are ignored. A script, template or
weights file named after a module (`mixed.R`, `digits-3.npz`) is part of that module.
"""

import ast
import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fundusflow.core.files import PACKAGE_DIRECTORY, hash_values

COMPANION_SUFFIXES = {".R", ".j2", ".npz"}
ERRORS_MODULE = "fundusflow.core.errors"
LOGGING_METHODS = {"debug", "info", "warning", "error"}
# The pseudo-definition that holds a module's other top-level statements, which run on import.
SIDE_EFFECTS = "<module>"

Symbol = tuple[str, str]  # a module, and a name in it; an empty name is the whole module


@dataclass
class _Module:
    path: Path
    definitions: dict[str, list[ast.stmt]] = field(default_factory=lambda: defaultdict(list))
    imports: dict[str, list[Symbol]] = field(default_factory=lambda: defaultdict(list))


@dataclass(frozen=True)
class _Definition:
    fingerprint: str
    references: frozenset[Symbol]
    libraries: frozenset[str]


def hash_step(target: str) -> str:
    """Hash the code of `target`, including its messages, which may reach a step's outputs."""
    return _hash_definitions(_collect_definitions(target, ignore_messages=False))


def hash_computation(target: str) -> str:
    """Hash the code that decides the result of `target`.

    Unlike `hash_step`, this ignores user errors, log messages and config validation, so that
    rewording one invalidates no cache entry.
    """
    return _hash_definitions(_collect_definitions(target, ignore_messages=True))


def list_libraries(target: str) -> set[str]:
    """Return the third-party packages that `target` uses through module-level imports."""
    definitions = _collect_definitions(target, ignore_messages=True).values()
    libraries = {library for definition in definitions for library in definition.libraries}
    return libraries - sys.stdlib_module_names


def find_source_path(module: str) -> Path | None:
    """Return the source file of a fundusflow module, or None for any other name."""
    if module.partition(".")[0] != "fundusflow":
        return None
    base_path = PACKAGE_DIRECTORY.joinpath(*module.split(".")[1:])
    candidates = [base_path / "__init__.py", base_path.with_suffix(".py")]
    return next((path for path in candidates if path.is_file()), None)


def iterate_imports(node: ast.AST) -> Iterator[tuple[str, Symbol]]:
    """Yield each name that an import statement binds, with the symbol that it refers to."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], (alias.name, "")
    elif isinstance(node, ast.ImportFrom) and node.module:
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            symbol = (submodule, "") if find_source_path(submodule) else (node.module, alias.name)
            yield alias.asname or alias.name, symbol


def clear_caches() -> None:
    """Discard the parsed source, so that the next hash reads the files again."""
    for function in (_collect_definitions, _analyse_definition, _parse_module):
        function.cache_clear()


def _hash_definitions(definitions: dict[Symbol, _Definition]) -> str:
    return hash_values(sorted((*key, value.fingerprint) for key, value in definitions.items()))


@cache
def _collect_definitions(target: str, *, ignore_messages: bool) -> dict[Symbol, _Definition]:
    """Return the transitive closure of the definitions that `target` references."""
    module_name, _, name = target.partition(":")
    if name and name not in _parse_module(module_name, ignore_messages).definitions:
        raise LookupError(f"{module_name} does not define {name}")
    definitions: dict[Symbol, _Definition] = {}
    pending_symbols = [(module_name, name)]
    while pending_symbols:
        symbol = pending_symbols.pop()
        if symbol not in definitions and not (ignore_messages and symbol[0] == ERRORS_MODULE):
            definitions[symbol] = _analyse_definition(symbol, ignore_messages)
            pending_symbols.extend(definitions[symbol].references)
    return definitions


@cache
def _analyse_definition(symbol: Symbol, ignore_messages: bool) -> _Definition:
    module_name, name = symbol
    module = _parse_module(module_name, ignore_messages)
    statements = module.definitions.get(name, [])
    nodes = [node for statement in statements for node in ast.walk(statement)]
    used_names = {node.id for node in nodes if isinstance(node, ast.Name)}
    used_names |= {name} if name else module.definitions.keys()
    global_imports = {
        item for used_name in used_names for item in module.imports.get(used_name, [])
    }
    local_imports = {item for node in nodes for _, item in iterate_imports(node)}
    references = {(module_name, used_name) for used_name in used_names & module.definitions.keys()}
    references |= {item for item in global_imports | local_imports if find_source_path(item[0])}

    content = repr([*map(ast.dump, statements), *sorted(global_imports)]).encode()
    if name == SIDE_EFFECTS:
        same_stem_paths = sorted(module.path.parent.glob(f"{module.path.stem}[.-]*"))
        companions = (path for path in same_stem_paths if path.suffix in COMPANION_SUFFIXES)
        content += b"".join(path.read_bytes() for path in companions)
    return _Definition(
        fingerprint=hashlib.sha256(content).hexdigest(),
        references=frozenset({*references, (module_name, SIDE_EFFECTS)}),
        libraries=frozenset(
            {item[0].partition(".")[0] for item in global_imports} - {"fundusflow"}
        ),
    )


@cache
def _parse_module(module_name: str, ignore_messages: bool) -> _Module:
    path = find_source_path(module_name)
    if path is None:
        raise ModuleNotFoundError(module_name)
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        _strip_documentation(node)
        if ignore_messages:
            _strip_messages(node)
    module = _Module(path)
    for statement in tree.body:
        is_conditional = isinstance(statement, ast.If)  # as in `if TYPE_CHECKING:`
        for node in ast.walk(statement) if is_conditional else [statement]:
            for bound_name, symbol in iterate_imports(node):
                module.imports[bound_name].append(symbol)
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            for name in _list_defined_names(statement) or [SIDE_EFFECTS]:
                module.definitions[name].append(statement)
    return module


def _list_defined_names(statement: ast.stmt) -> list[str]:
    """Return the names that `statement` binds. Assigning to an item or attribute binds none."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.TypeAlias):
        return [statement.name.id]
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
        targets = [statement.target]
    else:
        return []
    nodes = [node for target in targets for node in ast.walk(target)]
    if any(isinstance(node, ast.Attribute | ast.Subscript) for node in nodes):
        return []
    return [node.id for node in nodes if isinstance(node, ast.Name)]


def _strip_documentation(node: ast.AST) -> None:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
        if ast.get_docstring(node, clean=False):
            del node.body[0]
    elif _is_call_to(node, "Field"):
        assert isinstance(node, ast.Call)
        node.keywords = [keyword for keyword in node.keywords if keyword.arg != "description"]


def _strip_messages(node: ast.AST) -> None:
    if isinstance(node, ast.Raise) and _is_call_to(node.exc, "UserError"):
        node.exc = None
    elif isinstance(node, ast.FunctionDef) and node.name == "find_problems":
        node.body = []
    elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
        is_logger = isinstance(method.value, ast.Name) and method.value.id == "logger"
        if is_logger and method.attr in LOGGING_METHODS:
            node.args = []


def _is_call_to(node: ast.AST | None, name: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == name
