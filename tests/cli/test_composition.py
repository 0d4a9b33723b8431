"""From overrides to the configs of a command's runs."""

from helpers import compose_configs


def list_cells(*overrides):
    return [(c.dataset.name, c.backbone.name, c.fix) for c in compose_configs(*overrides)]


def test_experiments_expand_to_paper_tables():
    table1 = list_cells("experiment=table1")
    assert len(set(map(str, table1))) == 75
    both = list_cells("experiment=table1,table2", "dataset=acdc", "backbone=setr", "seed=0,1")
    assert len(both) == (5 + 5) * 2
    assert [fix.alpha for *_, fix in both[10::2]] == [0.2, 0.4, 0.6, 0.8, 1]
    assert sum(cell in table1 for cell in both[10::2]) == 1
    assert len(set(map(str, compose_configs("experiment=controls")))) == 8


def test_sweep_passes_pretrained_weights_to_fatnet_only():
    configs = compose_configs("backbone=setr,hourglass,fatnet", "backbone.pretrained=weights.pth")
    assert [config.pretrained for config in configs] == [None, None, "weights.pth"]


def test_derived_encoder_keeps_given_weights():
    (config,) = compose_configs("experiment=auto", "backbone.pretrained=weights.pth")
    assert config.pretrained == "weights.pth"
