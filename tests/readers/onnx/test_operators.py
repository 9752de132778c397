"""Each operator, with its attributes, against ONNX Runtime."""

import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

from tests.support.onnx_files import File, check, ints, weights

quick = settings(max_examples=12)
OPSETS = st.sampled_from([9, 10, 11, 13, 18, 21])
SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple)
FLAGS = st.sampled_from([None, 0, 1])


@pytest.fixture(scope="module")
def holds(tmp_path_factory):
    """Checks the file that `build(file, x)` makes. Whole numbers among the samples give ties and zeros."""
    path = tmp_path_factory.mktemp("operators") / "policy.onnx"

    def holds(build, shape=(1, 3, 4), opset=21, dtype="float32", **options):
        file = File(opset)
        file.save(path, y=build(file, file.input("x", shape, dtype)))
        x = weights(*shape) * 3
        samples = np.where(x > 1.5, np.rint(x), x), np.rint(x * 2).astype(int)
        return check(path, *(sample.astype(dtype) for sample in samples), **options)

    return holds


def axes_of(rank, opset=21, **sizes):
    spelled = lambda axis: st.sampled_from([axis, axis - rank] if opset > 10 else [axis])  # noqa: E731
    axes = st.lists(st.integers(0, rank - 1), unique=True, **{"min_size": 1} | sizes)
    return axes.flatmap(lambda axes: st.tuples(*map(spelled, axes))).map(list)


def joined(f, *results):
    return f(
        "Concat", *(f("Cast", f("Reshape", y, ints(1, -1)), to=TensorProto.FLOAT) for y in results), axis=1
    )


def test_functions_of_one_element(holds):
    anywhere = "Abs Asinh Atan Ceil Celu Cos Elu Erf Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Mish"
    anywhere += " Neg Relu Round Selu Sigmoid Sign Sin Softplus Softsign Tanh ThresholdedRelu Dropout"
    holds(lambda f, x: joined(f, *(f(name, x) for name in anywhere.split())))
    inside = "Acos Asin Atanh Cosh Exp Sinh Tan"
    holds(lambda f, x: joined(f, *(f(name, f("Softsign", x)) for name in inside.split())))
    above = "Acosh Log Reciprocal Sqrt"
    holds(lambda f, x: joined(f, *(f(name, f("Add", f("Abs", x), 1.5)) for name in above.split())))


def test_activations_honour_their_attributes(holds):
    given = [(name, {"alpha": 0.3}) for name in ("Celu", "Elu", "LeakyRelu", "ThresholdedRelu", "Swish")]
    given += [("HardSigmoid", {"alpha": 0.3, "beta": 0.2}), ("Selu", {"alpha": 0.4, "gamma": 2.0})]
    given += [("Gelu", {"approximate": "tanh"})]
    holds(lambda f, x: joined(f, *(f(name, x, **attributes) for name, attributes in given)), opset=24)


@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (2, 1, 3, 4)])
def test_functions_of_several_elements_broadcast(holds, shape):
    w = np.rint(weights(*shape) * 3) + np.float32(0.5)
    names = "Add Sub Mul Div Max Min Sum Mean Less Greater Equal LessOrEqual GreaterOrEqual".split()  # noqa: SIM905

    def build(f, x):
        x = f("Add", x, 0.5)
        both_ways = [f(name, *operands) for name in names for operands in ((x, w), (w, x))]
        chosen = f("Where", f("Less", x, w), x, w)
        return joined(f, *both_ways, chosen, f("Mod", x, w, fmod=1), f("Pow", f("Abs", x), np.tanh(w)))

    holds(build)


def test_logic_and_tests_for_broken_numbers(holds):
    def build(f, x):
        a, b, odd = f("Less", x, 1.0), f("Greater", x, -1.0), f("Div", f("Floor", x), f("Relu", x))
        tests = (f("IsInf", odd, detect_negative=it, detect_positive=1 - it) for it in (0, 1))
        return joined(f, *(f(it, a, b) for it in ("And", "Or", "Xor")), f("Not", a), f("IsNaN", odd), *tests)

    holds(build)


@pytest.mark.parametrize("opset", [9, 11])
def test_clip_with_either_bound_or_crossed_bounds(holds, opset):
    bounds = [(-1.0, 2.0), (None, 0.5), (0.0, None), (None, None), (1.0, -1.0)][: 4 + (opset > 9)]
    holds(lambda f, x: joined(f, *(f.moved(11, "Clip", x, min=a, max=b) for a, b in bounds)), opset=opset)


def test_clip_with_a_computed_bound_and_prelu(holds):
    holds(lambda f, x: f("PRelu", f("Clip", x, None, f("ReduceMean", x, keepdims=0)), weights(3, 1)))


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
def test_integers_divide_toward_zero_and_wrap_around(holds, dtype):
    three, big = np.array(3, dtype), np.array(100, dtype)

    def build(f, x):
        results = [f(name, x, three) for name in ("Add", "Sub", "Div", "Mod", "Max")]
        results += [f("Mod", x, three, fmod=1), f("Mul", x, big), f("Cast", x, to=TensorProto.INT8)]
        return joined(f, *results, f("CastLike", x, np.array(True)))

    holds(build, dtype=dtype)


def test_casts_of_floats_and_of_half_precision_weights(holds):
    half = lambda f, x: f("Mul", x, f("CastLike", weights(4).astype(np.float16), x))  # noqa: E731
    kinds = (TensorProto.INT32, TensorProto.BOOL, TensorProto.DOUBLE)
    holds(lambda f, x: joined(f, half(f, x), *(f("Cast", x, to=to) for to in kinds)))


@quick
@given(st.data(), SHAPES, OPSETS, FLAGS)
def test_reductions(holds, data, shape, opset, keepdims):
    axes = data.draw(st.none() | axes_of(len(shape), opset))
    names = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

    def reduce(f, name, x):
        x = f("Add", f("Abs", x), 1.0) if name == "LogSum" else f("Tanh", x)
        return f.moved(
            13 if name == "Sum" else 18, f"Reduce{name}", x, fixed={"keepdims": keepdims}, axes=axes
        )

    holds(lambda f, x: f("Sum", *(reduce(f, name, x) for name in names.split())), shape, opset)


def test_a_reduction_over_no_axes(holds):
    holds(
        lambda f, x: joined(f, *(f(f"Reduce{it}", x, noop_with_empty_axes=1) for it in ("Sum", "Max", "L2")))
    )


@quick
@given(st.data(), SHAPES, OPSETS, FLAGS, FLAGS)
def test_softmax_and_arg_max(holds, data, shape, opset, keepdims, last):
    (axis,) = data.draw(axes_of(len(shape), opset, max_size=1) | st.just([None] if shape[1:] else [0]))
    last = last if opset > 12 else None
    holds(lambda f, x: f("Add", f("Softmax", x, axis=axis), f("LogSoftmax", x, axis=axis)), shape, opset)
    best = {"axis": axis, "keepdims": keepdims, "select_last_index": last}
    holds(lambda f, x: f("Sub", f("ArgMax", x, **best), f("ArgMin", x, **best)), shape, opset)


@quick
@given(st.data(), SHAPES, OPSETS, FLAGS, st.sampled_from(["float32", "int64"]))
def test_top_k_puts_the_earlier_of_equals_first(holds, data, shape, opset, largest, dtype):
    (axis,) = data.draw(axes_of(len(shape), opset, max_size=1))
    k, given = data.draw(st.integers(1, shape[axis])), {"axis": axis, "results": 2}

    def build(f, x):
        if opset == 9:
            return joined(f, *f("TopK", x, k=k, **given))
        return joined(f, *f("TopK", x, ints(k), largest=largest if opset > 10 else None, **given))

    holds(build, shape, opset, dtype if opset > 10 else "float32")


def test_einsum(holds):
    uses = {
        "bij,jk->bki": [weights(4, 2)], "...j, ...j->...": [None], "bij,bkj": [None], "bji": [],
        "BIJ->": [], "b...j,ij,k->k...b": [weights(1, 4), weights(2)], "bij,bij->bi": [weights(1, 1, 4)],
    }  # fmt: skip

    def use(f, x, equation):
        return f("Einsum", x, *(x if it is None else it for it in uses[equation]), equation=equation)

    holds(lambda f, x: joined(f, *(use(f, x, equation) for equation in uses)))


@pytest.mark.parametrize("rounding", [None, "floor", "ceil", "round_prefer_ceil"])
def test_resize_to_the_nearest(holds, rounding):
    places = (None, "align_corners", "asymmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn")
    targets = [(np.float32([1, 1, 2, 0.6]), None), (None, ints(1, 1, 1, 8)), (None, ints(1, 1, 8, 5))]

    def build(f, x):
        ways = ({"coordinate_transformation_mode": it, "nearest_mode": rounding} for it in places)
        return joined(f, *(f("Resize", x, None, *target, **way) for way in ways for target in targets))

    holds(build, (1, 1, 4, 6), 13)


def test_resize_in_its_oldest_and_newest_forms(holds):
    holds(lambda f, x: f("Upsample", x, np.float32([1, 2, 1.5])), opset=9)
    holds(lambda f, x: f("Resize", x, np.float32([1, 2.5, 0.75])), opset=10)
    holds(lambda f, x: f("Resize", x, np.float32([]), np.float32([]), ints(1, 6, 2)), opset=11)
    holds(lambda f, x: f("Resize", x, None, None, ints(8, 1), axes=[-1, 1], cubic_coeff_a=-0.5), opset=19)


@quick
@given(st.data(), SHAPES, OPSETS)
def test_slice(holds, data, shape, opset):
    axes = data.draw(axes_of(len(shape), opset))
    places = st.lists(st.integers(-6, 6) | st.just(1 - 2**63), min_size=len(axes), max_size=len(axes))
    given = {"starts": data.draw(places), "ends": data.draw(places), "axes": axes}
    if opset > 9:
        given["steps"] = [data.draw(st.sampled_from([1, 2, -1, -3])) for _ in axes]
    # An empty slice is fair too, as a part of something else.
    flat = lambda f, x: f("Flatten", x, axis=0)  # noqa: E731
    holds(
        lambda f, x: f("Concat", flat(f, x), flat(f, f.moved(10, "Slice", x, **given)), axis=1), shape, opset
    )


@quick
@given(st.data(), SHAPES, OPSETS)
def test_the_same_elements_in_another_shape(holds, data, shape, opset):
    new = data.draw(axes_of(len(shape) + 2, opset, min_size=2, max_size=2))
    perm = data.draw(st.none() | st.permutations(range(len(shape))))
    axis = data.draw(st.integers(-len(shape) * (opset > 10), len(shape)))

    def build(f, x):
        x = f.moved(13, "Squeeze", f.moved(13, "Unsqueeze", x, axes=new), axes=new)
        x = f("Reshape", f("Flatten", f("Transpose", x, perm=perm), axis=axis), ints(0, 1, -1))
        return f("Squeeze", f("Tile", f("Expand", x, ints(2, 1)), ints(1, 1, 2)))

    holds(build, shape, opset)


@pytest.mark.parametrize(
    ("opset", "split", "count"),
    [(9, None, None), (11, [1, 0, 5], None), (13, [3, 1, 2], None), (18, None, 3)],
)
def test_split(holds, opset, split, count):
    def build(f, x):
        parts = f.moved(13, "Split", x, results=3, fixed={"axis": 1, "num_outputs": count}, split=split)
        return f("Concat", *parts[::-1], weights(1, 2, 2), axis=1)

    holds(build, (1, 7 if count else 6, 2), opset)


@quick
@given(st.data(), OPSETS, st.sampled_from(["constant", "edge", "reflect", "wrap"]))
def test_pad(holds, data, opset, mode):
    assume(mode != "wrap" or opset > 18)
    widths = [data.draw(st.integers(-(mode == "constant"), 2)) for _ in range(4)]
    pads, value = [0, *widths[:2], 0, *widths[2:]], data.draw(st.sampled_from([None, 1.5]))
    if opset >= 18:
        holds(lambda f, x: f("Pad", x, ints(*widths), value, ints(-1, 1), mode=mode), opset=opset)
    else:
        holds(lambda f, x: f.moved(11, "Pad", x, fixed={"mode": mode}, pads=pads, value=value), opset=opset)


@pytest.mark.parametrize("axis", [1, -1])
def test_gathers_with_stored_and_computed_indices(holds, axis):
    def build(f, x):
        best = f("ArgMax", x, axis=axis)
        stored = (ints(-1).reshape(()), ints(2, 0, -2, 2).reshape(2, 2))
        small = f("Mod", best, ints(3))
        results = [f("Gather", x, it, axis=axis) for it in (*stored, f("Sub", small, ints(2)))]
        results += [
            f("GatherElements", x, it, axis=axis) for it in (best, ints(2, -1, 0, 1).reshape(1, 2, 2))
        ]
        return joined(f, *results, f("Gather", weights(4, 2), f("Neg", best)))

    holds(build)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot_gives_no_one_out_of_range(holds, axis):
    holds(lambda f, x: f("OneHot", x, ints(3), np.float32([-1, 2]), axis=axis), (2, 4), dtype="int64")


def test_assignment_triangles_and_running_sums(holds):
    def build(f, x):
        put = f(
            "ScatterND",
            x,
            ints(0, 2, 0, -3).reshape(2, 2),
            f("Mul", f("ReduceMax", x, keepdims=0), weights(2, 4)),
        )
        put = f("ScatterElements", put, ints(3, -4).reshape(1, 2, 1), weights(1, 2, 1), axis=-1)
        sums = (f("CumSum", x, ints(axis).reshape(()), reverse=axis % 2) for axis in (1, 2))
        return joined(f, put, *sums, f("Trilu", x), f("Trilu", x, ints(1).reshape(()), upper=0))

    holds(build)


def test_shape_arithmetic_is_folded(holds):
    def build(f, x):
        width = f("Div", f("Size", x), f("ReduceProd", f("Shape", x, start=-2, end=-1)))
        end = f("Unsqueeze", f("Constant", value_int=2**63 - 1), ints(0))
        rest = f("Slice", f("Shape", f("RandomNormalLike", x)), ints(3), end)
        shape = f("Concat", f("Constant", value_ints=[-1]), width, rest, axis=0)
        shape = f("Where", f("Equal", shape, ints(-1)), ints(3), shape)
        ramp = f("Range", f("Constant", value_float=2.0), 0.0, -0.5)
        twos = f("ConstantOfShape", shape, value=numpy_helper.from_array(np.float32([2])))
        return f("Mul", f("Reshape", x, shape), f("Add", twos, ramp))

    assert [node.kind() for node in holds(build)._bundle.graph.nodes] == ["mul"]


@quick
@given(st.data(), FLAGS, FLAGS, st.sampled_from([None, 0.0, 0.5]), st.sampled_from([None, (), (5,), (2, 1)]))
def test_gemm(holds, data, trans_a, trans_b, factor, bias):
    given = {"transA": trans_a, "transB": trans_b, "alpha": factor or None, "beta": factor}
    a, b = (3, 2) if trans_a else (2, 3), (5, 3) if trans_b else (3, 5)
    c = None if bias is None else weights(*bias)
    if data.draw(st.booleans()):
        holds(lambda f, x: f("Gemm", x, weights(*b), c, **given), a)
    else:
        holds(lambda f, x: f("Gemm", weights(*a), x, c, **given), b)


@pytest.mark.parametrize(
    ("a", "b"),
    [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 3), (3,)), ((1, 2, 3), (3, 1)), ((2, 1, 2, 3), (4, 3, 2))],
)
def test_matmul(holds, a, b):
    holds(lambda f, x: f("MatMul", x, weights(*b)), a)
    holds(lambda f, x: f("MatMul", weights(*a), x), b)


@st.composite
def windows(draw):
    count = draw(st.integers(1, 2))
    sizes = lambda least, most: [draw(st.integers(least, most)) for _ in range(count)]  # noqa: E731
    auto_pad = draw(st.sampled_from([None, None, "VALID", "SAME_UPPER", "SAME_LOWER"]))
    kernel = sizes(2 if auto_pad else 1, 3)
    given = {"kernel_shape": kernel, "strides": sizes(1, 2), "auto_pad": auto_pad}
    if not auto_pad:
        given |= {"pads": [draw(st.integers(0, size - 1)) for size in kernel * 2], "dilations": sizes(1, 2)}
    return (1, 4, *sizes(5, 8)), given


@quick
@given(windows(), st.sampled_from([1, 2, 4]), st.booleans())
def test_conv(holds, window, group, has_bias):
    shape, given = window
    weight, bias = weights(8, 4 // group, *given["kernel_shape"]), weights(8) if has_bias else None
    holds(lambda f, x: f("Conv", x, weight, bias, group=group, **given), shape)


@quick
@given(windows(), FLAGS, FLAGS)
def test_pools(holds, window, ceil_mode, counts_padding):
    shape, given = window
    given = given | {"ceil_mode": None if given["auto_pad"] else ceil_mode}
    mean = lambda f, x: f("AveragePool", x, count_include_pad=counts_padding, **given)  # noqa: E731
    holds(lambda f, x: f("Add", f("MaxPool", x, **given), mean(f, x)), shape, 22)


@pytest.mark.parametrize("shape", [(1, 3, 5), (2, 3, 4, 5)])
def test_norms_and_global_pools(holds, shape):
    def build(f, x):
        scale, shift, mean = (weights(3, seed=seed) for seed in range(3))
        results = [f("BatchNormalization", x, scale, shift, mean, mean**2, epsilon=0.1, momentum=0.5)]
        results += [f("InstanceNormalization", x, scale, shift, epsilon=0.1)]
        for axis in (1, -1):
            w = weights(*shape[axis:])
            results += [f("LayerNormalization", x, w, b, axis=axis, epsilon=0.1) for b in (None, w * w)]
            results += [f("RMSNormalization", x, w, axis=axis, epsilon=0.1)]
        results += [f("LayerNormalization", x, weights(5), axis=1)]
        return joined(f, *results, f("GlobalAveragePool", x), f("GlobalMaxPool", x))

    holds(build, shape, 23)


@quick
@given(st.sampled_from(["LSTM", "GRU"]), st.integers(1, 3), st.booleans(), st.booleans(), FLAGS, OPSETS)
def test_recurrent_layers_over_several_steps(holds, kind, steps, has_bias, has_state, torch_order, opset):
    gates, states = (16, 2) if kind == "LSTM" else (12, 1)

    def build(f, x):
        stored = [weights(1, gates, 3), weights(1, gates, 4), weights(1, 2 * gates) if has_bias else None]
        first = f("MatMul", f.moved(18, "ReduceMean", x, axes=[0]), weights(3, 4))
        state = [f(name, first) for name in ("Sin", "Cos")[: states * has_state]]
        more = {"linear_before_reset": torch_order} if kind == "GRU" else {}
        lengths = np.int32([steps] * 2) if has_state else None
        return joined(f, *f(kind, x, *stored, lengths, *state, results=1 + states, hidden_size=4, **more))

    policy = holds(build, (steps, 2, 3), opset, accept="memory")
    assert any("lost its memory" in note for note in policy.notes) == (steps == 1 and not has_state)


def test_a_deliberate_nan_or_infinity_is_kept(holds):
    holds(lambda f, x: f("Where", f("Less", x, 9.0), f("Max", x, -math.inf), math.nan))
    holds(lambda f, x: f("Softmax", f("Add", x, np.float32([0, -np.inf, 0, 0]))))
