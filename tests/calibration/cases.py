"""What the sweeps measure. Each lists its most useful cases first, in case its time runs out.

A case is plain data, so that an archive holds all that is needed to run it again. Its `family`
names a function of `programs/operations.py`, which takes its `arguments`. Its `group` is its line
in the table of errors.
"""

from itertools import product

FIRST, LAST = "channels first", "channels last"
LIBRARIES = [
    "context",
    "torch's kernels",
    "cuBLAS",
    "cuBLASLt",
    "backward pass",
    "cuDNN, float32",
    "cuDNN, float16",
    "efficient attention",
    "flash attention",
    "cuDNN's attention",
    "cuDNN's RNNs",
    "cuFFT",
    "cuSOLVER",
    "cuSPARSE",
    "NCCL, one rank",
]
"""The keys of `programs/first_calls.py`. One process calls them in this order."""

# For each kind: the input's shape, the output's channels, the filter's side, and the stride.
CONVOLUTIONS = {
    "3x3": [
        ([32, 64, 56, 56], 64, 3, 1),  # ResNet's four stages
        ([32, 128, 28, 28], 128, 3, 1),
        ([32, 256, 14, 14], 256, 3, 1),
        ([32, 512, 7, 7], 512, 3, 1),
        ([1, 64, 56, 56], 64, 3, 1),  # Its first stage at other batch sizes
        ([256, 64, 56, 56], 64, 3, 1),
        ([32, 128, 56, 56], 128, 3, 2),
        ([128, 16, 32, 32], 16, 3, 1),
        ([16, 35, 75, 75], 51, 3, 1),  # Channels that tensor cores have to pad
        ([2, 320, 128, 128], 320, 3, 1),  # SDXL's UNet
        ([2, 2560, 32, 32], 1280, 3, 1),
    ],
    "large 3x3": [
        ([1, 512, 256, 256], 512, 3, 1),  # SDXL's VAE, as it decodes to 1024 pixels
        ([1, 512, 512, 512], 512, 3, 1),
        ([1, 256, 1024, 1024], 256, 3, 1),
        ([1, 256, 1024, 1024], 128, 3, 1),
        ([1, 128, 1024, 1024], 128, 3, 1),
        ([1, 128, 1024, 1024], 3, 3, 1),
        ([4, 256, 1024, 1024], 256, 3, 1),
        ([8, 64, 512, 512], 64, 3, 1),  # A UNet's first stage
    ],
    "1x1": [
        ([32, 64, 56, 56], 256, 1, 1),
        ([32, 1024, 14, 14], 256, 1, 1),
        ([32, 256, 56, 56], 512, 1, 2),
        ([16, 35, 75, 75], 51, 1, 1),
        ([1, 256, 1024, 1024], 128, 1, 1),
    ],
    "other filters": [
        ([32, 3, 224, 224], 64, 7, 2),  # ResNet's stem
        ([32, 3, 224, 224], 768, 16, 16),  # ViT's patches
        ([64, 64, 32, 32], 128, 4, 2),
        ([16, 64, 128, 128], 64, 5, 1),
    ],
    "depthwise": [
        ([32, 144, 56, 56], 144, 3, 1),
        ([32, 96, 112, 112], 96, 3, 2),
        ([32, 384, 14, 14], 384, 7, 1),
    ],
    "grouped": [([32, 128, 56, 56], 128, 3, 1), ([32, 512, 14, 14], 512, 3, 1)],
    "transposed": [
        ([64, 256, 8, 8], 128, 4, 2),
        ([64, 64, 32, 32], 3, 4, 2),
        ([8, 128, 256, 256], 64, 2, 2),
        ([2, 64, 32, 32, 32], 32, 2, 2),
    ],
    "3-D": [
        ([2, 1, 128, 128, 128], 32, 3, 1),
        ([2, 32, 128, 128, 128], 32, 3, 1),
        ([2, 128, 32, 32, 32], 256, 3, 2),
        ([1, 128, 9, 256, 256], 128, 3, 1),  # A video VAE
    ],
    "1-D": [([8, 80, 3000], 512, 3, 1), ([8, 512, 16000], 512, 3, 2)],
}
RESNEXT_GROUPS = 32
PRECISIONS = {"float16": "half", "bfloat16": "half", "tf32": "TF32", "float32": "float32"}
"""`tf32` is torch's default for float32 convolutions, and `float32` forbids it."""

# The query's shape, the key's, the mask and the dropout. Shapes are batch, heads, length, width.
ATTENTIONS = [
    ([8, 12, 1024, 64], [8, 12, 1024, 64], "causal", 0.0),  # GPT-2
    ([1, 32, 4096, 128], [1, 8, 4096, 128], "causal", 0.0),  # Llama 3, with grouped queries
    ([16, 12, 512, 64], [16, 12, 512, 64], "bias", 0.1),  # BERT
    ([64, 12, 197, 64], [64, 12, 197, 64], "none", 0.0),  # ViT
    ([4, 32, 1, 128], [4, 32, 8192, 128], "none", 0.0),  # One new token against a cache
    ([2, 10, 4096, 64], [2, 10, 77, 64], "none", 0.0),  # SDXL's cross-attention
    ([1, 8, 8192, 128], [1, 8, 8192, 128], "causal", 0.0),
    ([1, 1, 16384, 512], [1, 1, 16384, 512], "none", 0.0),  # SDXL's VAE
]

# The input's length, batch size and width, and the hidden size.
RECURRENCES = [([100, 64, 256], 512), ([500, 8, 80], 128), ([35, 20, 1500], 1500)]

# The input's shape, and how many of its last dimensions are transformed.
SIGNALS = [
    ([256, 4096], 1),
    ([4, 1 << 20], 1),
    ([24000, 400], 1),  # Whisper's spectrogram
    ([64, 10007], 1),  # A prime length, which takes another algorithm
    ([16, 32, 256, 256], 2),
    ([8, 3, 1080, 1920], 2),
    ([16, 32, 421, 421], 2),
    ([2, 16, 128, 128, 128], 3),
]
SQUARE_MATRICES = [[256, 256], [1024, 1024], [512, 16, 16], [8, 256, 256], [2048, 2048]]
TALL_MATRIX = [16384, 256]


def case(family, group, **arguments):
    return {"family": family, "group": group, "arguments": arguments}


def context():
    return [case("context", library, library=library) for library in LIBRARIES]


def convolution(kind, shape, dtype, layout, benchmark=False):
    input, outputs, side, stride = shape
    groups = {"depthwise": input[1], "grouped": RESNEXT_GROUPS}.get(kind, 1)
    transposed = kind == "transposed"
    channels = [input[1], outputs] if transposed else [outputs, input[1] // groups]
    return case(
        "convolution",
        f"{'cudnn.benchmark' if benchmark else kind}, {PRECISIONS[dtype]}, {layout}",
        input=input,
        filter=channels + [side] * len(input[2:]),
        stride=stride,
        groups=groups,
        transposed=transposed,
        dtype=dtype,
        layout=layout,
        benchmark=benchmark,
    )


def convolutions():
    variants = [
        ("float16", FIRST),
        ("tf32", FIRST),
        ("float16", LAST),
        ("tf32", LAST),
        ("bfloat16", FIRST),
        ("bfloat16", LAST),
        ("float32", FIRST),
    ]
    return [
        convolution(kind, shape, dtype, layout)
        for dtype, layout in variants
        for kind, shapes in CONVOLUTIONS.items()
        for shape in shapes
        if (kind, layout) != ("1-D", LAST)  # torch has no such layout.
    ]


def searched_convolutions():
    """A sweep of their own, since a process that has run a shape does not search for it."""
    return [
        convolution(kind, CONVOLUTIONS[kind][0], dtype, FIRST, benchmark=True)
        for kind in ("3x3", "1x1", "transposed", "large 3x3")
        for dtype in ("float16", "tf32")
    ]


def attentions():
    """A backend that does not take a case's shape or mask is logged as having failed."""
    backends = ("flash", "efficient", "cudnn", "math")
    variants = [
        *product(["float16"], backends),
        *product(["float32"], ("efficient", "math")),
        *product(["bfloat16"], backends),
    ]
    return [
        case(
            "attention",
            f"{backend}, {PRECISIONS[dtype]}",
            backend=backend,
            query=query,
            key=key,
            mask=mask,
            dropout=dropout,
            dtype=dtype,
        )
        for dtype, backend in variants
        for query, key, mask, dropout in ATTENTIONS
    ]


def rnns():
    # The layers, whether they are bidirectional, and the dropout between them.
    stacks = [(layers, False, 0.0) for layers in (1, 2, 4, 8)]
    stacks += [(1, True, 0.0), (3, True, 0.0), (2, False, 0.2)]
    return [
        case(
            "rnn",
            f"{cell}, {PRECISIONS[dtype]}",
            cell=cell,
            input=input,
            hidden=hidden,
            layers=layers,
            bidirectional=bidirectional,
            dropout=dropout,
            dtype=dtype,
        )
        for (input, hidden), dtype, cell in product(
            RECURRENCES, ("tf32", "float16"), ("LSTM", "GRU", "RNN")
        )
        for layers, bidirectional, dropout in stacks
    ]


def ffts():
    variants = [
        ("rfft", "float32"),
        ("irfft", "complex64"),
        ("fft", "complex64"),
        ("rfft", "float64"),
        ("fft", "complex128"),
    ]
    return [
        case(
            "fft",
            f"{transform}, {dimensions}-D",
            transform=transform,
            input=input,
            dimensions=dimensions,
            dtype=dtype,
        )
        for (transform, dtype), (input, dimensions) in product(variants, SIGNALS)
    ]


def solvers():
    problems = [
        *product([TALL_MATRIX], ("qr", "svd", "lstsq")),
        *product(SQUARE_MATRICES, ("cholesky", "lu", "solve", "inv", "qr", "eigh", "svd")),
    ]
    return [
        case("solver", function, function=function, input=input, dtype=dtype)
        for dtype, (input, function) in product(("float32", "float64"), problems)
    ]
