"""Invalid settings are refused before any file is written."""

import pytest
from helpers import compose_config, run_cli


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("fix=convformr", "convformer"),
        ("fix.name=convformr", "Did you mean convformer?"),
        ("trainer.epoch=3", "no setting trainer.epoch. Did you mean trainer.epochs?"),
        ("sede=3", "Did you mean seed?"),
        ("+trainer.lr=1e-3", "no setting trainer.lr. Did you mean trainer.learning_rate?"),
        ("+logger=wandb", "no setting logger."),
        ("+backbone.detph=3", "Did you mean backbone.depth?"),
        ("~trainer.epochs", "trainer.epochs must be a whole number from 1, but is missing"),
        ("trainer.epochs=0", "trainer.epochs must be a whole number from 1, not 0."),
        ("trainer.epochs=true", "trainer.epochs must be a whole number from 1, not True."),
        ("trainer.learning_rate=nan", "trainer.learning_rate must be a number above 0, not nan."),
        ("trainer.device=gpu", "trainer.device must be auto, cpu, cuda or cuda:N, not 'gpu'."),
        ("trainer.graph=yes", "trainer.graph must be true, false or auto, not 'yes'."),
        ("trainer=3", "trainer must be a group of settings, not 3."),
        ("seed=0,1", "Add -m"),
        ("backbone", "backbone"),
        ("scale.name=huge", "scale.name must be one of paper, compact, tiny, not 'huge'."),
        ("fix.alpha=high", "fix.alpha must be a number above 0.003, not 'high'."),
        ("fix.window=7", "fix.window must be one of gaussian, unnormalised, none, not 7."),
        ("fix.projection=2", "fix.projection must be an odd number from 1, not 2."),
        ("fix=none fix.pooling=no", "fix.pooling must be true or false, not 'no'."),
        ("fix=none fix.pooling=flase", "fix.pooling must be true or false, not 'flase'."),
        ("fix=refiner fix.expansion=0", "fix.expansion must be a whole number from 1, not 0."),
        ("backbone=patcher backbone.depths=[1,1]", "backbone.depths must have 4 entries"),
        ("backbone=patcher backbone.heads=[1,2,3,8]", "backbone.heads must divide"),
        ("backbone=fatnet backbone.blocks=[1,1]", "backbone.blocks must be a list of 4"),
        ("dataset.fold=5", "dataset.fold=5 must be below dataset.folds=5"),
        ("scale.image_size=100", "scale.image_size=100 must be a multiple of 8"),
        ("backbone.patch_size=6 scale.image_size=96", "backbone.patch_size must be a power of two"),
        ("loss=tverski", "tversky"),
        ("~loss", "loss must name a file of the config group loss"),
        ("loss=focal loss.gamma=-1", "loss.gamma must be a number from 0, not -1."),
        ("loss.gamma=1", "no setting loss.gamma."),
        ("loss.class_weights=[0,1]", "loss.class_weights must be a list of numbers above 0"),
        ("recipe=best trainer.optimizer=sgd", "trainer.optimizer=sgd contradicts trainer.muon"),
        (
            "trainer.optimizer=sgd trainer.momentum=0 trainer.nesterov=true",
            "nesterov=true requires",
        ),
        ("trainer.accumulation_steps=3", "accumulation_steps=3 must divide trainer.batch_size=4"),
        ("augmentation.flip=true", "augmentation.flip must be one of none, horizontal"),
        ("augmentation.zoom=[2,1]", "augmentation.zoom must be [low, high]"),
    ],
)
def test_invalid_setting_gets_one_message(tmp_path, capsys, overrides, expected_message):
    assert run_cli("train", f"output_root={tmp_path}", *overrides.split()) == 1
    assert expected_message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_whole_float_is_a_valid_count():
    assert compose_config("trainer.epochs=1e2").trainer.epochs == 100
