"""What the proofs take for granted about installed libraries, whose source they do not read."""

import ast
import sys
from collections.abc import Sequence

from whyoom._source.edits.project import Project

BACKWARD = {"backward", "manual_backward", "grad"}
ABOUT_GRAPH = BACKWARD | {
    *("grad_fn", "requires_grad", "requires_grad_", "is_leaf", "register_hook", "retain_grad"),
}
COMPUTING_LIBRARIES = {
    *("builtins", "torch", "torchvision", "torchaudio", "torchmetrics", "einops", "numpy", "math"),
    *("random", "statistics", "itertools", "collections", "sklearn", "scipy", "matplotlib", "json"),
    *("wandb", "time", "contextlib", "tqdm", "logging", "os", "pandas", "PIL", "cv2", "gc"),
}
"""Their functions compute a result, and keep no argument."""
MODEL_LIBRARIES = {"transformers", "diffusers", "timm", "peft", "tokenizers", "safetensors"}
"""They build models and tokenizers, and call backward only in a class named `…Trainer`."""
MAKING_MODULES = MODEL_LIBRARIES | {"torch", "torchvision", "torchaudio", "torchmetrics"}
_RUNNING_OTHER_CODE = {"importlib", "runpy", "code", "pkgutil", "zipimport"}
"""The standard library's modules that run code which no import statement names."""
READERS = {
    *("print", "float", "int", "bool", "len", "str", "repr", "format", "isinstance", "type"),
    *("info", "debug", "warning", "write", "log", "log_dict", "set_postfix", "set_description"),
    *("add_scalar", "add_scalars", "add_image", "add_images", "add_histogram", "writerow"),
    *("log_metric", "log_metrics"),
}
"""Functions and methods that only read a number or write a log."""
TENSOR_METHODS = {
    *("eq", "ne", "gt", "lt", "ge", "le", "add", "sub", "mul", "div", "pow", "mm", "bmm", "matmul"),
    *("dot", "gather", "view", "reshape", "view_as", "expand_as", "type_as", "masked_fill", "to"),
    *("index_select", "masked_select", "scatter", "where", "clamp", "lerp", "maximum", "minimum"),
    *("all_gather", "gather_for_metrics"),
}
"""The methods that commonly take a tensor as an argument, and only compute with it."""
ONLY_OF_TENSORS = {
    *("softmax", "log_softmax", "sigmoid", "tanh", "relu", "exp", "pow", "square", "sqrt", "abs"),
    *("unsqueeze", "permute", "contiguous", "clamp", "norm", "amax", "amin", "masked_fill"),
}
"""Methods that numbers and NumPy's arrays lack, and that return a single tensor."""
REDUCTIONS = {"sum", "mean", "std", "var", "norm", "prod", "logsumexp"}
COMPUTING_METHODS = {
    *(TENSOR_METHODS | ONLY_OF_TENSORS | REDUCTIONS | READERS),
    *("cuda", "cpu", "float", "half", "long", "item", "tolist", "numpy", "detach", "clone"),
    *("size", "dim", "max", "min", "argmax", "argmin", "argsort", "topk", "squeeze", "numel"),
    *("flatten", "t", "transpose", "expand", "repeat", "chunk", "split", "unbind", "round"),
    *("double", "bfloat16", "new_zeros", "new_ones", "cumsum", "flip", "sin", "cos", "astype"),
    *("items", "keys", "values", "get", "pop", "any", "all", "clear", "copy", "join", "eval"),
}
"""Methods that train nothing, whatever they are called on."""


def is_loss_class(project: Project, made: ast.AST) -> bool:
    """Whether this makes one of torch's losses, such as `nn.MSELoss()`. They have no weights."""
    return (
        isinstance(made, ast.Call)
        and project.library(made.func) == "torch"
        and (project.name(made.func) or "").endswith("Loss")
    )


def may_use_gradients(project: Project) -> bool:
    """False if neither the program, nor any library that it imports, can call backward or look at
    a graph. An inference script is usually such a program."""
    harmless = COMPUTING_LIBRARIES | MODEL_LIBRARIES | set(sys.stdlib_module_names)
    if project.imported_libraries() - (harmless - _RUNNING_OTHER_CODE):
        return True
    mentions: list[tuple[str, Sequence[ast.AST]]] = [
        *project.names.items(),
        *project.attributes.items(),
    ]
    for name, nodes in mentions:
        for node in (it for it in nodes if isinstance(getattr(it, "ctx", None), ast.Load)):
            parts = (project.imported(node) or "").split(".")
            is_from_library = isinstance(node, ast.Attribute) or bool(project.library(node))
            if (
                (name in ABOUT_GRAPH - {"requires_grad_"} | {"is_grad_enabled"} and is_from_library)
                or (name in ("exec", "eval", "__import__") and project.library(node) == "builtins")
                or {"autograd", "func", "optim", "hub", "distributed"} & set(parts)
                or "Trainer" in name
            ):
                return True
    return False
