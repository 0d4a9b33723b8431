from dataclasses import replace

import numpy as np
import onnx
import pytest

from convformer import InputError, load
from convformer.inference.export import export_onnx
from convformer.inference.model_bundle import InferenceOptions, ModelBundle
from convformer.inference.predictor import Predictor


def test_exported_model_predicts_as_its_run(phantom, trained_run, tmp_path):
    options = InferenceOptions(tta=True, one_piece=[1, 3])
    bundle = replace(ModelBundle.load(trained_run.best_path), inference_options=options)
    scan_path = phantom / "training/patient001/patient001_frame01.nii.gz"
    expected = Predictor([bundle]).predict(scan_path)
    export_onnx(bundle, model_path := tmp_path / "model.onnx")
    predictor = load(model_path)
    assert predictor.members[0].inference_options == options
    differences = predictor.predict(scan_path) != expected
    assert np.count_nonzero(differences) < 0.001 * np.count_nonzero(expected)

    model = onnx.load(model_path)
    del model.metadata_props[:]
    onnx.save(model, model_path)
    with pytest.raises(InputError, match="lacks the metadata"):
        load(model_path)


def test_damaged_file_is_named(tmp_path):
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(InputError, match=r"model\.onnx cannot be loaded"):
        load(tmp_path / "model.onnx")
