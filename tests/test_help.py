"""`help` tells of every public name, and docs/api.md says the same."""

import dataclasses
import doctest
import importlib
import inspect
import pydoc
import re
import sys
import typing

import pytest

import rnnprims as rp
from docs import make_api
from tests.test_public_api import MODULES


@pytest.fixture(scope="module")
def public():
    """Each object on the page, by the name that it has there."""
    for needed in ("torch", "onnx", "onnxruntime", "jax"):
        pytest.importorskip(needed)
    return {name: v for _, _, objects in make_api.sections() for name, v in objects.items()}


def routines(public):
    for name, value in public.items():
        if not inspect.isclass(value):
            yield name, value
            continue
        if make_api.is_constructed(name, value):
            yield name, value.__init__
        for key, member in make_api.members(value).items():
            yield f"{name}.{key}", getattr(member, "fget", member)


def test_help_opens_with_an_example_that_runs():
    assert rp.__doc__.splitlines()[2].startswith(">>> ")
    failed, attempted = doctest.testmod(rp, verbose=False)
    assert attempted and not failed


@pytest.mark.parametrize("name", MODULES)
def test_help_and_completion_show_every_exported_name(public, name):
    module = importlib.import_module(name)
    assert set(module.__all__) <= set(dir(module))


def test_help_shows_the_session_and_works_without_onnx_runtime(public, monkeypatch):
    module = importlib.import_module("rnnprims.onnx")
    assert "class InferenceSession" in pydoc.plaintext.document(module)
    monkeypatch.delitem(sys.modules, "rnnprims.onnx.session")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "class Backend" in pydoc.plaintext.document(module)


def test_the_api_page_is_that_of_the_docstrings(public):
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run python -m docs.make_api"


def test_the_api_page_has_every_exported_name(public):
    modules = map(importlib.import_module, MODULES)
    exported = {getattr(module, name) for module in modules for name in module.__all__}
    assert exported - set(public.values()) == {rp.cells}


def test_every_public_name_has_a_docstring_or_is_named_in_that_of_its_class(public):
    missing = [name for name, value in public.items() if not make_api.own_doc(value)]
    for name, cls in public.items():
        if inspect.isclass(cls):
            docs = {key: make_api.own_doc(m) for key, m in make_api.members(cls).items()}
            if dataclasses.is_dataclass(cls):
                docs |= {f.name: "" for f in dataclasses.fields(cls) if f.name[0] != "_"}
            told = re.findall(r"\w+", make_api.own_doc(cls))
            missing += [f"{name}.{key}" for key, doc in docs.items() if not (doc or key in told)]
    assert missing == []


def test_a_docstring_lists_no_argument_that_does_not_exist(public):
    for name, routine in routines(public):
        docs = [routine.__doc__, public[name].__doc__ if name in public else ""]
        sections = (inspect.cleandoc(doc or "").partition("Args:\n")[2] for doc in docs)
        entries = "\n".join(section.partition("\n\n")[0] for section in sections)
        listed = " ".join(re.findall(r"^    (\w[\w, ]*): ", entries, re.M)).replace(",", "").split()
        forms = routine, *typing.get_overloads(routine)
        assert set(listed) <= {key for f in forms for key in inspect.signature(f).parameters}, name


def test_no_public_signature_says_any(public):
    signatures = (make_api.signature(name, routine) for name, routine in routines(public))
    assert [text for text in signatures if re.search(r"\bAny\b", text)] == []
