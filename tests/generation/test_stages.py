import numpy as np

from qtool.calibration.gradients.tape import Tape
from qtool.generation.cache import State, call_of
from qtool.generation.model import open_model
from qtool.graph.normalise import normalise
from qtool.resources import Resources
from tests.generation.models import llama


def test_tensors_made_in_stages_equal_those_of_one_call_in_any_order(tmp_path):
    model = open_model(llama(tmp_path, layers=3))
    (part,), resources = model.parts, Resources(threads=1)
    feeds, graph = call_of(part.inputs, State(), [0, 7, 9, 8], model.settings), normalise(part)
    whole = Tape(graph, resources).forward(feeds)
    staged = Tape(graph, resources, in_stages=True).forward(feeds)
    assert set(staged) == set(whole)
    for name in (*reversed(list(staged)), *staged):
        np.testing.assert_allclose(staged[name], whole[name], rtol=1e-5, atol=1e-5, err_msg=name)
