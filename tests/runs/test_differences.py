from convformer.runs.differences import find_differing_settings


def test_only_differing_keys_are_returned():
    first = {"seed": 0, "trainer": {"epochs": 5}, "dataset": {"classes": {"1": "liver"}}}
    second = {"seed": 1, "trainer": {"epochs": 5}, "dataset": {"classes": {"1": "tumour"}}}
    assert find_differing_settings([first, second]) == [
        {"seed": 0, "dataset.classes": {"1": "liver"}},
        {"seed": 1, "dataset.classes": {"1": "tumour"}},
    ]
    assert find_differing_settings([first, first]) == [{}, {}]
    assert find_differing_settings([]) == []


def test_absent_key_has_its_format_1_value():
    first = {"trainer": {"muon": True}, "fix": {"alpha": 0.4}}
    second = {"trainer": {}, "fix": {}}
    assert find_differing_settings([first, second]) == [
        {"trainer.muon": True, "fix.alpha": 0.4},
        {"trainer.muon": False},
    ]
