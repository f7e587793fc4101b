"""YAML as people mean it: `4:00:00`, `no` and `007` are text, and `1e-5` is a number."""

import re
from pathlib import Path
from typing import Any

import yaml

from fl_lightning.errors import InputError, require
from fl_lightning.files import read_text

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 40
SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,30})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict = {}  # noqa: RUF012  # Replaces the parent's YAML 1.1 table.


for _name, _pattern in SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_name}", re.compile(f"({_pattern})$"), None)


def read_yaml(path: Path) -> Any:
    """Keys stay as they were written, and none may stand twice."""
    require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than the limit of 1 MiB")
    text = read_text(path)
    # Pasted from a web page. YAML would take it for part of a key, and complain further down.
    if found := re.search(r"^[ -]*\xa0|^[^#\n]*:\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, found.end()) + 1
        raise InputError(f"{path}, line {line}: replace the no-break space with a plain one")
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _inspect(root, path)
        return loader.construct_document(root)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{path} is not valid YAML: {reason}") from error


def _inspect(root: yaml.Node, path: Path) -> None:
    """Aliases count each time that they are used, since a few can stand for billions of values."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        require(count <= MAX_VALUES, f"{path} holds more than the limit of {MAX_VALUES:,} values")
        require(depth <= MAX_DEPTH, f"{path} is nested deeper than the limit of {MAX_DEPTH}")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for index, (key, value) in enumerate(node.value):
                where = f"{path}, line {key.start_mark.line + 1}"
                require(isinstance(key, yaml.ScalarNode), f"{where}: put this name in quotes")
                require(key.value not in seen, f"{where}: {key.value} is given twice")
                seen.add(key.value)
                if key.value != "<<":
                    text = yaml.ScalarNode("tag:yaml.org,2002:str", key.value, key.start_mark)
                    node.value[index] = text, value
                pending.append((value, depth + 1))
