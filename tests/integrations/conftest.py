import pytest


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "1")


@pytest.fixture(params=["hooks", "callback", "both"])
def callbacks(request, exported, integration):
    """Each way of tracing a trainer. The test's file says which `integration`."""
    import otel_torch

    if request.param != "callback":
        otel_torch.instrument()
    return [] if request.param == "hooks" else [integration.OtelTorchCallback()]
