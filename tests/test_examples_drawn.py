"""What Hypothesis draws does not depend on the tests that ran before."""

from hypothesis import given, settings
from hypothesis import strategies as st


def test_an_import_changes_no_example(tmp_path, monkeypatch):
    drawn = []

    @settings(max_examples=30)
    @given(st.lists(st.binary(), min_size=10, max_size=10))
    def draw(values):
        drawn.append(values)

    draw()
    before = drawn.copy()
    drawn.clear()
    (tmp_path / "literals.py").write_text(f"VALUES = {[b'value %d' % each for each in range(500)]}")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("literals")
    draw()
    assert drawn == before
