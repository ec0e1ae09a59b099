"""The models and data that the hypergradient benchmarks train. NumPy alone until one is built."""

import itertools

import numpy as np

WIDTHS, BATCH = (784, 50, 50, 50, 10), 200
RATES = {"momentum": 0.02, "adam": 0.001}


def mnist(path):
    """10,000 centred images as rows, and their labels."""
    if path:
        with np.load(path) as file:
            x, y = file["x"], file["y"]
    else:
        import keras

        x, y = keras.datasets.mnist.load_data()[0]
    x = x[:10_000].reshape(-1, 784).astype("float32") / 255
    return x - x.mean(0), y[:10_000].astype("int32")


def split(x, y):
    return (x[:8000], y[:8000]), (x[8000:], y[8000:])


def initial_weights(widths=WIDTHS):
    rng, weights = np.random.default_rng(0), []
    for rows, columns in itertools.pairwise(widths):
        weights += [rng.normal(0, rows**-0.5, (rows, columns)), np.zeros(columns)]
    return [weight.astype("float32") for weight in weights]


def build(name, optimizer, x, y):
    """A compiled Keras model, its data and its batch size."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    batch, widths = 50, None
    if name in ("dense", "wide"):
        widths, batch = (WIDTHS, BATCH) if name == "dense" else ((784, 2800, 2800, 10), 16)
        body = [layers.Dense(width, "tanh") for width in widths[1:-1]]
    elif name == "convolutional":
        x, body = x.reshape(-1, 28, 28, 1), []
        for filters in (16, 32):
            body += [layers.Conv2D(filters, 3, padding="same", use_bias=False)]
            body += [layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]
        body += [layers.Flatten(), layers.Dropout(0.1)]
    elif name == "lstm":
        x, body = x.reshape(-1, 28, 28), [layers.LSTM(64)]
    else:
        x, body = x.reshape(-1, 16, 49), [layers.Dense(64), _block, _block]
        body += [layers.GlobalAveragePooling1D()]
    inputs = hidden = keras.Input(x.shape[1:])
    for layer in body:
        hidden = layer(hidden)
    model = keras.Model(inputs, layers.Dense(10)(hidden))
    if widths:
        model.set_weights(initial_weights(widths))
    rate = RATES[optimizer] / (10 if name == "wide" else 1)
    model.compile(
        keras.optimizers.Adam(rate) if optimizer == "adam" else keras.optimizers.SGD(rate, 0.9),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return model, split(x, y), batch


def _block(hidden):
    from keras import layers

    hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(4, 16)(hidden, hidden))
    widened = layers.Dense(128, "gelu")(hidden)
    return layers.LayerNormalization()(hidden + layers.Dense(64)(widened))
