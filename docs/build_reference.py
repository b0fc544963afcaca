"""Write reference.md from the docstrings of the public names: python -m docs.build_reference"""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import jmcmc

PAGE = Path(__file__).with_name("reference.md")


def signature(function):
    """As written in the source, without annotations, so that no Python version changes it."""
    node = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return "(" + re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args)) + ")"


def constructor(cls):
    for base in cls.__mro__:
        if base.__module__.startswith("jmcmc") and "def __init__(" in inspect.getsource(base):
            return signature(vars(base)["__init__"])
    return ""


def markdown(docstring):
    text = inspect.cleandoc(docstring).replace("``", "`")
    text = re.sub(r"^(Args|Returns|Raises|Attributes):\n", r"\1:\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^    (\*{0,2}\w[\w, ]*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4,}", "  ", text, flags=re.MULTILINE)
    return re.sub(r"^>>>.*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)


def members(cls):
    """Documented fields, properties and methods, one line each."""
    body = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0].body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef):
            name, text = node.name, ast.get_docstring(node)
            member = getattr(cls, name, None)
            name += signature(member) if callable(member) and name[0] != "_" else ""
        elif isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
            name, text = node.target.id, following.value.value
        else:
            continue
        if text and name[0] != "_":
            summary = " ".join(text.split("\n\n")[0].split()).replace("``", "`")
            yield f"- `.{name}`: {summary}"


def entry(name, value):
    if inspect.isclass(value):
        call, details = constructor(value), "\n".join(members(value))
    else:
        call, details = signature(value) if callable(value) else "", ""
    parts = [f"### {name}", call and f"`{name}{call}`", markdown(value.__doc__), details]
    return "\n\n".join(part.strip() for part in parts if part)


def sections(title, module):
    public = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    yield f"## {title}"
    yield markdown(module.__doc__)
    yield from (entry(name, value) for name, value in public.items() if not inspect.ismodule(value))
    for name, value in public.items():
        if inspect.ismodule(value):
            yield from sections(f"{title}.{name}", value)


def reference():
    heading = "# Reference\n\nBuilt from the docstrings by `python -m docs.build_reference`."
    return "\n\n".join([heading, *sections("jmcmc", jmcmc)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
