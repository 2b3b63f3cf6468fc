import copy
import math
import pickle

import pytest
import torch
from torch import nn

from lightning_llmft.measure.index import TrainingState
from lightning_llmft.measure.outputs import OutputProbes
from lightning_llmft.measure.scan import peak_on_host


def probed(model):
    probes = OutputProbes(model)
    probes.find_layers(TrainingState(model, list).index())
    probes.attach()
    return probes


@pytest.mark.parametrize("rows", [2, 20_000], ids=["held", "reduced at once"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_layers_peak_over_all_its_calls(rows, dtype):
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 8), nn.Tanh()), nn.Linear(8, 1)).to(dtype)
    inputs = torch.randn(2, rows, 3, dtype=dtype)
    parts = {"0.0": model[0][0], "0.1": model[0], "0": model[0], "1": model}
    expected = {name: max(part(one).abs().max().item() for one in inputs) for name, part in parts.items()}
    probes = probed(model)
    for one in inputs:
        model(one)
    probes.detach()
    model(100 * inputs)
    assert list(probes.read().by_name().items()) == list(expected.items())


def test_the_peak_of_one_tensor():
    values = torch.randn(300, 500)
    assert peak_on_host(values.T[::2]) == values.T[::2].abs().max().item()
    assert math.isnan(peak_on_host(values.sqrt()))
    assert [peak_on_host(other) for other in (values.int(), values.to_sparse())] == [None, None]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_computes_with_its_own_weights_even_if_its_class_keeps_every_attribute(clone):
    model, inputs = nn.Sequential(nn.RNN(2, 2, bias=False)), torch.ones(1, 2)
    probes = probed(model)
    other = clone(model)
    nn.init.zeros_(other[0].weight_ih_l0)
    assert not other(inputs)[0].any()
    assert probes.read().names == ()
    assert model(inputs)[0].any()


def test_a_compiled_function_with_graph_breaks_gets_the_same_graphs():
    class Breaks(nn.Linear):
        def forward(self, inputs):
            hidden = super().forward(inputs).tanh()
            torch._dynamo.graph_break()
            return hidden * 2 + 1

    def graphs(attach):
        torch.compiler.reset()
        found, model = [], nn.Sequential(*(Breaks(2, 2) for _ in range(12)))
        attach(model)
        run = torch.compile(lambda inputs: model(inputs).sum(), backend=lambda graph, _: found.append(graph) or graph)
        run(torch.ones(2))
        torch.compiler.reset()
        return [[node.op for node in graph.graph.nodes] for graph in found]

    assert graphs(probed) == graphs(lambda _: None) != []


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_outputs_that_cannot_be_read_are_left_out():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Identity())
    probes = probed(model)
    torch.func.vmap(torch.func.grad(lambda row: model[0](row).sum()))(torch.ones(3, 2))
    model[1](torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))
    model[1](torch.ones(0))
    model[1](torch.ones(2, dtype=torch.int64))
    model[2](torch.full((2,), -3.0))
    assert probes.read().by_name() == {"2": 3.0}


def test_an_output_is_measured_before_the_next_layer_overwrites_it():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU(inplace=True))
    nn.init.constant_(model[0].weight, -2)
    probes = probed(model)
    for size in (1.0, 3.0, 5.0):
        probes.attach()
        model(torch.full((1,), size))
        probes.detach()
        assert probes.read().by_name() == {"0": 2 * size, "1": 0}
        probes.clear()


def test_an_output_that_is_first_overwritten_in_a_later_pass_is_never_measured_late():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU())
    nn.init.constant_(model[0].weight, -2)
    probes, found = probed(model), []
    for size in (1.0, 3.0, 5.0):
        probes.attach()
        model(torch.full((1,), size))
        probes.detach()
        found.append(probes.read().by_name().get("0"))
        probes.clear()
        model[1].inplace = True
    assert found == [2, None, 10]
