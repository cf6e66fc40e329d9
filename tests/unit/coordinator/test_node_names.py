"""Display names of nodes, and lookup by name or ID."""

from hypothesis import given
from hypothesis import strategies as st

from coordinator import node_names

IDS = st.text("abAB12", min_size=8, max_size=8).map("12D3KooW".__add__)
NAMES = st.sampled_from(["pi", "PI", "desk", "pi@abab", "a@b", "abab"]) | st.text(min_size=1).filter(
    lambda name: name == name.strip()
)


@given(st.lists(st.tuples(IDS, NAMES), max_size=8, unique_by=lambda pair: pair[0].lower()))
def test_display_name_identifies_one_node(pairs):
    display_names = node_names.disambiguate_names(dict(pairs))
    assert display_names == node_names.disambiguate_names(dict(reversed(pairs)))
    for id, name in display_names.items():
        assert (
            node_names.find_matching_ids(f" {name} ", display_names)
            == node_names.find_matching_ids(id, display_names)
            == [id]
        )


def test_suffix_disambiguates_equal_names():
    one, two, three = "12D3KooWKq7xAAAA", "12D3KooWb9TzBBBB", "12D3KooWCCCCCCCC"
    display_names = node_names.disambiguate_names({one: "pi", two: "Pi", three: "desk"})
    assert list(display_names.values()) == ["pi@Kq7x", "Pi@b9Tz", "desk"]
    assert node_names.find_matching_ids("PI", display_names) == [one, two]
    for query in ("pi@kq7x", "Kq7x", "12D3KooWKq7xA"):
        assert (
            node_names.find_matching_ids(query, display_names)
            == node_names.find_matching_ids(query, {one: "pi"})
            == [one]
        )
    assert not any(
        node_names.find_matching_ids(query, display_names) for query in ("", "12D3KooW", "Kq", "desk@Kq7x", "de")
    )
