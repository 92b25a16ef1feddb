import pytest
import torch

import cellfeed
from cellfeed._batch.layouts import Layout


def test_the_advice_on_pinning_in_workers_holds_on_every_torch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(cellfeed.Error, match=r"layout='dense'.*before torch 2\.5, pin_memory=True fails on sparse"):
        Layout("csr", "float32", "cuda:0").begin(in_worker=True)
