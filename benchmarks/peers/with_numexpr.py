"""numexpr for the elementwise parts of the NumPy set. NumPy reduces: it is quicker at that."""

import numpy as np
from numexpr import evaluate

from benchmarks.numpy_set import (
    ADAM_EPSILON,
    B1,
    B2,
    B3,
    B4,
    B5,
    BETA1,
    BETA2,
    CDF_P,
    DENSITY,
    RATE,
    STEP,
    VOLATILITY,
)
from benchmarks.peers import Call

_TAIL = (
    f"{DENSITY} * exp(-0.5 * d * d) * k * ({B1} + k * ({B2} + k * ({B3} + k * ({B4} + k * {B5}))))"
)
# numexpr reads a float literal as float64, which would widen the whole expression.
_ADAM = {
    name: np.float32(value)
    for name, value in {"b1": BETA1, "b2": BETA2, "step": STEP, "eps": ADAM_EPSILON}.items()
}


def bind(case, inputs):
    return Call(globals()[case.name], inputs)


def _normal_cdf(d):
    k = evaluate(f"1 / (1 + {CDF_P} * abs(d))")
    return evaluate(f"where(d > 0, 1, 0) - where(d > 0, 1, -1) * {_TAIL}", out=k)


def black_scholes(price, strike, years):
    drift = RATE + 0.5 * VOLATILITY**2
    d = evaluate(f"(log(price / strike) + {drift} * years) / ({VOLATILITY} * sqrt(years))")
    names = {"price": price, "first": _normal_cdf(d)}
    names["second"] = _normal_cdf(evaluate(f"d - {VOLATILITY} * sqrt(years)", out=d))
    names["discounted"] = evaluate(f"strike * exp({-RATE} * years)", out=d)
    names["call"] = evaluate("price * first - discounted * second", names, out=names["first"])
    return names["call"], evaluate("call - price + discounted", names, out=d)


def z_scores(x):
    names = {"x": x, "mean": x.mean(0)}
    y = evaluate("(x - mean) ** 2", names)
    return evaluate("(x - mean) * scale", {**names, "scale": y.mean(0) ** -0.5}, out=y)


def logsumexp_rows(x):
    top = x.max(1, keepdims=True)
    return top[:, 0] + np.log(evaluate("exp(x - top)").sum(1))


def logsumexp_columns(x):
    top = x.max(0)
    return top + np.log(evaluate("exp(x - top)").sum(0))


def jacobi(u):
    views = u[1:-1, 1:-1], u[:-2, 1:-1], u[2:, 1:-1], u[1:-1, :-2], u[1:-1, 2:]
    return evaluate("0.2 * (c + n + s + w + e)", dict(zip("cnswe", views, strict=True)))


def nearest_centroid(points, centroids):
    return evaluate("(p - c) ** 2", {"p": points[:, None, :], "c": centroids}).sum(2).argmin(1)


def adam(weights, gradient, m, v):
    names = {"w": weights, "g": gradient, "m": m, "v": v, **_ADAM}
    evaluate("b1 * m + (1 - b1) * g", names, out=m)
    evaluate("b2 * v + (1 - b2) * g * g", names, out=v)
    return evaluate("w - step * m / (sqrt(v) + eps)", names, out=weights), m, v


def normalize_image(image, mean, std):
    y = image.transpose(2, 0, 1).astype(np.float32, order="C")
    names = {"y": y, "mean": mean[:, None, None], "std": std[:, None, None]}
    return evaluate("(y / 255 - mean) / std", names, out=y)
