"""The reference is built from docstrings, so each public class has an example, and it is true."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

PACKAGES = ("", ".callbacks", ".data", ".errors", ".hooks", ".metrics", ".models")
# A statement that runs one of these prints timings and paths, which examples leave out.
COMMAND = re.compile(r"(\.(fit|validate|test|predict|export|partition)|run_study)\(")
ASSIGNMENT = re.compile(r"\w+(, \w+)* = ")
DEFINITION = re.compile(r"def (\w+)\(")

pytestmark = pytest.mark.usefixtures("without_figures")


def public(is_wanted):
    modules = [import_module(f"fl_lightning{package}") for package in PACKAGES]
    found = {getattr(module, name): name for module in modules for name in module.__all__}
    return [pytest.param(value, id=name) for value, name in found.items() if is_wanted(value)]


def allow_progress(examples):
    """Let an assignment print anything, if it runs a command, directly or through a function.

    It has no value to show, and still fails if it raises. All other output must match.
    """
    functions = []
    for example in examples:
        source = example.source
        if COMMAND.search(source) or any(f"{name}(" in source for name in functions):
            if definition := DEFINITION.match(source):
                functions.append(definition[1])
            elif ASSIGNMENT.match(source) and not example.want:
                example.want = "..."


def failures(docstring, name="example"):
    """Doctest's report, which is empty if all examples pass. They start with no name defined."""
    test = doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, name, None, 0)
    allow_progress(test.examples)
    report = []
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    runner.run(test, out=report.append)
    return "".join(report)


def require_true_examples(owner):
    if report := failures(owner.__doc__ or "", owner.__qualname__):
        pytest.fail(report, pytrace=False)


@pytest.mark.slow
@pytest.mark.parametrize("cls", public(inspect.isclass))
def test_a_public_class_has_an_example_that_runs(cls):
    docstring = inspect.cleandoc(cls.__doc__ or "")
    assert ">>> " in docstring.partition("\nExamples:\n")[2], f"{cls.__name__} has no example"
    for owner in (cls, *filter(inspect.isfunction, vars(cls).values())):
        require_true_examples(owner)
    # An example is pasted into a prompt, in a folder that holds the reader's own files.
    assert not re.search(r"^ *\.\.\.\n *\.\.\. ", docstring, re.MULTILINE)
    assert {path.name for path in Path().iterdir()} <= {"runs"}


@pytest.mark.parametrize("function", public(inspect.isfunction))
def test_a_public_functions_examples_run(function):
    require_true_examples(function)


@pytest.mark.parametrize(
    ("statements", "passes"),
    [
        (">>> result = Trainer().fit()\n>>> result\n1", True),
        (">>> def run(): return Trainer().fit()\n>>> a, b = run(), run()\n>>> a + b\n2", True),
        (">>> result = Trainer().fit()\n>>> result\n2", False),
        (">>> result = Trainer().fit('too many arguments')", False),
        (">>> Trainer().fit()", False),
        (">>> result = print('not from a command')", False),
    ],
)
def test_only_a_commands_progress_goes_unchecked(statements, passes):
    trainer = ">>> class Trainer:\n...     def fit(self): return print('Round 1/1') or 1\n"
    assert (not failures(trainer + statements)) == passes
