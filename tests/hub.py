"""A mock of the Hugging Face Hub, which serves folders and counts the bytes that it sends."""

import contextlib
import hashlib
import http.server
import json
import re
import struct
import threading
from urllib.parse import urlparse

COMMIT = "c" * 40
TOKEN = "hf_mock"


class Handler(http.server.BaseHTTPRequestHandler):
    """A repository is a folder of `server.root`. One whose name starts with `gated` wants `TOKEN`,
    and one whose name starts with `whole` ignores ranges."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def do_GET(self):
        path = urlparse(self.path).path
        api, name, rest = re.fullmatch(r"(/api/models)?/[^/]+/([^/]+)/?(.*)", path).groups()
        folder = self.server.root / name
        if not folder.is_dir():
            return self.answer(404, X_Error_Code="RepoNotFound")
        if api:
            return self.describe(folder, rest)
        if name.startswith("gated") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, X_Error_Code="GatedRepo")
        return self.send_file(
            folder / rest.split("/", 2)[2], has_ranges=not name.startswith("whole")
        )

    do_HEAD = do_GET

    def describe(self, folder, question):
        files = {str(one.relative_to(folder)): one for one in folder.rglob("*") if one.is_file()}
        listing = [
            {"type": "file", "path": name, "size": file.stat().st_size, "oid": etag(file)}
            for name, file in files.items()
        ]
        about = {
            "id": folder.name,
            "sha": COMMIT,
            "siblings": [{"rfilename": one} for one in files],
        }
        self.answer(200, json.dumps(listing if question.startswith("tree") else about).encode())

    def send_file(self, file, has_ranges):
        if not file.is_file():
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        size, about = file.stat().st_size, {"ETag": etag(file), "X_Repo_Commit": COMMIT}
        if self.command == "HEAD":
            return self.answer(200, length=size, **about)
        wanted = has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        first, last = map(int, wanted.groups()) if wanted else (0, size - 1)
        with file.open("rb") as opened:
            opened.seek(first)
            return self.answer(206 if wanted else 200, opened.read(last + 1 - first), **about)


def etag(file):
    return hashlib.sha1(str(file).encode()).hexdigest()


@contextlib.contextmanager
def serving(root):
    """The server has `variables`, for a program that is to use it, and `sent`."""
    http.server.ThreadingHTTPServer.request_queue_size = 64
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.sent = root, 0
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root.parent / "hf"),
            "USE_HUB_KERNELS": "0",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def save_sparse(shapes, file, dtype="BF16"):
    """Writes a safetensors file of 16-bit tensors that takes no room, and returns its size."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape.numel()
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as opened:
        opened.write(struct.pack("<Q", len(text)) + text)
        opened.truncate(8 + len(text) + end)
    return end


def save_llama(folder, shards=1, **sizes):
    """Writes a Llama's configuration and sparse weights, and returns the bytes of those."""
    import torch
    import transformers

    folder.mkdir(parents=True)
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16", **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = list(transformers.LlamaForCausalLM(config).state_dict().items())
    if shards == 1:
        return save_sparse({name: one.shape for name, one in weights}, folder / "model.safetensors")
    index, total = {}, 0
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        shapes = {name: one.shape for name, one in weights[shard::shards]}
        total += save_sparse(shapes, folder / file)
        index |= dict.fromkeys(shapes, file)
    listing = {"metadata": {"total_size": total}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    return total


def save_tokenizer(folder, **options):
    import tokenizers
    import transformers

    words = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", "<pad>", "a"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="</s>",
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"],
        **options,
    ).save_pretrained(folder)
