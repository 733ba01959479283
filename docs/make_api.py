"""Writes api.md from the docstrings: `python -m docs.make_api`. It needs torch, onnx, jax."""

import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
WIDTH = 100
HEAD = """# API

Every public name, as `help` shows it. The [glossary](glossary.md) defines the words. This page is
made from the docstrings by `python -m docs.make_api`, so change those and not the page."""

# Each section: its title, its module, and its names. The last of a module takes what is left of
# `__all__`. A name with a path is a class that the library returns, but does not export.
SECTIONS = [
    ("Networks", "rnnprims", """Network LSTM GRU RNN Stream network.layers:Pullback
        network.calibration:LayerReport"""),
    ("Importing and loading", "rnnprims", "from_torch from_onnx from_keras load from_flat to_flat"),
    ("Threads", "rnnprims", "set_num_threads get_num_threads"),
    ("Primitives", "rnnprims", """RnnDesc PrimitiveDesc reorder PackedWeights Primitive Result
        Gradients Quantization"""),
    ("Cells", "rnnprims.cells", """Lstm Gru Rnn LayerNormLstm LayerNormGru SLstm MinGru Sru
        Activation Cell Step TraceError"""),
    ("PyTorch", "rnnprims.torch", """swap_modules restore_modules LSTM GRU RNN LSTMCell GRUCell
        RNNCell Recurrent"""),
    ("JAX", "rnnprims.jax", "scan"),
    ("Keras", "rnnprims.keras", "swap_layers restore_layers"),
    ("ONNX", "rnnprims.onnx", """InferenceSession onnx.placement:NodePlacement recurrent_nodes
        onnx.importer:RecurrentNode Backend onnx.backend:PreparedModel"""),
]  # fmt: skip
# Classes whose instances only the library makes.
RETURNED = {"Gradients", "PackedWeights", "Result", "RnnConf", "Step", "Stream"}


def sections() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each section's title and module, and its objects under the names that a user writes."""
    last = {path: title for title, path, _ in SECTIONS}
    for title, path, listed in SECTIONS:
        module, names = importlib.import_module(path), listed.split()
        if last[path] == title:
            taken = " ".join(names for _, other, names in SECTIONS if other == path).split()
            names += [name for name in module.__all__ if name not in (*taken, "cells")]
        prefix = {"rnnprims": "rp", "rnnprims.cells": "cells"}.get(path, path)
        objects = {}
        for name in names:
            if ":" in name:
                objects[name.partition(":")[2]] = pkgutil.resolve_name(f"rnnprims.{name}")
            else:
                objects[f"{prefix}.{name}"] = getattr(module, name)
        yield title, module, objects


def members(cls: type) -> dict[str, Any]:
    """Its public methods and properties, except those that it shares with a base on the page."""
    shown = {value for _, _, objects in sections() for value in objects.values()}
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rnnprims")]
    shared = {key for base in shown.intersection(ours[1:]) for key in vars(base)} - {"__call__"}
    found = {}
    for base in ours:
        for key in vars(base) if base is cls or base not in shown else ():
            member, is_public = getattr(cls, key, None), key[0] != "_" or key == "__call__"
            is_code = (inspect.isroutine(member) and callable(member)) or isinstance(
                member, property
            )
            if is_public and is_code and key not in shared:
                found.setdefault(key, member)
    return found


def own_doc(value: Any) -> str:
    """Not one that is inherited, nor the signature that a dataclass takes for one."""
    doc = value.__doc__ or ""
    return "" if inspect.isclass(value) and doc.startswith(f"{value.__name__}(") else doc


def is_constructed(name: str, value: Any) -> bool:
    """Whether users call this class, with arguments that this package defines."""
    prefix, _, bare = name.rpartition(".")
    is_ours = (getattr(value.__init__, "__module__", None) or "").startswith("rnnprims")
    return bool(prefix) and bare not in RETURNED and is_ours


def type_name(hint: Any) -> str:
    text = hint if isinstance(hint, str) else inspect.formatannotation(hint)
    text = re.sub(r"\b(rnnprims|collections|typing|torch\.nn\.utils)(\.[a-z_]+)*\.|~", "", text)
    return text.replace("numpy.", "np.").replace("torch.Tensor", "Tensor")


def signature(name: str, function: Any) -> str:
    """As in the source, without `self`, and filled to the page's width."""
    found, words = inspect.signature(function), []
    for parameter in found.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        word = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if parameter.annotation is not parameter.empty:
            word += f": {type_name(parameter.annotation)}"
        if parameter.default is not parameter.empty:
            word += " = " + repr(parameter.default).replace("'", '"')
        words += [word] * (parameter.name != "self")
    result = type_name(found.return_annotation)
    has_result = found.return_annotation is not found.empty and function.__name__ != "__init__"
    end = f") -> {result}" if has_result else ")"
    text = f"{name}(" + ", ".join(word.replace(" ", "~") for word in words) + end.replace(" ", "~")
    return textwrap.fill(text, WIDTH, subsequent_indent="    ", break_long_words=False).replace(
        "~", " "
    )


def filled(text: str, first: str = "") -> str:
    return textwrap.fill(
        " ".join(text.split()), WIDTH, initial_indent=first, subsequent_indent=" " * len(first),
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def markdown(doc: str) -> Iterator[str]:
    """A docstring's paragraphs. A title over indented `name: text` entries becomes a list."""
    for block in re.split(r"\n\n|\n(?=\w[\w ]*:\n    )", inspect.cleandoc(doc)):
        title, _, body = block.partition("\n")
        entries = [e.partition(": ") for e in re.split(r"\n(?=\S)", textwrap.dedent(body))]
        if block.startswith(">>>"):
            yield f"```pycon\n{block}\n```"
        elif block.startswith("    "):
            yield f"```text\n{textwrap.dedent(block)}\n```"
        elif title == "Returns:":
            yield filled(f"Returns {body}")
        elif not (title.endswith(":") and body.startswith("    ")):
            yield from filter(None, [filled(block)])
        elif all(re.fullmatch(r"[\w*., ]+", names) and text for names, _, text in entries):
            yield from [title] * (title != "Args:")
            items = ("`" + names.replace(", ", "`, `") + f"`: {text}" for names, _, text in entries)
            yield "\n".join(filled(item, "- ") for item in items)
        else:
            yield f"{filled(title)}\n\n```text\n{textwrap.dedent(body)}\n```"


def is_brief(value: Any) -> bool:
    """Whether a row of a table can hold it."""
    return isinstance(value, property) or (
        inspect.isroutine(value)
        and "\n\n" not in own_doc(value)
        and len(inspect.signature(value).parameters) <= 3
    )


def table(title: str, values: dict[str, Any]) -> Iterator[str]:
    rows = []
    for name, value in values.items():
        if isinstance(value, property):
            form = f"{name}: {type_name(value.fget.__annotations__['return'])}"
        else:
            form = signature(name, value)
        cells = (" ".join(text.split()).replace("|", r"\|") for text in (form, own_doc(value)))
        rows.append("| `{}` | {} |".format(*cells))
    if rows:
        yield "\n".join([f"| {title} | Meaning |", "|---|---|", *rows])


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if not inspect.isclass(value):
        yield f"```text\n{signature(name, value)}\n```"
        yield from markdown(own_doc(value))
        return
    if is_constructed(name, value):
        yield f"```text\n{signature(name, value.__init__)}\n```"
    yield from markdown(own_doc(value))
    if is_constructed(name, value):
        yield from markdown(own_doc(value.__init__))
    documented = {key: member for key, member in members(value).items() if own_doc(member)}
    for key in sorted(documented, key=lambda key: key != "__call__"):
        if not is_brief(member := documented[key]):
            yield f"```text\n{signature(f'{value.__name__}.{key}', member)}\n```"
            yield from markdown(own_doc(member))
    yield from table("Member", {key: m for key, m in documented.items() if is_brief(m)})


def blocks() -> Iterator[str]:
    yield HEAD
    yield " · ".join(f"[{t}](#{t.lower().replace(' ', '-')})" for t, _, _ in SECTIONS)
    introduced = {package := importlib.import_module("rnnprims")}
    yield from markdown(own_doc(package))
    for title, module, objects in sections():
        yield f"## {title}"
        if module not in introduced:
            introduced.add(module)
            yield from markdown(own_doc(module))
        functions = {n: v for n, v in objects.items() if inspect.isfunction(v)}
        brief = functions if title in ("Threads", "Cells") else {}
        for name, value in objects.items():
            if name not in brief:
                yield from entry(name, value)
        if brief and len(brief) < len(objects):
            yield "### Functions"
        yield from table("Function", brief)


def page() -> str:
    """A list of arguments that the page has had already becomes a link."""
    kept, first_under, name = [], {}, ""
    for block in blocks():
        name = block.strip("#` ") if block.startswith("### ") else name
        if block.count("\n- ") > 1 and (owner := first_under.setdefault(block, name)) != name:
            block = f"The arguments are as in [`{owner}`](#{owner.lower().replace('.', '')})."
        kept.append(block)
    return "\n\n".join(kept) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
