"""What a Python file's text says: its syntax without comments, and the modules, files and variables that it names."""

import ast
import functools
import hashlib
from dataclasses import dataclass, field
from types import CodeType

ON_ARGUMENT = "__quintain_argument__"
"""The name of the function through which a user's code passes the arguments of its calls."""

_ON_TEXT = {"get", "pop", "setdefault", "index", "count", "replace", "startswith", "endswith", "relative_to", "relpath"}
"""Calls that compare a path with others, and never open it."""


@dataclass
class Source:
    digest: str
    imports: list[tuple[int, str]] = field(default_factory=list)
    """Dotted names, each with the number of dots that lead it."""
    strings: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=1024)
def read_source(text: bytes) -> Source:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # Importing it will say what is wrong.
        return Source(hashlib.sha256(text).hexdigest())
    for node in ast.walk(tree):
        for part in ("body", "orelse"):
            if isinstance(body := getattr(node, part, None), list) and b"__doc__" not in text:
                body[:] = [
                    each for each in body if not (isinstance(each, ast.Expr) and _text_of(each.value) is not None)
                ]
    source = Source(hashlib.sha256(ast.dump(tree).encode()).hexdigest())
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        _read_node(node, source)
        as_script = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        pending += node.orelse if isinstance(node, ast.If) and as_script else ast.iter_child_nodes(node)
    return source


def _read_node(node: ast.AST, source: Source) -> None:
    match node:
        case ast.Import(names):
            source.imports += [(0, alias.name) for alias in names]
        case ast.ImportFrom(module, names, level):
            source.imports += [(level, ".".join(filter(None, (module, alias.name)))) for alias in names]
        case ast.Call(function, [ast.Constant(str(name)), *_]):
            called = ast.unparse(function)
            if called.endswith(("import_module", "__import__")):
                source.imports.append((0, name))
            elif called.endswith(("getenv", "environ.get")):
                source.variables.add(name)
        case ast.Subscript(owner, ast.Constant(str(name)), ast.Load()) | ast.Compare(
            ast.Constant(str(name)), _, [owner]
        ) if ast.unparse(owner).endswith("environ"):
            source.variables.add(name)
        case ast.Constant(str(text)) if may_be_path(text):
            source.strings.add(text)


def _text_of(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def may_be_path(text: str) -> bool:
    return 0 < len(text) < 1024 and "\n" not in text and "\0" not in text


@functools.lru_cache(maxsize=1024)
def compiled(text: bytes, filename: str) -> CodeType:
    """Compiled with each call's arguments passed through ON_ARGUMENT, which so sees the paths that C code is given."""
    tree = ast.parse(text, filename)
    # Numba compiles bytecode, and would not know the name.
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Call) and b"numba" not in text]:
        if getattr(node.func, "attr", None) not in _ON_TEXT:
            node.args = [*map(_observed, node.args)]
            for keyword in node.keywords:
                keyword.value = _observed(keyword.value) if keyword.arg else keyword.value
    return compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)


def _observed(node: ast.expr) -> ast.expr:
    never_a_path = ast.Starred | ast.Lambda | ast.GeneratorExp | ast.Compare | ast.UnaryOp | ast.Tuple | ast.Dict
    if isinstance(node, never_a_path) or (
        isinstance(node, ast.Constant) and not {".", "/"} & {*(_text_of(node) or "")}
    ):
        return node
    return ast.copy_location(ast.Call(ast.Name(ON_ARGUMENT, ast.Load()), [node], []), node)
