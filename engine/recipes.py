"""Recipe files: YAML, inheritance and command-line overrides.

Scalars are left as text until the schema says what they are. YAML's own guesses would turn the
folder `2024` into a number, the name `no` into False, and `1e-4` into a string.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .bounded_yaml import MAX_BYTES, MAX_DEPTH, BoundedLoader, Usage
from .errors import RunError

SHIPPED = Path(__file__).resolve().parents[1] / "configs"
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")

Tree = dict[str, Any]


class _Unquoted(str):
    """A scalar that was written without quotes, so it may stand for a number or a truth value."""


@dataclass(frozen=True)
class _Blank:
    """A missing value. It is an error unless an inheriting recipe or an override supplies one."""

    location: str


def infer_types(value: Any) -> Any:
    """Give types to values that no schema describes, such as a network's own arguments."""
    if isinstance(value, dict):
        return {str(key): infer_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [infer_types(item) for item in value]
    if not isinstance(value, _Unquoted):
        return value
    if _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return {"true": True, "false": False}.get(value.lower(), str(value))


def shipped_recipes() -> list[str]:
    return sorted(
        p.relative_to(SHIPPED).with_suffix("").as_posix() for p in SHIPPED.rglob("*.yaml")
    )


def find_recipe(name: str, folder: Path = Path()) -> Path:
    """The file `name` in `folder`, or else the shipped recipe of that name."""
    for path in (folder / Path(name).expanduser(), SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    raise RunError(
        f"{folder / name}: no such recipe file. Shipped recipes: {', '.join(shipped_recipes())}"
    )


def read_recipe(path: Path, heirs: tuple[Path, ...] = (), usage: Usage | None = None) -> Tree:
    """A recipe's keys, laid over those of its `base`. The size limits cover the whole chain."""
    usage = usage or Usage()
    if path in heirs:
        raise RunError(f"{path}: the recipe inherits from itself")
    if len(heirs) > MAX_DEPTH:
        raise RunError(f"{heirs[0]}: exceeds the limit of {MAX_DEPTH} levels of base recipes")
    with path.open("rb") as file:
        tree = _parse(file.read(MAX_BYTES + 1), str(path), usage) or {}
    if not isinstance(tree, dict):
        raise RunError(f"{path}: a recipe is a mapping of sections, such as `data:` and `model:`")
    base = tree.pop("base", None)
    if base is None:
        return tree
    if not isinstance(base, str):
        raise RunError(f"{path}: base must be one recipe's name or path")
    return merge(read_recipe(find_recipe(base, path.parent), (*heirs, path), usage), tree)


def apply_overrides(tree: Tree, overrides: Iterable[str]) -> Tree:
    """Lay `section.key=value` arguments over a recipe, and reject any value left blank."""
    changes: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise RunError(f"{override}: expected key=value, as in train.epochs=10")
        if key.count(".") >= MAX_DEPTH:
            raise RunError(f"{key[:80]}: exceeds the limit of {MAX_DEPTH} nesting levels")
        if not text.strip():  # As an unset shell variable leaves it.
            raise RunError(f"{key} has no value; {key}=null restores its default")
        # Only lists, mappings and quoted text are YAML: a path may hold `#` or `: `.
        is_yaml = text.startswith(tuple("[{'\""))
        value: Any = _parse(text, key, Usage()) if is_yaml else _scalar(text)
        for part in reversed(key.split(".")):
            value = {part: value}
        changes = merge(changes, value)
    tree = merge(tree, changes)
    _reject_blanks(tree, "")
    return tree


def _reject_blanks(value: Any, key: str) -> None:
    if isinstance(value, _Blank):
        raise RunError(
            f"{value.location}: {key} has no value. Set one, remove the line, "
            "or write null for the default"
        )
    if isinstance(value, dict):
        for name, item in value.items():
            _reject_blanks(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _reject_blanks(item, f"{key}[{index}]")


def overridden_keys(overrides: Iterable[str]) -> list[str]:
    """The full keys that they set: `task={sigma: 3}` sets `task.sigma`."""

    def leaves(tree: Tree, prefix: str) -> Iterator[str]:
        for key, value in tree.items():
            is_branch = isinstance(value, dict) and value
            yield from leaves(value, f"{prefix}{key}.") if is_branch else [prefix + key]

    return list(leaves(apply_overrides({}, overrides), ""))


def merge(base: Tree, changes: Tree) -> Tree:
    """Merge mappings in depth. One that names another `kind` starts afresh."""
    if "kind" in base and changes.get("kind", base["kind"]) != base["kind"]:
        return changes
    merged = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_mappings else value
    return merged


def dump_recipe(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that `infer_types` would take for a number, such as `1e-4`."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"{_NUMBER.pattern}$"), None)


class _Loader(BoundedLoader):
    def __init__(self, stream: bytes | str, origin: str, usage: Usage) -> None:
        super().__init__(stream, usage)
        self._origin = origin

    def construct_document(self, node: Any) -> Any:
        entries = node.value if isinstance(node, yaml.MappingNode) else []
        self._inherits = any(key.value == "base" for key, _ in entries)
        return super().construct_document(node)

    def construct_scalar(self, node: Any) -> Any:
        if not (node.style or node.value):
            return _Blank(f"{self._origin}, line {node.start_mark.line + 1}")
        return node.value if node.style else _scalar(node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                problem = "a key must be a plain name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.value in mapping:
                problem = f"the key {key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            # Commenting out a section's last key would otherwise discard all that it inherits.
            if self._inherits and value.value == "" and not value.style:
                problem = (
                    f"{key.value} has no value. Remove the line to keep what base sets, "
                    "or write null to restore the default"
                )
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            mapping[key.value] = self.construct_object(value, deep=True)
        return mapping


def _scalar(text: str) -> str | None:
    return None if text in ("~", "null") else _Unquoted(text)


def _parse(source: bytes | str, origin: str, usage: Usage) -> Any:
    usage.byte_count += len(source)
    if usage.byte_count > MAX_BYTES:
        raise RunError(
            f"{origin}: exceeds the recipe size limit of {MAX_BYTES:,} bytes, with bases expanded"
        )
    try:
        document = _Loader(source, origin, usage).get_single_data()
        return None if isinstance(document, _Blank) else document
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RunError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise RunError(f"{origin}: not UTF-8 text ({str(error).splitlines()[0]})") from None
