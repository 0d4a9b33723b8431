"""Derivation of a data set's classes from all of its masks."""

from collections.abc import Sequence

from convformer.data.class_matching import get_gray_labels, normalize_segment_name
from convformer.data.colours import BLACK, Colour, find_similar_colour, format_colour
from convformer.data.mask_values import MaskValues
from convformer.errors import InputError

FOREGROUND_NAME = "foreground"


def derive_classes(masks: Sequence[MaskValues]) -> dict[int, str]:
    """Return class names by label, such that `match_classes` reads every mask consistently.

    Raises:
        InputError: If the masks mix encodings whose classes cannot be matched.
    """
    if any(mask.segment_names for mask in masks):
        return _derive_from_segments(masks)
    if not _has_consistent_labels(masks):
        return _derive_from_colours(masks)
    labels = {label for mask in masks for label in mask.codes}
    is_one_colour = len({mask.colours[c] for mask in masks if mask.colours for c in mask.codes}) < 2
    is_16_bit_binary = len(labels) == 1 and min(labels) > 255 and all(m.is_raster for m in masks)
    if is_one_colour and (is_16_bit_binary or all(mask.is_binary for mask in masks)):
        return {1: FOREGROUND_NAME}
    return _name_labels(labels)


def _name_labels(labels: set[int]) -> dict[int, str]:
    return {label: f"label {label}" for label in labels}


def _has_consistent_labels(masks: Sequence[MaskValues]) -> bool:
    """Whether all masks store labels, and each palette index has the same colour everywhere."""
    palette_entries = {entry for mask in masks for entry in mask.colours.items()}
    plain_labels = {label for mask in masks if not mask.colours for label in mask.codes}
    # A PNG optimizer converts only some files of a grayscale data set to palette images.
    has_gray_palette = any(
        gray != index and gray in plain_labels
        for mask in masks
        for index, gray in get_gray_labels(mask).items()
    )
    is_consistent = len(dict(palette_entries)) == len(palette_entries) and not has_gray_palette
    return is_consistent and all(mask.has_labels for mask in masks)


def _derive_from_colours(masks: Sequence[MaskValues]) -> dict[int, str]:
    coloured_masks = [mask for mask in masks if mask.colours]
    plain_masks = [mask for mask in masks if not mask.colours]
    label_masks = [mask for mask in plain_masks if mask.get_visible_colours() is None]
    # If some files have the values 0 and 1, white is another binary encoding and not a colour.
    is_binary = bool(label_masks) and all(mask.is_binary for mask in plain_masks)
    colours = _merge_colours(coloured_masks if is_binary else masks)
    if len(colours) <= 1 and (is_binary or not label_masks):
        return {1: FOREGROUND_NAME}
    if not any(BLACK in mask.colours.values() for mask in coloured_masks):
        raise InputError(
            f"{coloured_masks[0].path} and the other colour masks have no black or transparent "
            "background. Make the background black or, if every colour is a class, list them as "
            f"in \"dataset.classes={{1: 'liver {format_colour(colours[0])}'}}\"."
        )
    if all(get_gray_labels(mask) or not mask.codes for mask in coloured_masks):
        labels = {gray for mask in coloured_masks for gray in get_gray_labels(mask).values()}
        return _name_labels(labels.union(*(mask.codes for mask in plain_masks)))
    if label_masks:
        raise _create_mixed_encoding_error(label_masks[0], coloured_masks[0], "colours")
    return dict(enumerate(map(format_colour, sorted(colours, reverse=True)), 1))


def _merge_colours(masks: Sequence[MaskValues]) -> list[Colour]:
    """List the masks' colours. Similar ones are one colour, unless a file has both of them."""
    entries = [
        (mask.colour_tolerance, sorted(set((mask.get_visible_colours() or {}).values())))
        for mask in masks
    ]
    merged: list[Colour] = []
    # The most exact files come first, and the result does not depend on the order of `masks`.
    for tolerance, colours in sorted(entries, key=lambda entry: (entry[0], -len(entry[1]), entry)):
        candidates = [colour for colour in merged if colour not in colours]
        merged += [
            colour
            for colour in colours
            if colour not in merged and not find_similar_colour(colour, candidates, tolerance)
        ]
    return merged


def _derive_from_segments(masks: Sequence[MaskValues]) -> dict[int, str]:
    """Name the classes after the segments. They keep their labels if all files agree on them."""
    entries = {entry for mask in masks for entry in mask.segment_names.items()}
    spellings = sorted((name for _, name in entries), reverse=True)
    names = {normalize_segment_name(name): name for name in spellings}
    pairs = {(label, names[normalize_segment_name(name)]) for label, name in entries}
    plain_masks = [mask for mask in masks if mask.codes and not mask.segment_names]
    if len(pairs) == len(dict(pairs)) == len(names) and all(mask.has_labels for mask in masks):
        if len(pairs) == 1 and all(mask.is_binary for mask in plain_masks):
            return dict(pairs)
        return _name_labels({label for mask in plain_masks for label in mask.codes}) | dict(pairs)
    if plain_masks:
        named_mask = next(mask for mask in masks if mask.segment_names)
        raise _create_mixed_encoding_error(plain_masks[0], named_mask, "segment names")
    return {label: names[key] for label, key in enumerate(sorted(names), 1)}


def _create_mixed_encoding_error(plain: MaskValues, other: MaskValues, encoding: str) -> InputError:
    return InputError(
        f"{plain.path} identifies classes by label, but files such as {other.path} identify them "
        f"by {encoding}. Save all masks in one way, or set dataset.classes to the labels with "
        f"their {encoding}."
    )
