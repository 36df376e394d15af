import logging

import pytest
import torch

from fulmen.compilation import inductor


@pytest.fixture
def get_fallback_warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fulmen"), "propagate", True)
    return lambda: [record.message for record in caplog.records if "without compilation" in record.message]


@pytest.fixture
def interpret_graphs(monkeypatch):
    """Trace graphs as usual, and interpret them. Inductor needs about 10 s per graph."""

    def interpret_graph(module, inputs):
        return torch.no_grad()(lambda tensors: module(*tensors))

    monkeypatch.setattr(inductor, "compile_graph_module", interpret_graph)
