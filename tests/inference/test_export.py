import onnxruntime
import pytest
import torch
from helpers import FIXES, compute_relative_error, create_spec, create_tiny_model, run_cli

from convformer.data.preprocess import Preprocessing
from convformer.inference.model_bundle import ModelBundle
from convformer.runs.checkpoints import save_checkpoint


@pytest.mark.parametrize("fix", FIXES)
def test_onnx_export_matches_pytorch(fix, tmp_path):
    model, spec = create_tiny_model("setr", fix), create_spec(f"fix={fix}", "scale=tiny")
    images = torch.rand(5, 1, 64, 64)
    model(images)  # updates BatchNorm's running statistics
    bundle = ModelBundle(model.eval(), spec, Preprocessing(64), {1: "a", 2: "b", 3: "c"})
    save_checkpoint(tmp_path / "best.pt", bundle.to_checkpoint())
    assert run_cli("export", tmp_path, "--out", tmp_path / "model.onnx") == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in (images, images[:1]):
        onnx_logits = session.run(None, {"image": batch.numpy()})[0]
        assert compute_relative_error(onnx_logits, model(batch)) < 1e-4
