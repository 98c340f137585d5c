"""YAML and JSON text to plain data and back, remembering the line of every key."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from trouper.errors import JobError, Key

MOST_BYTES = 2**20
MOST_DEPTH = 32
MOST_VALUES = 100_000  # counting each use of an alias

_TAG = "tag:yaml.org,2002:"
_TUPLE = "python/tuple"  # as PyYAML writes one
_DIGITS = r"[0-9][0-9_]*"
# What comes along from web pages and editors, and breaks the syntax somewhere after itself.
_PASTED = {
    r"^ *\u00a0|:\u00a0": "a no-break space; replace it with an ordinary one",
    r"^```": "a Markdown fence; remove it",
    r"^ *(//|/\*)": "a // or /* comment; start comments with #",
}


class _Resolver(yaml.resolver.BaseResolver):
    """Numbers as in YAML 1.2, so that 3e-4 is a number and 010 is ten. Dates and 1:30 stay text."""


for _name, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": rf"[-+]?{_DIGITS}|0x[0-9a-fA-F]+",
    "float": rf"[-+]?(?:(?:{_DIGITS}(?:\.[0-9_]*)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?|\.(?i:inf))|\.(?i:nan)",
    "merge": r"<<",
}.items():
    _Resolver.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = _Resolver.yaml_implicit_resolvers
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MOST_DEPTH + 1:
            event = self.peek_event()  # type: ignore[no-untyped-call]
            raise _Problem(event, f"nested more than {MOST_DEPTH} levels deep")
        try:
            return super().compose_node(parent, index)
        finally:
            self._depth -= 1


class _Decoder(yaml.reader.Reader):
    def check_printable(self, data: str) -> None:
        """`parse` does that, and can name the line."""


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either our reader or an ordinary one would take for something else."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        ambiguous = any(pattern.match(data) for _, pattern in _Resolver.yaml_implicit_resolvers[None])
        return self.represent_scalar(_TAG + "str", data, style="'" if ambiguous else None)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence(_TAG + ("seq" if isinstance(data, list) else _TUPLE), data, flow_style=True)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(tuple, _Dumper.represent_list)


class _Problem(yaml.MarkedYAMLError):
    def __init__(self, at: Any, problem: str) -> None:
        super().__init__(problem=problem, problem_mark=at.start_mark)


@dataclass(frozen=True)
class Parsed:
    data: Any
    lines: dict[Key, int]


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=False, width=10**6)


def decode(content: bytes, origin: str) -> str:
    if len(content) > MOST_BYTES:
        raise JobError(f"{origin}: a job may be {MOST_BYTES // 2**20} MiB at most; keep data in files of its own")
    try:
        return str(_Decoder(content).buffer).removesuffix("\0").removeprefix("\ufeff")
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise JobError(f"{origin}:{line}: the encoding is not UTF-8 or UTF-16; save the file as UTF-8") from None


def parse(text: str, origin: str, name_lines: bool = True) -> Parsed:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented by tabs, and has none inside its strings
    try:
        loader = _Loader(text)
        builder = _Builder(loader)
        node = loader.get_single_node()
        return Parsed(None if node is None else builder.build(node, ()), builder.lines)
    except yaml.reader.ReaderError as error:
        line, problem = text.count("\n", 0, error.position), f"the character U+{error.character:04X} can't be used"
        problem += "; remove it, or save the file as UTF-8"
    except yaml.MarkedYAMLError as error:
        line, problem = (error.problem_mark.line if error.problem_mark else 0), _explain(error, text)
    raise JobError(f"{origin}:{line + 1}: {problem}" if name_lines else f"{origin}: {problem}")


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = str(error.problem)
    if isinstance(error, _Problem):
        return problem
    for pattern, cause in _PASTED.items():
        if found := re.search(pattern, text, re.MULTILINE):
            return f"not valid YAML: line {text.count(chr(10), 0, found.start()) + 1} has {cause}"
    if "'\\t'" in problem:
        return "YAML doesn't allow a tab here; use spaces"
    if "another document" in problem:
        return "a second document starts here, and a file holds one job; remove the ---"
    if "mapping values are not allowed" in problem:
        return "a key can't start here; check the indentation, and that each colon above has a space after it"
    if "could not find expected ':'" in problem and error.context_mark:
        return f"line {error.context_mark.line + 1} needs a colon and a space after its key"
    begun = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"not valid YAML: {problem}{begun}"


def _can_be_key(value: Any) -> bool:
    return all(map(_can_be_key, value)) if isinstance(value, tuple) else not isinstance(value, list | dict)


class _Builder:
    def __init__(self, loader: _Loader) -> None:
        self.lines: dict[Key, int] = {}
        self._loader = loader
        self._values = 0

    def build(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MOST_VALUES:
            raise _Problem(node, f"more than {MOST_VALUES:,} values, counting each use of an alias")
        if depth > MOST_DEPTH:
            raise _Problem(node, f"nested more than {MOST_DEPTH} levels deep, or an alias holds itself")
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode) and kind in ("seq", _TUPLE):
            items = [self.build(item, (*key, i), depth + 1) for i, item in enumerate(node.value)]
            return items if kind == "seq" else tuple(items)
        if not isinstance(node, yaml.ScalarNode) or kind not in ("str", "int", "float", "bool", "null"):
            raise _Problem(node, f"the tag {node.tag} can't be used: a job is plain data")
        try:
            if kind == "str":  # JSON spells a character above U+FFFF as two escapes
                return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            if kind == "int":
                return int(node.value.replace("_", ""), 16 if "x" in node.value else 10)
            return self._loader.construct_object(node)
        except (ValueError, LookupError):
            raise _Problem(node, f"{node.value!r:.40} can't be read as {kind}") from None

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        first_lines: dict[Any, int] = {}
        for name_node, value_node in node.value:
            if name_node.tag == _TAG + "merge":
                for source in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(more := self.build(source, key, depth + 1), dict):
                        raise _Problem(name_node, "<< takes a mapping, or a list of them")
                    merged = more | merged
                continue
            name = self.build(name_node, key, depth + 1)
            if not _can_be_key(name):
                raise _Problem(name_node, "a key must be a word, not a list or a mapping")
            if name is None or isinstance(name, bool):
                name = name_node.value  # `on` and `null` are words here
            place: Any = (*key, name)
            if name in own:
                dotted = ".".join(map(str, place))
                raise _Problem(name_node, f"duplicate key {dotted}, first set on line {first_lines[name]}; keep one")
            own[name] = self.build(value_node, place, depth + 1)
            self.lines[place] = first_lines[name] = name_node.start_mark.line + 1
        return merged | own
