import pytest

from examples import thesis
from tests.variates.fit import Z

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_every_value_matches_the_exact_one(capsys):
    rows = thesis.main()
    printed = capsys.readouterr().out
    assert len(rows) == 24
    for row in rows:
        assert row.name in printed
        assert abs(row.computed - row.exact) <= Z * row.stderr + 1e-5, row
