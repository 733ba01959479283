"""Whatever a caller could write against data/public_api.json must keep working.

Additions pass. `python -m tests.test_public_api` pins them too, and refuses if anything broke.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest

import rnnprims as rp
from rnnprims.primitive.backward import Backward
from rnnprims.primitive.forward import Forward

PINNED = Path(__file__).parent / "data/public_api.json"
MODULES = {
    "rnnprims": None,
    "rnnprims.cells": None,
    "rnnprims.torch": "torch",
    "rnnprims.onnx": "onnx",
    "rnnprims.jax": "jax",
    "rnnprims.keras": None,
}
# What `Primitive(pd)` returns is public only in how it is called.
CALLS = {"forward primitive": Forward.__call__, "backward primitive": Backward.__call__}
# Classes whose instances only the library makes.
RETURNED = {"Gradients", "PackedWeights", "Result", "RnnConf", "Step", "Stream"}


def signature(function):
    """As words: `name`, `name=default`, `*name`, `**name`, and a `*` before keyword-only ones."""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    words = [str(parameter) for parameter in bare]
    keywords = [parameter.kind is parameter.KEYWORD_ONLY for parameter in bare]
    if any(keywords):
        words.insert(keywords.index(True), "*")
    return words


def members(name, cls):
    """Those that this package defines, each with its signature or None."""
    if dataclasses.is_dataclass(cls):
        fields = [field.name for field in dataclasses.fields(cls)]
        yield from ((f"{name}.{field}", None) for field in fields if not field.startswith("_"))
    for base in cls.__mro__[::-1]:
        for key in vars(base) if base.__module__.startswith("rnnprims") else ():
            if not key.startswith("_") or key in ("__init__", "__call__"):
                member = getattr(cls, key, None)
                yield f"{name}.{key}", signature(member) if callable(member) else None


def surface(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = signature(value) if inspect.isfunction(value) else None
        if inspect.isclass(value):
            found |= members(name, value)
        if name in RETURNED:
            del found[f"{name}.__init__"]
    if module is rp:
        found |= {name: signature(function) for name, function in CALLS.items()}
    return found


def accepts_all_calls_of(new, old):
    def split(words):
        end = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
        return words[:end], [word for word in words[end:] if word != "*"]

    def serves(ours, theirs):  # an argument may gain a default
        return theirs in (ours, ours.partition("=")[0])

    (old_positional, old_rest), (positional, rest) = split(old), split(new)
    added = [word for word in positional + rest if not any(serves(word, o) for o in old)]
    return (
        len(positional) >= len(old_positional)
        and all(map(serves, positional, old_positional))
        and all(any(serves(word, kept) for word in positional + rest) for kept in old_rest)
        and all("=" in word or word.startswith("*") for word in added)
    )


def broken(pinned, found):
    return {
        name: (old, found.get(name, "missing"))
        for name, old in pinned.items()
        if name not in found
        or (old is None) != (found[name] is None)
        or (old is not None and not accepts_all_calls_of(found[name], old))
    }


@pytest.mark.parametrize("module", MODULES)
def test_what_was_public_still_takes_the_same_calls(module):
    if MODULES[module]:
        pytest.importorskip(MODULES[module])
    assert broken(json.loads(PINNED.read_text())[module], surface(module)) == {}


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 c=2 * e=4 **others", True),
        ("a b=1 d * c=2", False),
        ("a b=1 * c=2 d", False),
        ("a d=3 b=1 * c=2", False),
        ("x b=1 * c=2", False),
        ("a b=2 * c=2", False),
        ("a b * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=1", False),
    ],
)
def test_only_additions_count_as_compatible(new, compatible):
    assert accepts_all_calls_of(new.split(), ["a", "b=1", "*", "c=2"]) == compatible


def test_no_other_module_exports_a_name():
    package = Path(rp.__file__).parent
    exporting = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in package.rglob("*.py")
        if "__all__ = [" in path.read_text()
    }
    assert exporting == set(MODULES)


def pin():
    before, sections = json.loads(PINNED.read_text()) if PINNED.exists() else {}, []
    for module in MODULES:
        found = surface(module)
        if changes := broken(before.get(module, {}), found):
            raise SystemExit(f"{module} has changes that break callers: {changes}")
        lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(found.items()))
        sections.append(f'"{module}": {{\n{lines}\n}}')
    PINNED.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    pin()
