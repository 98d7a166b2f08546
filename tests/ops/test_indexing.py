import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet import ops


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64, bool])
def test_one_hot_picks_rows_of_the_identity(dtype):
    labels = np.array([[0, 255], [44, 3]], np.uint8)
    hot = jax.jit(jax.vmap(lambda row: ops.one_hot(row, 300, dtype=dtype)))(labels)
    assert hot.dtype == dtype
    np.testing.assert_array_equal(np.float32(hot), np.eye(300)[labels])


@pytest.mark.parametrize("label", [-1, 3])
def test_a_stray_label_is_an_error_or_nan(label):
    labels = np.array([1, label])
    with pytest.raises(ValueError, match=f"0 to 2; got {label}"):
        ops.one_hot(labels, 3)
    compiled = jax.jit(ops.one_hot, static_argnums=1)(labels, 3)
    np.testing.assert_array_equal(compiled, [[0, 1, 0], [np.nan] * 3])


def test_a_label_past_32_bits_does_not_wrap():
    with pytest.raises(ValueError, match=str(2**32 + 1)):
        ops.one_hot(np.array([2**32 + 1]), 3)


def test_labels_are_integers():
    with pytest.raises(TypeError, match="integer; got float32"):
        ops.one_hot(np.float32([1.5]), 3)
