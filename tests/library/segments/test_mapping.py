"""Finding the lease that an address lies in."""

import gc

import pytest

from shmtensor._segments.mapping import MappedSegment, find
from tests.daemon.state.test_costs import lines_run_by

SIZES = [1, 4095, 4096, 4097, 12_288, 100_000, (2 << 20) - 1, 2 << 20, 7 << 20]


def leased(size):
    mapping = MappedSegment(size)
    mapping.set_hold(None, 0)
    return mapping


def test_every_address_leads_to_its_own_mapping_until_that_dies():
    mappings = [leased(size) for size in SIZES * 5]
    for each in mappings:
        offsets = [*range(0, each.size, 4096), each.size - 1]
        assert {find(each.address + offset) for offset in offsets} == {each}
        assert each not in (find(each.address - 1), find(each.address + each.size))
    addresses = [each.address for each in mappings]
    del mappings, each
    assert {find(address) for address in addresses} == {None}


@pytest.fixture
def no_collections():
    """A collection runs finalizers and Hypothesis's callback, whose lines would be counted."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collections")
def test_a_search_runs_no_more_lines_among_more_mappings():
    def search_after_one_more():
        """A search first files the mappings that are new since the last."""
        find(0)
        mappings.append(leased(4096))
        return lines_run_by(lambda: find(0))

    mappings = [leased(size) for size in SIZES]
    with_filing = search_after_one_more()
    among_few = lines_run_by(lambda: find(0))
    mappings += [leased(size) for size in SIZES * 200]
    assert search_after_one_more() == with_filing
    assert lines_run_by(lambda: find(0)) == among_few
    # A hit at the very last try runs the lines of a miss, and then `part_at`.
    last_hit = among_few + lines_run_by(lambda: mappings[0].part_at(0))
    assert max(lines_run_by(lambda m=m: find(m.address)) for m in mappings) <= last_hit
