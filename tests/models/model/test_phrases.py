"""Matching phrases to attribute names."""

import numpy as np
import pytest

from zerobit.model.phrases import match_attributes
from zerobit_service.demo.drawings import DRAWING_CLASSES

COLOR_NAMES = [
    f"has_{part}_color::{color}" for part in ("wing", "crown", "primary") for color in ("black", "grey", "red")
]
NAMES = [*COLOR_NAMES, "has_size::large_(16_-_32_in)", "has_size::very_large", "tapered", "stripes", "longneck"]


@pytest.mark.parametrize(
    ("phrase", "expected", "expected_unmatched"),
    [
        ("Red head, black wings", {COLOR_NAMES[5]: True, COLOR_NAMES[0]: True}, []),
        (
            "black and gray wings but no red crown",
            {COLOR_NAMES[0]: True, COLOR_NAMES[1]: True, COLOR_NAMES[5]: False},
            [],
        ),
        ("a red bird", {COLOR_NAMES[8]: True}, ["bird"]),
        ("very large", {"has_size::very_large": True}, []),
        ("large, striped, without a long neck", {NAMES[9]: True, "stripes": True, "longneck": False}, []),
        ("webbed feet", {}, ["webbed", "feet"]),
    ],
)
def test_phrase_matches_attributes(phrase, expected, expected_unmatched):
    assert match_attributes(NAMES, phrase) == (expected, expected_unmatched)


COLORS = ("black", "blue", "brown", "red", "white", "yellow")
BIRD_NAMES = [
    *(f"has_{part}_color::{color}" for part in ("wing", "crown", "eye", "beak", "primary") for color in COLORS),
    *(f"has_head_pattern::{value}" for value in ("capped", "masked", "crested", "eyering", "eyeline", "malar")),
    *("has_primary_size::small_(5_-_9_in)", "has_primary_size::large_(16_-_32_in)"),
    "has_beak_shape::curved_(up_or_down)",
]
MAMMAL_NAMES = [
    "black",
    "white",
    "spots",
    "stripes",
    "big",
    "small",
    "horns",
    "longneck",
    "flys",
    "swims",
    "agility",
    "hibernate",
    "hunter",
    "fish",
]


@pytest.fixture(params=["synthetic", "real"])
def load_names(request):
    """A function that returns `names`, or all the attribute names of the real dataset that they are taken from."""

    def load_attribute_names(names, dataset_name):
        if request.param == "synthetic":
            return names
        with np.load(request.getfixturevalue("data_dir") / f"{dataset_name}.npz") as archive:
            return archive["attribute_names"].tolist()

    return load_attribute_names


def format_matches(matches):
    """Abbreviate `{"has_wing_color::red": False}` as "-wing:red"."""
    return {
        "-" * (not value) + name.removeprefix("has_").replace("_color", "").replace("::", ":").partition("_(")[0]
        for name, value in matches.attributes.items()
    }, " ".join(matches.unmatched_words)


@pytest.mark.parametrize(
    ("phrase", "expected", "expected_unmatched"),
    [
        ("red cap", "head_pattern:capped crown:red", ""),
        ("the cap is red", "head_pattern:capped crown:red", ""),
        ("black-capped bird", "head_pattern:capped crown:black", "bird"),
        ("black mask", "head_pattern:masked", "black"),
        ("black and white mask", "head_pattern:masked", "black white"),
        ("white eyering", "head_pattern:eyering", "white"),
        ("white eye ring", "head_pattern:eyering", "white"),
        ("white eye stripe", "head_pattern:eyeline", "white"),
        ("black malar", "head_pattern:malar", "black"),
        ("small red crest", "head_pattern:crested", "small red"),
        ("yellow rump", "", "yellow rump"),
        ("large beak", "", "large beak"),
        ("large-billed", "", "large billed"),
        ("curved claws", "", "curved claws"),
        ("small crested bird", "head_pattern:crested primary_size:small", "bird"),
        ("small brown sparrow", "primary:brown primary_size:small", "sparrow"),
        ("small red-eyed bird", "eye:red primary_size:small", "bird"),
        ("yellow-billed", "beak:yellow", ""),
        ("black and white", "primary:black primary:white", ""),
        ("wings are black and white", "wing:black wing:white", ""),
        ("red cap black wings", "head_pattern:capped crown:red wing:black", ""),
        ("red body black wings", "primary:red wing:black", ""),
        ("reddish crown, bluish wings, whitish bill", "crown:red wing:blue beak:white", ""),
        ("no crest or mask", "-head_pattern:crested -head_pattern:masked", ""),
    ],
)
def test_value_applies_to_the_part_that_it_modifies(load_names, phrase, expected, expected_unmatched):
    matches = match_attributes(load_names(BIRD_NAMES, "cub100-dinov2"), phrase)
    assert format_matches(matches) == (set(expected.split()), expected_unmatched)


@pytest.mark.parametrize(
    ("phrase", "expected", "expected_unmatched"),
    [
        ("black and white stripes", "black white stripes", ""),
        ("small horns", "horns", "small"),
        ("big ears", "", "big ears"),
        ("big spotted cat", "big spots", "cat"),
        ("long neck, no stripes or spots", "longneck -stripes -spots", ""),
        ("flies, hunts fish", "flys hunter fish", ""),
        ("agile swimmer in hibernation", "agility swims hibernate", ""),
    ],
)
def test_ungrouped_attributes_match_inflected_words(load_names, phrase, expected, expected_unmatched):
    matches = match_attributes(load_names(MAMMAL_NAMES, "awa1-handcrafted"), phrase)
    assert format_matches(matches) == (set(expected.split()), expected_unmatched)


def test_demo_class_names_match_all_their_attributes():
    groups = "count", "pattern", "colour", "shape"
    names = sorted(
        {
            f"{group}: {value}"
            for drawing_class in DRAWING_CLASSES
            for group, value in zip(groups, drawing_class, strict=True)
        }
    )
    for drawing_class in DRAWING_CLASSES:
        matches = match_attributes(names, drawing_class.name)
        assert (len(matches.attributes), matches.unmatched_words) == (4, []), drawing_class.name
