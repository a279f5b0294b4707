"""What a plugin's network may use: each operator's ONNX against torch's own result."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from rltrain.export.onnx import UNITY_OPERATORS, ExportError
from rltrain.export.onnx_operators import OPERATORS
from rltrain.export.rewrites import REWRITES
from rltrain.export.tracing import to_model

INPUTS = {"x": (6,), "rows": (4, 6), "image": (4, 8, 8)}


def listed(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


ARITHMETIC = """
    x + 1; 1 - x; 2 / x; x**2; 2**x; x.abs() ** x; -x; x.add(x, alpha=2); x.sub(vector, alpha=2)
    torch.rsub(x, vector, alpha=2)
    x // 0.3; x % 0.3; x.div(0.3, rounding_mode="trunc"); x.addcmul(x, vector, value=2); x.lerp(vector, x)
    x.abs().sqrt(); x.abs().rsqrt(); x.exp(); x.abs().log(); x.abs().log1p(); x.abs().log2(); x.abs().log10()
    x.floor(); x.ceil(); x.sigmoid().logit(0.3); x.relu().xlogy(x.abs()); x.clamp(-1, 1); x.clamp_min(0)
    x.clamp(max=vector); x.clamp_max(0); x.max(vector); x.min(vector); x / len(x); x / x.numel(); x.double().exp()
    x @ matrix; x @ vector; x.mm(matrix); x.mv(vector); vector.addmm(x, matrix, beta=2, alpha=3); (matrix @ x.T).t()
    rows.bmm(rows.mT); rows[:, :, :4].baddbmm(rows, rows.mT); x * vector.dot(x[0])
    torch.einsum("nik,njk->nij", rows, rows); F.linear(x, matrix); F.linear(x, matrix * x.mean(), vector)
    best / 2; best * 0.5; best // 2; best % 2; best << 1; best >> 1; best.clamp(1, 3); (x * 3).long(); x.int() - 1
"""
LOGIC = """
    x > 0; x < vector; x.floor() >= 0; x.floor() <= 0; x.floor() == 0; best == 1; best != 1; best > 1.5; x.bool()
    (x > 0) & (x < 1); (x > 0) | (x < -1); ~(x > 0); x.logical_and(x > 0); x.relu().logical_or(x < -1)
    x.relu().logical_not(); (x > 1).any(1); (x > -1).all(1); (x > 0).sum(1); (x > 0) * (x < 1); (x > 0) + (x < 1)
    torch.where(x > 0, x, 0); torch.where(x > 0, 1, 2); torch.where(x > 0, x > 1, x < -1); x.masked_fill(x > 0, -1e8)
"""
ACTIVATIONS = """
    F.relu(x); F.relu6(x * 9); F.silu(x); F.mish(x); F.elu(x, 0.5); F.selu(x); F.leaky_relu(x, 0.2); F.rrelu(x)
    F.glu(x); F.softplus(x); F.softplus(x, 2); F.softsign(x); F.hardtanh(x); F.tanhshrink(x); F.hardshrink(x)
    F.softshrink(x); F.logsigmoid(x); F.threshold(x, 0.1, 2); F.gelu(x, approximate="tanh"); F.softmin(x, 1)
    rows.softmax(1); rows.softmax(-1); rows.log_softmax(-2); x.log_softmax(1); F.normalize(x)
"""
REDUCTIONS = """
    x.sum(1); x - x.sum(); x - x.mean(0); x - x.mean().sum(); rows.mean((1, 2), keepdim=True); x.prod(1)
    x.max(1).values; x.max(1).indices; x.min(1, keepdim=True).values; x - x.max(); x - x.min(); rows.amax((1, 2))
    x.aminmax(dim=1).max; x.argmin(-1); x + x.argmax(); x.std(1); x.var(1, unbiased=False); x - x.var()
    torch.var_mean(x, 1)[1]; torch.std_mean(x, 1, keepdim=True)[0]; x.norm(p=3, dim=1); x.norm(p=math.inf, dim=1)
    torch.linalg.matrix_norm(rows); F.cosine_similarity(x, x + 1); F.pairwise_distance(x, x * 2)
"""
SHAPES = """
    x.view(x.size(0), 2, 3); x.view(len(x), -1); x.reshape(-1, 3); image.flatten(2); x.unflatten(1, (2, 3))
    (x @ x.T)[:, None]; x[:, None]; x[:, :1].squeeze(1); x.squeeze(1); image.permute(0, 2, 3, 1); rows.movedim(-1, -2)
    torch.cat([x, x[:, :0], best[:, None]], -1); torch.cat([x, x]); torch.stack([x, x], -1); torch.stack([x, x]).mean(0)
    x[:, None].expand(-1, 3, -1); vector.expand(len(x), -1); vector.expand_as(x); vector.repeat(len(x), 1)
    x.repeat(2, 1, 2); x.repeat_interleave(2, 1); x.repeat_interleave(torch.tensor([1, 2, 1, 1, 1, 3]), 1)
    x[:, -1]; x[:, 1:-1]; x[:, -2:]; x[:, 1::2]; x - x[:1]; x[:, [-1, 2]]; rows[:, [0, 1], [2, 3]]
    image[:, [0, 1], :, [2, 3]]; x.index_select(1, torch.tensor(2)); x.chunk(4, 1)[2]; x.split(4, 1)[1]
    x.split([1, 5], 1)[1]; x.unbind(1)[2]; rows.flip(1, 2); rows.roll((1, -2), (1, 2)); x + x[0].roll(1)
    rows.unfold(1, 2, 2); matrix[best]; vector.take(best); x.gather(1, best[:, None]); F.one_hot(best, 6)
    rows.gather(1, rows[:, :, :2].argmax(1, keepdim=True))
"""
NEW_TENSORS = """
    torch.zeros(len(x), 2); torch.ones(x.shape, dtype=torch.bool); torch.full((len(x), 2), 0.5); torch.zeros_like(x)
    torch.ones_like(best); torch.full_like(x, 2); x.new_zeros(len(x), 2); x + x.new_ones(6); x.new_full(x.shape, 3)
    x + torch.arange(6); x @ torch.eye(6); x; x.detach(); x.data * 2; x.clone().zero_(); x.clone().fill_(2)
    torch.empty_like(x).copy_(vector); torch.zeros(len(x), 6).add_(x).mul_(2); x.clone().unsqueeze_(1).relu_()
"""
IMAGES = """
    F.pad(image, (1, 1, 2, 0), value=2); F.pad(image, (1, 2, 1, 0), "reflect"); F.pad(rows, (2, 1), "replicate")
    F.pad(image, (1, 2, 0, 1), "circular"); F.max_pool1d(rows, 2); F.max_pool2d(image, 3, 2, 1)
    F.max_pool2d(image, 3, 2, ceil_mode=True); F.max_pool3d(image[:, None], 2); F.max_pool2d_with_indices(image, 2)[0]
    F.avg_pool1d(rows, 2); F.avg_pool2d(image, 3, 2, 1); F.avg_pool2d(image, 3, 2, 1, count_include_pad=False)
    F.avg_pool2d(image, 3, 2, 1, ceil_mode=True); F.adaptive_avg_pool2d(image, 1); F.adaptive_avg_pool1d(rows, 3)
    F.adaptive_max_pool2d(image, (2, 4)); F.local_response_norm(image, 2)
    F.scaled_dot_product_attention(rows, rows, rows, is_causal=True)
"""
LAYERS = [
    ("nn.Linear(6, 2)", "layer(rows)"),
    ("nn.utils.parametrizations.weight_norm(nn.Linear(6, 2))", "layer(x)"),
    ("nn.Embedding(6, 2)", "layer(best)"),
    ("nn.Conv1d(4, 2, 3)", "layer(rows)"),
    ("nn.Conv2d(4, 2, 3, 2, 1)", "layer(image)"),
    ("nn.Conv2d(4, 4, 3, groups=2, dilation=2, bias=False)", "layer(image)"),
    ("nn.Conv2d(4, 2, (2, 3), padding='same')", "layer(image)"),
    ("nn.Conv3d(1, 2, 3)", "layer(image[:, None])"),
    ("nn.BatchNorm1d(6)", "layer(x)"),
    ("nn.BatchNorm2d(4, affine=False)", "layer(image)"),
    ("nn.LayerNorm((4, 6))", "layer(rows)"),
    ("nn.Dropout()", "layer(x)"),
    ("nn.LSTM(6, 3, bias=False)", "layer(rows.transpose(0, 1))[1][1][0]"),
    ("nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)", "layer(rows)[0]"),
    ("nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)", "layer(rows)[1][1].transpose(0, 1)"),
    ("nn.GRU(6, 3, batch_first=True)", "layer(rows)[0]"),
    ("nn.LSTMCell(6, 6)", "layer(x, (x, x))[0]"),
    ("nn.GRUCell(6, 6)", "layer(x, x * 2)"),
    ("nn.MultiheadAttention(6, 2, batch_first=True)", "layer(rows, rows * 2, rows * 3)[0]"),
    ("nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)", "layer(rows)"),
]


class Network(nn.Module):
    """Runs `code`, whose last line gives the output."""

    def __init__(self, code, layer="None"):
        super().__init__()
        torch.manual_seed(0)
        *steps, self.result = code.split("\n")
        self.steps = "\n".join(steps)
        self.matrix = nn.Parameter(torch.randn(6, 6))
        self.vector = nn.Parameter(torch.randn(6))
        self.layer = eval(layer)
        self.cache = {}
        for tensor in self.layer.state_dict().values() if "Norm" in layer else []:
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, x, rows, image):
        names = {"torch": torch, "F": nn.functional, "math": math, "best": x.argmax(dim=1), **locals()}
        names |= {name: getattr(self, name) for name in ("matrix", "vector", "layer", "cache")}
        exec(self.steps, names)
        return (eval(self.result, names),)


def exported(network):
    model = to_model(network, INPUTS, ["y"])
    assert {node.op_type for node in model.graph.node} <= UNITY_OPERATORS
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: torch.as_tensor(session.run(None, {name: each.numpy() for name, each in inputs.items()})[0])


def random_inputs(count):
    return {name: torch.randn(count, *shape) for name, shape in INPUTS.items()}


def assert_exports(network):
    run = exported(network)
    for count in (1, 5):
        inputs = random_inputs(count)
        with torch.no_grad():
            torch.testing.assert_close(run(inputs), network.eval()(**inputs)[0], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("code", [*listed(ARITHMETIC), *listed(LOGIC), *listed(ACTIVATIONS), *listed(REDUCTIONS)])
def test_operators_on_numbers(code):
    assert_exports(Network(code))


@pytest.mark.parametrize("code", [*listed(SHAPES), *listed(NEW_TENSORS), *listed(IMAGES)])
def test_operators_on_shapes(code):
    assert_exports(Network(code))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("layer", "code"), LAYERS)
def test_layers(layer, code):
    assert_exports(Network(code, layer))


@pytest.mark.parametrize(
    "code",
    [
        "assert x.isfinite().all()\nx * 2",
        "cache['top'] = x.topk(2)\nx * 2",
        "if 'scale' not in cache: cache['scale'] = vector.exp()\nx * cache['scale']",
        "offset = torch.zeros(6)\noffset[1] = 2\nx + offset",
        "offset = torch.ones(6)\nbefore = x + offset\noffset += 1\nbefore * offset",
        "total = torch.ones(6)\ntotal += x.mean(0)\nx + total",
        "left, right = (x * 2).chunk(2, 1)\nleft.relu_()\nleft + right",
        "y = torch.empty(len(x), 6)\ntorch.mul(x, 2, out=y)\ny",
    ],
)
def test_assertions_caches_and_writes(code):
    assert_exports(Network(code))


@pytest.mark.parametrize(
    ("code", "mean", "std"),
    [
        ("torch.randn_like(x) - torch.randn_like(x)", 0, math.sqrt(2)),
        ("torch.randn(len(x), 2)", 0, 1),
        ("torch.rand_like(x)", 0.5, math.sqrt(1 / 12)),
        ("torch.rand(x.shape)", 0.5, math.sqrt(1 / 12)),
        ("torch.randint(1, 3, x.shape)", 1.5, 0.5),
        ("torch.randint_like(x, 2)", 0.5, 0.5),
        ("torch.full_like(x, 0.2).bernoulli()", 0.2, 0.4),
        ("torch.tensor([0.8, 0.2]).expand(len(x), 2).multinomial(3, replacement=True)", 0.2, 0.4),
    ],
)
def test_random_numbers_are_drawn_in_the_model(code, mean, std):
    drawn = exported(Network(code))(random_inputs(4000)).float()
    assert drawn.mean().item() == pytest.approx(mean, abs=0.06)
    assert drawn.std().item() == pytest.approx(std, abs=0.06)


def test_noise_on_weights_is_drawn_anew_for_each_decision():
    run = exported(Network("F.linear(x, matrix + torch.randn_like(matrix)) + torch.rand(())"))
    inputs = random_inputs(1)
    assert not torch.equal(run(inputs), run(inputs))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x.cumsum(1)", "uses cumsum, which"),
        ("F.pixel_shuffle(image, 2)", "uses pixel_shuffle"),
        ("F.group_norm(image, 2)", "uses group_norm"),
        ("F.max_pool2d(image, 2, dilation=2)", "max_pool2d with dilation"),
        ("F.max_pool2d_with_indices(image, 2)[1]", "indices of a pool"),
        ("F.adaptive_avg_pool2d(image, 3)", "adaptive_avg_pool2d"),
        ("x.view(torch.int32)", "view as another type"),
        ("best & 1", "bitwise_and of integers"),
        ("y = x.clone()\ny[:, :2] *= 2\ny", "assignment to a part of a tensor"),
        ("y = torch.zeros(6)\ny[:2] = x[0, :2]\nx + y", "assignment to a part of a tensor"),
        ("y = x.mean(0)\ny[0] = 1\nx + y", "assignment to a part of a tensor"),
        ("y = x.clone()\nleft = y[:, :2]\ny.relu_()\nleft", "assignment to a part of a tensor"),
        ("x / math.sqrt(len(x))", "div with a number or a size that changes"),
        ("x + torch.tensor([[1.0]] * len(x))", "as long as the batch"),
        ("torch.stack([row * 2 for row in x])", "Do not loop over the batch"),
        ("x @ x", "cannot be traced"),
    ],
)
def test_what_cannot_be_written_is_named(code, message):
    with pytest.raises(ExportError, match=message):
        to_model(Network(code), INPUTS, ["y"])


def test_every_name_in_the_tables_is_one_of_torchs():
    for name in [*OPERATORS, *REWRITES]:
        operator, _, overload = name.partition(".")
        assert overload in ["", *getattr(torch.ops.aten, operator).overloads()], name


def test_the_module_and_the_random_state_are_left_as_they_were():
    network = Network("layer(x) + vector.mul_(2) + torch.randn_like(x)", "nn.BatchNorm1d(6)")
    vector = network.vector.clone()
    state = torch.get_rng_state()
    to_model(network, INPUTS, ["y"])
    assert network.layer.training
    assert torch.equal(network.vector, vector)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("code", ["x.bool()", "best.bool()", "(x > 0) + (x < 1)"])
def test_a_truth_value_comes_from_a_comparison_as_unity_cannot_cast_to_one(code):
    assert to_model(Network(code), INPUTS, ["y"]).graph.node[-1].op_type == "Greater"


def test_weights_keep_their_names():
    model = to_model(Network("layer(x) + vector", "nn.Linear(6, 6)"), INPUTS, ["y"])
    assert {each.name for each in model.graph.initializer} == {"layer.weight", "layer.bias", "vector"}


def test_an_output_may_be_an_input_or_another_output():
    class Repeating(nn.Module):
        def forward(self, x, unread):
            return x, x + 1, x + 1

    model = to_model(Repeating(), {"x": (), "unread": (2,)}, ["same", "first", "second"])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = session.run(None, {"x": np.float32([3]), "unread": np.float32([[0, 0]])})
    assert [each.item() for each in outputs] == [3, 4, 4]
