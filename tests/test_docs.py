"""The manual's code and the docstrings' examples run, links lead somewhere, and the reference is
current.

A page's ``python`` blocks run in order, in one namespace. A ``py`` block is a whole program.
"""

import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import jmcmc
from docs import build_reference
from jmcmc.kernels.proposals import Proposal

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HAND_WRITTEN = [page for page in PAGES if page != build_reference.PAGE]
ON_TWO_DEVICES = ROOT / "docs" / "scale.md"
STRICT = "import jmcmc, warnings; warnings.simplefilter('error', jmcmc.SamplingWarning)"


def blocks(page, language):
    """Each block, after as many blank lines as make its line numbers those of the page."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, block.start(1)) + block[1]


def run_in_child(*sources):
    """JAX fixes its devices when it starts."""
    program = "\n".join([STRICT, *(f"exec({source!r})" for source in sources)])
    subprocess.run([sys.executable, "-"], input=program, encoding="utf-8", check=True)


@pytest.mark.parametrize("page", HAND_WRITTEN, ids=lambda page: page.stem)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for program in blocks(page, "py"):
        run_in_child(program)
    if page == ON_TWO_DEVICES:
        monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
        run_in_child(*blocks(page, "python"))
    else:
        namespace = {"__name__": page.stem}
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), namespace)


def docstrings_with_examples():
    for found in pkgutil.walk_packages(jmcmc.__path__, "jmcmc."):
        docstrings = doctest.DocTestFinder().find(importlib.import_module(found.name))
        yield from (docstring for docstring in docstrings if docstring.examples)


class OutputIfShown(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


@pytest.mark.parametrize("docstring", list(docstrings_with_examples()), ids=lambda test: test.name)
def test_docstring_examples_run(docstring):
    """An example may use the names of its module, and these."""
    docstring.globs |= {
        "eqx": eqx,
        "jax": jax,
        "jmcmc": jmcmc,
        "jnp": jnp,
        "key": jax.random.key(0),
    }
    runner, report = doctest.DocTestRunner(OutputIfShown(), False, doctest.ELLIPSIS), []
    assert not runner.run(docstring, out=report.append).failed, "".join(report)


def test_no_docstring_example_is_overlooked():
    written = sum(path.read_text("utf-8").count(">>> ") for path in ROOT.glob("jmcmc/**/*.py"))
    assert written == sum(len(docstring.examples) for docstring in docstrings_with_examples())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_is_current():
    is_current = build_reference.PAGE.read_text(encoding="utf-8") == build_reference.reference()
    assert is_current, "Run python -m docs.build_reference."


def public_names(module):
    """Of the functions, kernels, proposals and supports."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value)
        elif not inspect.isclass(value) or {jmcmc.Kernel, Proposal} & set(value.__mro__[1:]):
            yield name


def test_the_timing_command_leaves_out_no_public_name():
    cases = "".join(path.read_text("utf-8") for path in ROOT.glob("benchmarks/interfaces/*.py"))
    assert set(public_names(jmcmc)) - set(re.findall(r"(?<!by_hand)\.(\w+)", cases)) == set()


def test_importing_leaves_heavy_packages_alone():
    heavy = {"arviz", "blackjax", "matplotlib", "numpyro", "optax", "scipy.stats", "tqdm"}
    program = f"import sys, jmcmc; print(sorted(sys.modules.keys() & {heavy}))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
