"""Which runs share a table and a row, and what each table says about them."""

import math
from statistics import correlation, stdev

import pytest

from convformer.runs.scores import Score

NO_FIX = {"name": "none"}
FORMATS = ("{}.md", "{}.csv", "{}.tex", "index.html")
CARDIAC_CLASSES = {1: "RV", 2: "MYO", 3: "LV"}


def get_column(rows, column):
    return {row["Method"]: row[column] for row in rows}


def create_score(case, patient, label=1, class_name="lesion", dice=0.8, unit="mm", **fields):
    score = Score(
        case, patient, label, class_name, dice, 8, 4, 1, unit, 12, "", 0.9, 0.7, 0.6, 1, 1
    )
    return score._replace(**fields)


@pytest.mark.parametrize(
    ("changes", "expected_details"),
    [
        ({"trainer__learning_rate": 0.01}, ["learning_rate=0.002", "learning_rate=0.01"]),
        ({"trainer__optimizer": "sgd"}, ["optimizer=adam", "optimizer=sgd"]),
        ({"dataset__spacing_mm": 1}, ["spacing_mm=1", "spacing_mm=None"]),
        ({"loss__name": "focal"}, ["loss=dice_cross_entropy", "loss=focal"]),
        ({"recipe__name": "best", "trainer__epochs": 50}, ["recipe=best", "recipe=short"]),
        ({"dataset__fold": "all", "dataset__folds": 5}, ["fold=all", "single split"]),
    ],
)
def test_hyperparameters_label_rows_of_one_table(
    store_run, generate_table, changes, expected_details
):
    store_run(0.7)
    store_run(0.8, seed=1, **changes)
    rows = generate_table("table1")
    assert [row["Method"] for row in rows] == [f"SETR + ConvFormer ({d})" for d in expected_details]
    assert len({row["Setting"] for row in rows}) == 1


def test_majority_protocol_labels_the_table_instead_of_its_rows(store_run, generate_table):
    store_run(0.7, fix=NO_FIX)
    store_run(0.8)
    store_run(0.9, trainer__epochs=50)
    rows = generate_table("statistics")
    assert get_column(rows, "Gain") == {
        "SETR": "",
        "SETR + ConvFormer": "10.00",
        "SETR + ConvFormer (epochs=50)": "",
    }
    assert "use epochs=15" in rows[0]["Notes"]


def test_run_without_a_setting_is_not_pooled_with_the_majority(store_run, generate_table):
    store_run(0.7, fix=NO_FIX, init_from="0123456789abcdef")
    store_run(0.8, init_from="0123456789abcdef")
    store_run(0.9, seed=1)
    assert sorted(row["Dice"] for row in generate_table("statistics")) == [
        "70.00",
        "80.00",
        "90.00",
    ]


@pytest.mark.parametrize(
    "difference",
    [
        {"patients": ["p0", "p1", "p2"]},
        {"data": {"fingerprint": "other"}},
        {"data": {"patients": {"another scan": "p0"}}},
        {"data": {"classes": {2: "lesion"}}},
    ],
)
def test_runs_on_other_cases_are_not_compared(store_run, generate_table, difference):
    store_run(0.7, fix=NO_FIX)
    store_run(0.8, **difference)
    rows = generate_table("statistics", "--baseline", "SETR")
    assert len({row["Setting"] for row in rows}) == 2
    assert "Gain" not in rows[0]


def test_partition_pools_cases_and_shows_each_fold(store_run, generate_table):
    for fold, (dice, patients) in enumerate([(0.9, "a"), (0.6, "bcd")]):
        store_run(dice, patients=patients, dataset__fold=fold, dataset__folds=2)
    (row,) = generate_table("table1")
    assert (row["folder Dice"], "folder Dice sd" in row) == ("67.50", False)
    assert row["Setting"].endswith("2-fold cross-validation")
    (row,) = generate_table("folds")
    cells = [row[column] for column in ("Fold 0", "Fold 1", "Mean", "Mean sd")]
    assert cells == ["90.00", "60.00", "75.00", "21.21"]


def test_folds_of_different_partitions_are_not_pooled(store_run, generate_table):
    store_run(0.9, patients="ab", dataset__fold=0, dataset__folds=2)
    store_run(0.8, patients="cd", dataset__fold=0, dataset__folds=2, seed=1)
    assert [row["Dice"] for row in generate_table("statistics")] == ["90.00", "80.00"]


def test_folds_with_a_fixed_test_set_are_replicates(store_run, generate_table):
    for fold, dice in enumerate([0.70, 0.74]):
        split = {"validation": [f"v{fold}"], "test": ["a", "b"]}
        fields = {"fold_role": "validation", "split": split}
        arguments = {"patients": "ab", "dataset__fold": fold, "dataset__folds": 2}
        store_run(dice, dice - 0.1, fields=fields, **arguments)
    store_run(0.8, fields=fields | {"external": "both", "members": [{}, {}]}, **arguments)
    rows = generate_table("statistics", "--baseline", "both")
    assert [(row["Dice"], row["Dice sd"], row["Gain"]) for row in rows] == [
        ("72.00", "2.83", "-8.00"),
        ("80.00", "", ""),
    ]
    assert "Incomplete" not in rows[0]
    assert "repeats on the same test cases" in rows[0]["Notes"]
    (row,) = generate_table("statistics", "--split", "validation")
    assert (row["Dice"], "Dice sd" in row) == ("62.00", False)


@pytest.mark.parametrize("fold_role", ["test", "validation"])
def test_every_format_marks_incomplete_cross_validation(
    store_run, generate_table, report_directory, capsys, fold_role
):
    arguments = {"dataset__fold": 0, "dataset__folds": 3}
    store_run(fields={"fold_role": fold_role}, **arguments)
    store_run(
        fields={"fold_role": fold_role, "changes": {"fix.alpha": 1}}, fix__alpha=1, **arguments
    )
    assert generate_table("folds")[0]["Fold 1"] == "missing"
    assert "1 of 3 folds" in capsys.readouterr().out
    for kind in ("table1", "table2", "statistics", "details", "classes", "folds"):
        for name in FORMATS:
            assert "1 of 3 folds" in (report_directory / name.format(kind)).read_text()


def test_every_format_defines_hd95(store_run, generate_table, report_directory, capsys):
    store_run()
    generate_table("table1", "--metrics", "hd95")
    assert "both directions pooled" in capsys.readouterr().out
    paths = [path for path in report_directory.rglob("*.*") if path.is_file()]
    texts = [text for path in paths if "HD95" in (text := path.read_text())]
    assert len(texts) >= 3 * len(FORMATS)
    assert all("both directions pooled" in text for text in texts)


def test_table1_joins_data_sets_with_unequal_seeds_and_recipes(store_run, generate_table):
    store_run(0.8, dataset__name="acdc")
    store_run(0.9, dataset__name="acdc", seed=1)
    store_run(0.7, dataset__name="isic")
    store_run(0.6, dataset__name="ich", recipe__name="best", trainer__epochs=50)
    store_run(0.5, dataset__name="acdc", fix={"name": "identity"})
    store_run(0.5, dataset__name="acdc", backbone__name="patcher")
    row, *other_rows = generate_table("table1")
    columns = ("ACDC Dice", "ACDC Runs", "ISIC Dice", "ISIC Runs", "ICH Dice", "Setting")
    assert [row[column] for column in columns] == [
        "85.00",
        "2",
        "70.00",
        "1",
        "60.00",
        "compact scale",
    ]
    assert {row["Method"]: row["ICH Dice"] for row in other_rows} == {
        "SETR + no blocks": "",
        "Patcher + ConvFormer": "missing",
    }
    assert "ICH: compact scale, best recipe, 50 epochs" in row["Notes"]
    for kind in ("table1", "statistics", "details", "classes"):
        assert "not the paper's private set" in generate_table(kind)[-1]["Notes"]


def test_class_metric_is_blank_unless_every_run_has_it(store_run, generate_table):
    scores = [create_score(name, name) for name in ("a", "b")]
    store_run(scores, patients="ab")
    store_run(scores, patients="ab", fix=NO_FIX)
    store_run(0.8, patients="ab", fix=NO_FIX, seed=1)
    columns = ("HD95 mm", "Surface Dice", "Sensitivity", "Precision")
    assert [[row[column] for column in columns] for row in generate_table("classes")] == [
        ["4.00", "", "", ""],
        ["4.00", "90.00", "70.00", "60.00"],
    ]


def store_cardiac_run(store_run, predicted_es_ml, true_es_ml):
    """Every class has 100 ml at ED, so an ejection fraction is 100 minus the ES volume."""
    scores = [
        create_score(
            f"{patient}{phase}", patient, *entry, dice, volume=volume, true_volume=true_volume
        )
        for patient, dice, *es_ml in zip(
            "abc", (0.6, 0.8, 0.9), predicted_es_ml, true_es_ml, strict=True
        )
        for phase, (volume, true_volume) in (("ED", (100, 100)), ("ES", es_ml))
        for entry in CARDIAC_CLASSES.items()
    ]
    data = {
        "classes": CARDIAC_CLASSES,
        "phases": {score.case: score.case[1:] for score in scores},
        "groups": {"a": "DCM", "b": "DCM", "c": "NOR", "training patient": "HCM"},
    }
    store_run(scores, patients="abc", data=data)


def test_cardiac_agreement_and_pathology(store_run, generate_table):
    store_cardiac_run(store_run, (38, 50, 53), (40, 50, 60))
    ejection_row, _, mass_row = generate_table("agreement")
    assert ejection_row["Measurement"] == "LV ejection fraction (%)"
    columns = ("n", "r", "Bias", "Upper limit", "MAE")
    expected = (3, correlation((62, 50, 47), (60, 50, 40)), 3, 3 + 1.96 * stdev((2, 0, 7)), 3)
    assert [float(ejection_row[column]) for column in columns] == pytest.approx(expected, abs=0.005)
    assert (mass_row["r"], mass_row["MAE"]) == ("", "0.00")
    rows = generate_table("pathology")
    assert [(row["Pathology"], row["Patients"], row["Dice LV"]) for row in rows] == [
        ("DCM", "2", "70.00"),
        ("NOR", "1", "90.00"),
    ]


def test_impossible_ejection_fraction_gives_no_agreement(store_run, generate_table):
    store_cardiac_run(store_run, (38, 50, 53), (40, 50, 160))
    (row,) = generate_table("agreement")
    assert "impossible" in row["Measurement"]


@pytest.mark.parametrize(("unit", "expected_unit"), [("mm", "ml"), ("px", "voxels")])
def test_volume_agreement_averages_errors_not_predictions(
    store_run, generate_table, unit, expected_unit
):
    for seed, error in enumerate((2, -2)):
        scores = [
            create_score(name, name, unit=unit, volume=volume + error, true_volume=volume)
            for name, volume in (("a", 10), ("b", 30))
        ]
        store_run(scores, patients="ab", dataset__name="ich", seed=seed)
    (row,) = generate_table("agreement")
    assert row["Measurement"] == f"Volume of lesion ({expected_unit})"
    assert (float(row["Bias"]), float(row["MAE"])) == (0, 2)
    assert float(row["Bias sd"]) == pytest.approx(math.sqrt(8), abs=0.005)
