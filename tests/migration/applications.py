"""Three of keras.applications' architectures in linen, with default names. The benchmark uses the first too."""

import flax.linen as nn
import jax.numpy as jnp


class ResNet50(nn.Module):
    classes: int = 1000
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x):
        types = {"dtype": self.dtype, "param_dtype": self.dtype}

        def conv(x, features, size, stride=1, padding="SAME"):
            x = nn.Conv(features, (size, size), stride, padding, **types)(x)
            return nn.BatchNorm(True, epsilon=1.001e-5, **types)(x)

        x = nn.max_pool(nn.relu(conv(x, 64, 7, 2, 3)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for features, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            for block in range(blocks):
                stride = 1 if block else first_stride
                y = conv(nn.relu(conv(nn.relu(conv(x, features, 1, stride)), features, 3)), 4 * features, 1)
                x = nn.relu(y + (x if block else conv(x, 4 * features, 1, stride)))
        return nn.Dense(self.classes, **types)(x.mean((1, 2)))


def conv_norm(x, features, size=1, stride=1, groups=1):
    x = nn.Conv(features, (size, size), stride, use_bias=False, feature_group_count=groups)(x)
    return nn.BatchNorm(True, epsilon=1e-3)(x)


def inverted_residual(x, expansion, features, size, stride, activation, excite=False):
    width = x.shape[-1] * expansion
    y = activation(conv_norm(x, width)) if expansion > 1 else x
    y = activation(conv_norm(y, width, size, stride, groups=width))
    if excite:
        squeezed = activation(nn.Conv(x.shape[-1] // 4, (1, 1))(y.mean((1, 2), keepdims=True)))
        y *= nn.sigmoid(nn.Conv(width, (1, 1))(squeezed))
    y = conv_norm(y, features)
    return x + y if x.shape == y.shape and stride == 1 else y


def stages(x, rows, **options):
    """Each row has the expansion, the features, the blocks, the first stride and the kernel's size."""
    for expansion, features, blocks, stride, size in rows:
        for block in range(blocks):
            x = inverted_residual(x, expansion, features, size, 1 if block else stride, **options)
    return x


class MobileNetV2(nn.Module):
    classes: int = 1000

    @nn.compact
    def __call__(self, x):
        rows = [
            (1, 16, 1, 1),
            (6, 24, 2, 2),
            (6, 32, 3, 2),
            (6, 64, 4, 2),
            (6, 96, 3, 1),
            (6, 160, 3, 2),
            (6, 320, 1, 1),
        ]
        x = stages(nn.relu6(conv_norm(x, 32, 3, 2)), [(*row, 3) for row in rows], activation=nn.relu6)
        return nn.Dense(self.classes)(nn.relu6(conv_norm(x, 1280)).mean((1, 2)))


class EfficientNetB0(nn.Module):
    classes: int = 1000

    @nn.compact
    def __call__(self, x):
        mean = self.variable("batch_stats", "mean", jnp.zeros, 3).value
        variance = self.variable("batch_stats", "var", jnp.ones, 3).value
        x = nn.swish(conv_norm((x / 255 - mean) / jnp.maximum(jnp.sqrt(variance), 1e-7), 32, 3, 2))
        rows = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5)]
        x = stages(x, [*rows, (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)], activation=nn.swish, excite=True)
        return nn.Dense(self.classes)(nn.swish(conv_norm(x, 1280)).mean((1, 2)))
