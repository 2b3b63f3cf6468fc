"""What the adapter needs of a release of Lightning."""

import os
import pickle
from importlib.metadata import version

import pytest
import torch

from lightning_llmft import FaultDetector, UnsupportedSetup
from lightning_llmft.integrations.lightning.private import fit_without_unpickling
from tests.support import TinyLM, loader, make_trainer


def test_a_missing_private_name_is_refused_with_the_version():
    trainer = make_trainer([FaultDetector()], steps=1)
    del trainer._logger_connector._first_loop_iter
    with pytest.raises(
        UnsupportedSetup, match=rf"lightning {version('lightning')}.*_logger_connector._first_loop_iter"
    ):
        trainer.fit(TinyLM(), loader())
    assert trainer.global_step == 0


class Foreign:
    pass


def test_a_checkpoint_is_never_unpickled():
    torch.save({"state_dict": Foreign()}, "foreign.ckpt")
    with pytest.raises(pickle.UnpicklingError, match="Foreign"):
        fit_without_unpickling(make_trainer(), TinyLM(), loader(), ckpt_path="foreign.ckpt")
    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ
