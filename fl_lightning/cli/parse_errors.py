"""The parser's errors, which list every type that it tried, cut down to the line that matters."""

import re
from collections.abc import Iterable, Mapping

from fl_lightning.errors import InputError, suggestion
from fl_lightning.experiment.masks import without_masks

NOISE = re.compile(
    r"Parser key|Does not validate|Subtypes:|Errors:|Given value|Problem with given class_path"
    r"|Expected a <class 'NoneType'>|Expected a path but"
)
TYPE_NAMES = {"int": "a whole number", "float": "a number", "str": "text", "bool": "true or false"}


def one_line(error: BaseException, keys: Iterable[str], classes: Mapping[str, list[str]]) -> str:
    """`keys` are the options that exist, and `classes` the short names that some of them take."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, InputError):
        cause = cause.__cause__
    if cause:
        return str(cause)
    text = without_masks(str(error))
    key = ".".join(name for name in re.findall(r'Parser key "([^"]+)"', text) if name != "config")
    if found := re.search(
        r"unrecognized arguments: (?:--)?([^\s=]+)|accept option '([^']+)'", text
    ):
        unknown = found[1] or found[2]
        return f"unknown option {unknown}{suggestion(unknown, keys)}"
    if found := re.search(r"Option '([^']+)' is not accepted", text):
        owner = re.search(r"class_path[ =]'[\w.]*?(\w+)'", text)
        unknown = f"{key}.{found[1]}" if key else found[1]
        return f"unknown option {unknown}" + (f": {owner[1]} has no such setting" if owner else "")
    if found := re.search(r"arguments are required: (.+)", text):
        return f"{key}.{found[1]} is required".lstrip(".")
    if found := re.search(r"Expected a dot import path string: ([^\s.]+)", text):
        # A learning rate may also be a tensor.
        if "Expected a <class 'float'>" in text:
            return f"{key}: expected a number, not {found[1]}"
        key = key or next(iter(re.findall(r"--(\S+)\.help", text)), "")
        choices = "".join(f"{name}, " for name in classes.get(key, []))
        return f"{key}: unknown class {found[1]}. Give {choices and choices + 'or '}an import path"
    lines = [line.strip(" -") for line in text.splitlines()]
    reasons = dict.fromkeys(_readable(line) for line in lines if line and not NOISE.match(line))
    if len(reasons) > 1:
        reasons = {line: None for line in reasons if "to a subclass of" not in line} or reasons
    message = "; ".join(reasons).replace("; expected ", " or ") or lines[-1]
    given = re.search(r"Given value: (?!Namespace|NestedArg|\{)(.*)", text)
    if given and message.startswith("expected"):
        message += f", not {given[1]}"
    if "expected text" in message and re.search(r"Given value type: <class '(dict|list)'>", text):
        message += " (put text with a bracket or a colon in quotes)"
    return f"{key}: {message}" if key else message


def _readable(line: str) -> str:
    line = re.sub(r"a <class '(\w+)'>", lambda found: TYPE_NAMES.get(found[1], found[1]), line)
    line = re.sub(r"a typing\.Literal\[([^,]*?)\]", r"\1", line)
    line = re.sub(r"a typing\.Literal\[(.*?)\]", r"one of \1", line)
    line = line.replace("Expected ", "expected ").replace(". Got value:", ", not")
    return re.sub(r", not None$", ", not null", line)
