"""A methods paragraph for a study, generated from the records of its runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from convformer.data.patches import DEFAULT_FOREGROUND_FRACTION
from convformer.data.preprocess import Preprocessing
from convformer.reporting.metrics import METRICS
from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.identification import (
    format_settings,
    get_presets,
    get_protocol,
)
from convformer.reporting.results.study import Study
from convformer.reporting.statistics import RESAMPLE_COUNT
from convformer.reporting.tables.notes import DATASET_NOTES, describe_baseline, describe_folds
from convformer.runs.differences import find_differing_settings
from convformer.runs.identity import FORMAT_1_VALUES

# A record that lacks one of these settings gets no description of its training.
_RECIPE_KEYS = {
    "scale.name",
    *(f"trainer.{key}" for key in ("batch_size", "learning_rate", "schedule", "weight_decay")),
    *(
        f"augmentation.{k}"
        for k in ("probability", "gamma", "rotation_degrees", "zoom", "contrast")
    ),
}
_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}
_SCHEDULES = {
    "constant": "constant",
    "cosine": "cosine decay",
    "linear": "linear warm-up and decay",
    "one_cycle": "peak of a one-cycle schedule",
}
_LOSSES = {
    "dice_cross_entropy": "cross-entropy plus Dice",
    "focal": "the focal loss",
    "tversky": "the Tversky loss",
}
_FLIPS = {"both": "horizontal and vertical"}


def describe_methods(study: Study, pseudonymizer: Pseudonymizer) -> str:
    """Return one paragraph of plain text on the study's data, training and evaluation."""
    families: dict[tuple[Any, ...], list[RunGroup]] = {}
    for group in study.scored_groups:
        protocol = get_protocol(group.results[0])
        if not group.variant.is_external and protocol.keys() >= _RECIPE_KEYS:
            families.setdefault(get_presets(protocol), []).append(group)
    sentences = list(_describe_data(study))
    for groups in families.values():
        sentences += _describe_training(groups, pseudonymizer)
    sentences += _describe_evaluation(study)
    return " ".join(sentences)


def _describe_data(study: Study) -> Iterator[str]:
    groups = study.scored_groups
    scores = [score for group in groups for score in group.replicates[0]]
    case_count, patient_count = len({s.case for s in scores}), len({s.patient for s in scores})
    yield (
        f"We segmented {_join_words(study.class_names)} in {study.dataset_label}, and report "
        f"{study.split} scores of {_count_items(case_count, 'case')} from "
        f"{_count_items(patient_count, 'patient')}."
    )
    yield from filter(None, [DATASET_NOTES.get(study.dataset_name.lower())])
    splits = [
        result.record.split
        for group in groups
        for result in group.finished_results
        if not group.variant.is_external
    ]
    if splits:
        counts = (
            f"{_format_range(len(split.get(key, [])) for split in splits)} for {purpose}"
            for key, purpose in (
                ("train", "training"),
                ("validation", "validation"),
                ("test", "testing"),
            )
        )
        yield f"The data was split by patient, with {_join_words(list(counts))} in each run."
    yield from describe_folds(study, groups)


def _describe_training(groups: Sequence[RunGroup], pseudonymizer: Pseudonymizer) -> Iterator[str]:
    """Describe the most common protocol of `groups`, and then how the others differ from it."""
    protocols = [get_protocol(group.results[0]) for group in groups]
    index = protocols.index(max(protocols, key=protocols.count))
    record = groups[index].record
    settings = {**FORMAT_1_VALUES, **protocols[index], **record.plan}
    models = (filter(None, [g.variant.backbone_label, g.variant.fix_label]) for g in groups)
    model_names = _join_words(list(dict.fromkeys(map(" + ".join, models))))
    seed_counts = _format_range(len({r.seed for r in g.finished_results}) for g in groups)
    yield (
        f"We trained {model_names} on 2D slices at the {settings['scale.name']} scale, with "
        f"{_count_items(seed_counts, 'seed')} for each configuration."
    )
    if record.plan:
        yield (
            "Resolution, input size, network depth, augmentation and training length were derived "
            "from each run's training split unless specified; the first run's values follow."
        )
    if record.data.preprocessing:
        preprocessing = Preprocessing(**record.data.preprocessing)
        yield (
            f"The input was {preprocessing.describe_resampling()}, and its intensities were "
            f"normalized by {preprocessing.describe_normalization()}."
        )
    yield from _describe_initialization(groups, settings)
    yield _describe_optimization(settings, pseudonymizer)
    yield from _describe_sampling(settings)
    yield _describe_augmentation(settings)
    yield from _describe_inference(settings)
    differences = find_differing_settings(protocols)
    labels = dict.fromkeys(
        label
        for difference in differences
        for label in format_settings(difference, pseudonymizer)
        if label not in format_settings(differences[index], pseudonymizer)
    )
    if labels:
        yield f"Other configurations, as labelled in the tables, used {_join_words(list(labels))}."


def _describe_initialization(
    groups: Sequence[RunGroup], settings: Mapping[str, Any]
) -> Iterator[str]:
    pretrained_groups = (g for g in groups if g.record.settings["backbone"].get("pretrained"))
    names = list(dict.fromkeys(group.variant.backbone_label for group in pretrained_groups))
    if settings.get("init_from"):
        yield "Training started from the weights of an earlier run."
    elif names:
        yield f"The encoder of {_join_words(names)} started from pretrained weights."


def _describe_optimization(settings: Mapping[str, Any], pseudonymizer: Pseudonymizer) -> str:
    loss = _LOSSES.get(settings["loss.name"], f"the loss {settings['loss.name']}")
    loss_settings = [
        f"{key.removeprefix('loss.')}={pseudonymizer.filter_setting(key, value)}"
        for key, value in settings.items()
        if key.startswith("loss.") and key != "loss.name" and value != FORMAT_1_VALUES.get(key)
    ]
    if settings["loss.name"] == "focal" and settings["loss.dice_weight"] == 1:
        loss_settings.append("dice_weight=1")  # absent from the settings, but not focal's default
    loss += f" ({', '.join(loss_settings)})" if loss_settings else ""
    optimizer = _OPTIMIZERS[settings["trainer.optimizer"]]
    if optimizer == "SGD":
        kind = "Nesterov momentum" if settings["trainer.nesterov"] else "momentum"
        optimizer += f" ({kind} {settings['trainer.momentum']:g})"
    if settings["trainer.muon"]:
        optimizer = f"Muon for the hidden weights and {optimizer} for the others"
    polynomial = f"polynomial decay with power {settings['trainer.polynomial_power']:g}"
    schedule = _SCHEDULES.get(settings["trainer.schedule"], polynomial)
    return (
        f"Training minimized {loss} for {_count_items(settings['trainer.epochs'], 'epoch')} with "
        f"{optimizer}, at a batch size of {settings['trainer.batch_size']}, a learning rate of "
        f"{settings['trainer.learning_rate']:g} ({schedule}) and a weight decay of "
        f"{settings['trainer.weight_decay']:g}."
    )


def _describe_sampling(settings: Mapping[str, Any]) -> Iterator[str]:
    if step_count := settings["trainer.epoch_steps"]:
        yield f"An epoch had {_count_items(step_count, 'step')}."
    fraction = settings["trainer.foreground_fraction"]
    if fraction is None and settings["dataset.patches"]:
        fraction = DEFAULT_FOREGROUND_FRACTION
    if fraction:
        yield f"Cases were drawn uniformly, and {100 * fraction:g}% of the samples on foreground."


def _describe_augmentation(settings: Mapping[str, Any]) -> str:
    values = {key.removeprefix("augmentation."): value for key, value in settings.items()}
    if not values["probability"]:
        return "No augmentation was used."
    steps = [f"rotation by up to {values['rotation_degrees']:g} degrees"]
    steps += (
        "{} from {:g} to {:g}".format(key, *values[key]) for key in ("zoom", "gamma", "contrast")
    )
    for key, name in (("shift", "shifts"), ("elastic", "elastic deformation")):
        steps += [f"{name} of up to {100 * values[key]:g}% of the side"] if values[key] else []
    if values["flip"] != "none":
        steps.append(f"{_FLIPS.get(values['flip'], values['flip'])} flips")
    return f"Augmentation, with probability {values['probability']:g}, was {_join_words(steps)}."


def _describe_inference(settings: Mapping[str, Any]) -> Iterator[str]:
    if fraction := settings["trainer.average"]:
        yield f"Weights were averaged over about the latest {100 * fraction:g}% of the steps."
    if settings["dataset.patches"]:
        yield "The last epoch was kept, and predicted with a sliding window."
    elif settings["dataset.fold"] != "fold=all":
        yield "The epoch with the highest validation Dice was kept."
    if settings["recipe.tta"]:
        yield "Predictions were averaged over two rotations and a zoom."
    if settings["recipe.largest_component"]:
        yield (
            "Only the largest component was kept of each class that is connected in the training "
            "masks."
        )


def _describe_evaluation(study: Study) -> Iterator[str]:
    groups = study.scored_groups
    for variant in (group.variant for group in groups if group.variant.member_count > 1):
        yield f"{variant.backbone} averages the probabilities of {variant.member_count} models."
    yield (
        "Masks were scored on each scan's own grid, and scores were averaged over cases, then "
        "classes, then runs."
    )
    yield METRICS["hd95"].definition
    yield (
        "If only one of two masks was empty, Dice was 0 and distances were the image's diagonal; "
        "if both were, the case was left out."
    )
    has_replicates = any(len(group.replicates) > 1 for group in groups)
    yield (
        f"95% confidence intervals come from a bootstrap of patients ({RESAMPLE_COUNT} resamples)"
        + (
            ", combined with a t-interval over runs if there are several."
            if has_replicates
            else "."
        )
    )
    if any(group.comparison for group in groups):
        yield describe_baseline(study)
        yield (
            "Differences in Dice from the baseline were tested with Wilcoxon's signed-rank test "
            "over patients, with Holm's correction."
        )
    if incomplete := [f"{g.variant.label} ({g.completeness})" for g in groups if g.completeness]:
        yield f"The results are incomplete for {_join_words(incomplete)}."
    records = (result.record for group in groups for result in group.finished_results)
    if versions := sorted(
        {r.versions["convformer"] for r in records if "convformer" in r.versions}
    ):
        yield f"We used convformer {_join_words(versions)}."


def _join_words(words: Sequence[str]) -> str:
    """Return "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _count_items(count: int | str, noun: str) -> str:
    return f"{count} {noun}" + ("" if str(count) == "1" else "s")


def _format_range(counts: Iterable[int]) -> str:
    distinct_counts = sorted(set(counts))
    return " to ".join(map(str, dict.fromkeys([distinct_counts[0], distinct_counts[-1]])))
