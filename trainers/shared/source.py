"""Changes a trainer's source file, at places that are found by name."""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainers.shared.errors import CheckError


@contextmanager
def edit(path: Path) -> Iterator["Place"]:
    """Give the whole file as a `Place`, and write it back. Its comments are lost."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    yield Place(tree, tree, path.name)
    path.write_text(ast.unparse(ast.fix_missing_locations(tree)) + "\n", encoding="utf-8")


class Place:
    """A node of a syntax tree.

    A search looks inside the node, and must have exactly one result, unless `index` picks one of
    several in the order of the source. A name matches the end of a dotted name too.
    """

    def __init__(self, node: ast.AST, tree: ast.Module, description: str) -> None:
        self.node = node
        self._tree = tree
        self._description = description

    # Searches

    def definition(self, name: str) -> "Place":
        """A function or a class."""
        kinds = ast.FunctionDef | ast.ClassDef
        return self.find(f"`{name}`", lambda node: isinstance(node, kinds) and node.name == name)

    def assignment(self, name: str, index: int | None = None) -> "Place":
        def matches(node):
            if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
                return False
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            return any(_is_named(each, name) for t in targets for each in getattr(t, "elts", [t]))

        return self.find(f"assignment to `{name}`", matches, index)

    def call(self, name: str, index: int | None = None) -> "Place":
        def matches(node):
            return isinstance(node, ast.Call) and _is_named(node.func, name)

        return self.find(f"call of `{name}`", matches, index)

    def loop_over(self, name: str, index: int | None = None) -> "Place":
        """A `for` loop with this name anywhere in what it iterates over."""

        def matches(node):
            return isinstance(node, ast.For) and any(
                _is_named(each, name) for each in ast.walk(node.iter)
            )

        return self.find(f"loop over `{name}`", matches, index)

    def dict_with(self, key: str, index: int | None = None) -> "Place":
        def matches(node):
            return isinstance(node, ast.Dict) and key in [getattr(k, "value", 0) for k in node.keys]

        return self.find(f"dict with the key `{key}`", matches, index)

    def find(self, what: str, matches: Callable[[ast.AST], bool], index: int | None = None):
        found = [node for node in _in_order(self.node) if matches(node)]
        if not (len(found) == 1 if index is None else -len(found) <= index < len(found)):
            raise CheckError(
                f"{self._description}: {len(found)} results for the {what}. "
                "The checkout may be at another commit than the one that the docs describe."
            )
        return Place(found[index or 0], self._tree, f"{self._description}, {what}")

    def enclosing(self, kind: type[ast.AST]) -> "Place":
        """The nearest node of this kind, such as `ast.If`, that is or holds this one."""
        around = [
            node
            for node in _in_order(self._tree)
            if isinstance(node, kind) and self.node in ast.walk(node)
        ]
        if not around:
            raise CheckError(f"{self._description}: it is not inside any `{kind.__name__}`.")
        return Place(around[-1], self._tree, self._description)

    # Changes to the statement that is or holds this node

    def replace(self, code: str) -> None:
        body, at = self._position()
        body[at : at + 1] = ast.parse(code).body

    def remove(self) -> None:
        self.replace("pass")

    def insert_before(self, code: str) -> None:
        body, at = self._position()
        body[at:at] = ast.parse(code).body

    def insert_after(self, code: str) -> None:
        body, at = self._position()
        body[at + 1 : at + 1] = ast.parse(code).body

    # Changes inside this node

    def prepend(self, code: str) -> None:
        """Add code at the start of a file, function or loop, but after any `__future__` import."""
        body = self.node.body
        future = [at for at, each in enumerate(body) if getattr(each, "module", "") == "__future__"]
        at = max(future, default=-1) + 1
        body[at:at] = ast.parse(code).body

    def append(self, code: str) -> None:
        self.node.body += ast.parse(code).body

    def after_imports(self, code: str) -> None:
        body = self.node.body
        last = max(
            i for i, each in enumerate(body) if isinstance(each, ast.Import | ast.ImportFrom)
        )
        body[last + 1 : last + 1] = ast.parse(code).body

    def add_entries(self, code: str) -> None:
        """Add the entries of the dict in `code` to this dict."""
        entries = ast.parse(code, mode="eval").body
        self.node.keys += entries.keys
        self.node.values += entries.values

    def _position(self) -> tuple[list[ast.stmt], int]:
        statement = self.enclosing(ast.stmt).node
        values = (value for node in ast.walk(self._tree) for _, value in ast.iter_fields(node))
        body = next(each for each in values if isinstance(each, list) and statement in each)
        return body, body.index(statement)


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        yield from _in_order(child)


def _is_named(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and f".{ast.unparse(node)}".endswith(
        f".{name}"
    )
