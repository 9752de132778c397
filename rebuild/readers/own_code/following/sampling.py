"""Random numbers and torch's distributions. A sample becomes the mode, and added noise becomes zero."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from rebuild.readers.own_code.following import arrays, operators, tensors
from rebuild.readers.own_code.following.run import Run, is_learned
from rebuild.readers.own_code.following.values import (
    MISSING,
    NOISE,
    Builtin,
    External,
    Instance,
    Unknown,
    tensor_in,
)
from rebuild.symbolic_torch.tensors import Tensor

PACKAGE = "torch.distributions."
_PARAMETERS = {
    **dict.fromkeys(("Normal", "Laplace"), "loc scale"),
    **dict.fromkeys(("Categorical", "OneHotCategorical", "Bernoulli"), "probs logits"),
    **dict.fromkeys(("Transform", "TanhTransform", "SigmoidTransform"), ""),
    "MultivariateNormal": "loc covariance_matrix precision_matrix scale_tril",
    "Beta": "concentration1 concentration0",
    "Independent": "base_dist reinterpreted_batch_ndims",
    "TransformedDistribution": "base_dist transforms",
    "AffineTransform": "loc scale event_dim",
    "Distribution": "batch_shape event_shape",
}
CLASSES = {f"{PACKAGE}{name}" for name in _PARAMETERS}
_SYMMETRIC = ("Normal", "Laplace", "MultivariateNormal")
_CHOICES = ("Categorical", "OneHotCategorical")
_UNIFORM = """random.randint random.randrange random.choice random.sample
    random.getrandbits torch.rand torch.rand_like torch.randint torch.randint_like torch.randperm"""
_NUMPY_UNIFORM = "random_sample ranf sample randint integers random_integers binomial permutation"
_NOT_SAVED = "was drawn at random when the network was built, and is not in the file"


def _torch(run: Run, name: str, *args: Any, **keywords: Any) -> Any:
    return run.call(External(f"torch.{name}"), args, keywords)


def random_value(name: str, run: Run, /, *args: Any, **keywords: Any) -> Unknown:
    """A draw that has no mode. Only a way that explores can use one."""
    run.trace.draws += 1
    if not run.is_acting:
        return (
            tensors.shaped(run, name, _NOT_SAVED, args)
            if name.startswith("torch.rand") and "_" not in name
            else run.unknown(name, _NOT_SAVED)
        )
    operands = () if name.endswith("_like") else [args, keywords]
    return run.unknown(name, "is random, and an export is not", operands, is_random=True)


def _noise(name: str, run: Run, /, *args: Any, **keywords: Any) -> Any:
    if not run.is_acting:
        return random_value(name, run, *args, **keywords)
    _count_draw(run, [args, keywords.get("size")])
    return NOISE


def _uniform(name: str, run: Run, /, *args: Any, **keywords: Any) -> Any:
    low, high = (
        args[index] if args[index:] else keywords.get(key) for index, key in enumerate(("low", "high"))
    )
    is_around_zero = (
        run.is_acting and isinstance(high, int | float) and isinstance(low, int | float) and low == -high
    )
    return (
        _noise(name, run, *args[2:], **keywords) if is_around_zero else _chance(name, run, *args, **keywords)
    )


def _chance(name: str, run: Run, /, *args: Any, **keywords: Any) -> Unknown:
    """A draw that may be one number between 0 and 1."""
    drawn = random_value(name, run, *args, **keywords)
    drawn.is_chance = run.is_acting and not keywords and args in ((), (0, 1))[: 1 + name.endswith("uniform")]
    return drawn


def _count_draw(run: Run, sizes: Any) -> None:
    parts = [size for part in run.leaves(sizes) for size in getattr(tensor_in(part), "shape", [part])]
    run.trace.noise_size = math.prod(size for size in parts if type(size) is int)
    run.trace.draws += 1


def _around(name: str, run: Run, /, *args: Any, **keywords: Any) -> Any:
    """A draw from a Gaussian whose first parameter is its centre."""
    centre = args[0] if args else next((keywords[key] for key in ("loc", "mean", "mu") if key in keywords), 0)
    if not run.is_acting:
        return random_value(name, run)
    spreads = [tensor_in(x) for x in (*args[1:2], keywords.get("scale"), keywords.get("std"))]
    _count_draw(run, args[2:] or keywords.get("size") or spreads)
    if (tensor := tensor_in(centre)) is None or tensor.read().array is not None:
        return operators.binary(run, "add", centre, NOISE)
    if math.prod(tensor.shape) < run.trace.noise_size:
        return run.derived(name, [centre, NOISE])
    return _marked(run, centre if name.startswith("torch") else arrays.wrapped(tensor))


def _marked(run: Run, mode: Any) -> Any:
    """A copy of the mode that shows that it stands for a sample."""
    if (tensor := tensor_in(mode)) is None:
        return mode
    if tensor.read().array is not None:
        return random_value("a sample that the observation does not change", run)
    run.trace.replaced["the mode in place of a sample"] = None
    run.trace.samples.add(marker := tensor.read() + 0.0)
    marked = Tensor.of(marker, tensor.dtype)
    return marked if mode is tensor else arrays.wrapped(marked)


def _likeliest(run: Run, weights: Any, **keywords: Any) -> Any:
    run.trace.draws += 1
    if run.has_unknown(weights):
        return run.derived("a sample", [weights], is_random=not any(map(is_learned, run.leaves(weights))))
    return _marked(run, _torch(run, "argmax", arrays.as_tensor(run, weights), -1, **keywords))


def _multinomial(
    run: Run, input: Any, num_samples: Any, replacement: Any = False, *, generator: Any = None
) -> Any:
    return (
        _likeliest(run, input, keepdim=True)
        if num_samples == 1
        else random_value("torch.multinomial", run, input)
    )


def _choice(run: Run, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    if p is None or size not in (None, 1):
        return random_value("numpy.random.choice", run, a, p)
    if (weights := tensor_in(p)) and weights.rank != 1:
        run.fail("ValueError", "p must have one axis")
    index = arrays.wrapped(_likeliest(run, p))
    # An unknown that is not a list must be the number of choices, but it may be a list.
    chosen = index if type(a) is int else operators.get_item(run, a, index)
    return chosen if size is None else run.call(External("numpy.array"), [[chosen]])


def _choices(run: Run, population: Any, weights: Any = None, *, k: Any = 1) -> Any:
    if weights is None or k != 1:
        return random_value("random.choices", run, population, weights)
    return [_choice(run, population, p=weights)]


def _one_hot_of(run: Run, scores: Any) -> Any:
    index = _likeliest(run, scores)
    if not isinstance(index, Tensor):
        return index
    return run.call(run.attribute(_torch(run, "nn.functional.one_hot", index, scores.shape[-1]), "float"))


def _gumbel_softmax(run: Run, logits: Any, tau: Any = 1, hard: Any = False, *, dim: Any = -1) -> Any:
    is_last = isinstance(logits, Tensor) and dim in (-1, logits.rank - 1)
    return (
        _one_hot_of(run, logits) if hard is True and is_last else random_value("gumbel_softmax", run, logits)
    )


def _bernoulli(run: Run, probs: Any, threshold: float = 0.5) -> Any:
    run.trace.draws += 1
    return _marked(run, run.call(run.attribute(operators.compare(run, "gt", probs, threshold), "float")))


def _construct(run: Run, law: Instance, kind: str, *args: Any, **keywords: Any) -> None:
    names = _PARAMETERS[kind].split()
    synonyms = {"base_distribution": "base_dist"}
    law.attributes |= dict(zip(names, args, strict=False))
    law.attributes |= {synonyms.get(key, key): value for key, value in keywords.items()}
    for name in ("probs", "logits"):
        if name in law.attributes and law.attributes[name] is None:
            del law.attributes[name]
    if kind in _CHOICES:  # torch gives these back normalised.
        name = "probs" if "probs" in law.attributes else "logits"
        law.attributes["_given"] = name, law.attributes.pop(name, None)
    given = [law.attributes.get(name) for name in names]
    if (
        kind in ("Normal", "Laplace")
        and any(isinstance(x, Tensor) for x in given)
        and not run.has_unknown(given)
    ):
        both = _torch(run, "broadcast_tensors", *(_torch(run, "as_tensor", x) for x in given))
        law.attributes |= zip(names, both, strict=True)


def _sample(run: Run, law: Instance, kind: str, sample_shape: Any = ()) -> Any:
    held = law.attributes
    if kind in _SYMMETRIC and (noise := _around("torch.normal", run, held["loc"])) is NOISE:
        return noise
    if not run.is_acting or sample_shape not in ((), [], (1,), [1]):
        return random_value(f"a sample of {kind}", run, held)
    if kind in _SYMMETRIC:
        mode = noise
    elif kind in _CHOICES:
        mode = (_likeliest if kind == "Categorical" else _one_hot_of)(run, held["_given"][1])
    elif kind == "Bernoulli":
        mode = _bernoulli(run, held["probs"]) if "probs" in held else _bernoulli(run, held["logits"], 0)
    elif "base_dist" in held:
        mode = run.call(run.attribute(held["base_dist"], "sample"))
        transforms = held.get("transforms", [])
        for transform in transforms if isinstance(transforms, list) else [transforms]:
            mode = run.call(transform, [mode])
    else:
        run.trace.draws += 1
        return run.unknown(
            f"a sample of {kind}", "has a mean and a mode that differ", held.values(), is_random=True
        )
    return _torch(run, "unsqueeze", mode, 0) if sample_shape else mode


def _transform(run: Run, law: Instance, kind: str, x: Any) -> Any:
    if kind == "AffineTransform":
        return operators.binary(
            run, "add", law.attributes["loc"], operators.binary(run, "mul", law.attributes["scale"], x)
        )
    return _torch(run, "tanh" if kind == "TanhTransform" else "sigmoid", x)


def _choice_parameter(run: Run, law: Instance, name: str) -> Any:
    given, scores = law.attributes["_given"]
    if given == "logits":
        return _torch(run, "softmax" if name == "probs" else "log_softmax", scores, -1)
    probs = operators.binary(run, "truediv", scores, _torch(run, "sum", scores, -1, keepdim=True))
    return probs if name == "probs" else run.unknown("logits", "torch computes with a clip", [probs])


def member(run: Run, law: Instance, base: str, name: str) -> Any:
    """What one of torch's distributions or transforms gives to its objects, or MISSING."""
    kind, held = base.removeprefix(PACKAGE), law.attributes
    if name == "__init__":
        return Builtin(kind, partial(_construct, run, law, kind))
    if kind.endswith("Transform"):
        if name == "__call__":
            return run.attribute(law, "_call")
        return (
            Builtin(kind, partial(_transform, run, law, kind))
            if name == "_call" and kind != "Transform"
            else MISSING
        )
    if name.startswith("__"):
        return MISSING
    if name in ("sample", "rsample"):
        return Builtin(name, partial(_sample, run, law, kind))
    if name in ("log_prob", "entropy"):
        return Builtin(name, lambda *args: run.unknown(name, operands=[held, args], is_statistic=True))
    if kind in _SYMMETRIC and name in ("mean", "mode"):
        return held["loc"]
    if kind == "Normal" and name == "stddev":
        return held["scale"]
    if kind in _CHOICES and name in ("probs", "logits"):
        return _choice_parameter(run, law, name)
    if kind == "Bernoulli" and name == "probs":
        return _torch(run, "sigmoid", held["logits"])
    if kind == "Categorical" and name == "mode":
        return _torch(run, "argmax", held["_given"][1], -1)
    if kind == "Independent" and name in ("mean", "mode"):
        return run.attribute(held["base_dist"], name)
    if kind == "Beta" and name == "mean":
        total = operators.binary(run, "add", held["concentration1"], held["concentration0"])
        return operators.binary(run, "truediv", held["concentration1"], total)
    return run.unknown(f"{kind}.{name}", operands=held.values())


def is_distribution(value: Any) -> bool:
    bases = value.mro if isinstance(value, Instance) else ()
    return any(isinstance(base, External) and base.name.startswith(PACKAGE) for base in bases)


CALLS: dict[str, Callable[..., Any]] = {
    **{name: partial(random_value, name) for name in _UNIFORM.split()},
    **{
        f"numpy.random.{name}": partial(random_value, f"numpy.random.{name}")
        for name in _NUMPY_UNIFORM.split()
    },
    **{
        name: partial(_noise, name)
        for name in ("torch.randn", "torch.randn_like", "numpy.random.randn", "numpy.random.standard_normal")
    },
    **{
        name: partial(_around, name)
        for name in ("torch.normal", "numpy.random.normal", "random.gauss", "random.normalvariate")
    },
    **{name: partial(_uniform, name) for name in ("random.uniform", "numpy.random.uniform")},
    **{
        name: partial(_chance, name) for name in ("random.random", "numpy.random.rand", "numpy.random.random")
    },
    "torch.distributions.utils._standard_normal": partial(_noise, "_standard_normal"),
    "numpy.random.default_rng": lambda run, *args, **keywords: External("numpy.random"),
    "numpy.random.RandomState": lambda run, *args, **keywords: External("numpy.random"),
    "random.Random": lambda run, *args: External("random"),
    "numpy.random.choice": _choice,
    "random.choices": _choices,
    "torch.multinomial": _multinomial,
    "torch.bernoulli": lambda run, input: _bernoulli(run, input),
    "torch.nn.functional.gumbel_softmax": _gumbel_softmax,
}
