import pytest
from onnx_models import create_array, create_model


@pytest.fixture(autouse=True)
def isolate_logs(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.delenv("TVMCONV_TUNING_LOG")


@pytest.fixture
def concatenation_model():
    """A convolution with a packed filter writes into a concatenation, so its output has a pitch."""
    body = "a = Conv(x, w) b = Log(a) c = Conv(x, v) d = Concat<axis = 1>(b, c) y = GlobalMaxPool(d)"
    return create_model(body, {"x": (1, 8, 2, 2)}, {"w": create_array(8, 8, 1, 1), "v": create_array(4, 8, 1, 1)})
