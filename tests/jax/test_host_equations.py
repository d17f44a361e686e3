"""What a check computes in NumPy is what XLA computes."""

import numpy as np
import pytest

from bridge.jax import _host_equations
from tests.frameworks import jax

jnp, lax = jax.numpy, jax.lax
EDGES = np.float32([0, 1, -1, 0.3, -2.5, 7, -95, 95, 1e-20, -1e25, np.inf, -np.inf, np.nan])
INTEGERS = np.int32([0, 1, -1, 7, -300, 2**31 - 1, -(2**31)])
BLOCK = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4")
COMPARISONS = (lax.add, lax.sub, lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)


def of_floats(x):
    a, b = jnp.meshgrid(x, x)
    unary = (lax.neg, lax.abs, lax.square, lax.exp, lax.logistic, lax.expm1, lax.log, lax.log1p, lax.sqrt, lax.rsqrt)
    results = [function(x) for function in (*unary, lax.tanh, lax.sin, lax.cos)]
    results += [function(a, b) for function in (*COMPARISONS, lax.mul, lax.div, lax.pow)]
    return results, x**3, x**-2, x.astype(bool), x.astype(jnp.int32), jnp.where(a > b, a, 2), a.max(0), b.max(0)


def of_integers(x):
    a, b = jnp.meshgrid(x, x)
    results = [function(a, b) for function in (*COMPARISONS, lax.bitwise_and, lax.bitwise_or)]
    return results, -x, ~x, ~(x > 0), abs(x), x.astype(jnp.uint8), x.astype(jnp.float32), x // 2


def of_layouts(x):
    moved = [x.transpose(2, 0, 1), lax.reshape(x, (4, 6), (2, 1, 0)), lax.slice(x, (0, 1, 0), (2, 3, 4), (1, 1, 3))]
    moved += [lax.broadcast_in_dim(x, (2, 5, 3, 4), (0, 2, 3)), jnp.flip(x, (0, 2)), jnp.concatenate([x, -x], 1)]
    moved += [lax.dynamic_slice(x, (0, 9, 1), (1, 2, 2)).squeeze(0), lax.broadcasted_iota(jnp.int32, (2, 3, 2), 1)]
    products = [jnp.einsum(spec, x, x) for spec in ("abc,dbe->bacde", "abc,adc->abd", "abc,abc->", "abc,dbc->cad")]
    return moved, products, x.sum((0, 2))


@pytest.mark.parametrize("function, x", [(of_floats, EDGES), (of_integers, INTEGERS), (of_layouts, BLOCK)])
def test_each_kernel_gives_what_xla_does(function, x):
    with jax.disable_jit():  # so that no equation is inside another
        closed = jax.make_jaxpr(function)(x)
    jaxpr = closed.jaxpr
    every_value = [variable for equation in jaxpr.eqns for variable in equation.outvars]
    by_xla = jax.jit(lambda x: jax.core.eval_jaxpr(jaxpr.replace(outvars=every_value), closed.consts, x))(x)
    values = dict(zip([*jaxpr.invars, *jaxpr.constvars, *every_value], [x, *closed.consts, *by_xla]))
    kernels = {equation: _host_equations.kernel(equation) for equation in jaxpr.eqns}
    assert sum(map(bool, kernels.values())) > 0.8 * len(kernels)
    for equation, kernel in kernels.items():
        if kernel:
            (found,) = kernel(*(atom.val if hasattr(atom, "val") else values[atom] for atom in equation.invars))
            expected = np.asarray(values[equation.outvars[0]])
            assert found.dtype == expected.dtype and found.shape == expected.shape, equation
            tolerance = 1e-5 if found.dtype.kind == "f" else 0
            np.testing.assert_allclose(found.astype(float), expected.astype(float), tolerance, err_msg=str(equation))
