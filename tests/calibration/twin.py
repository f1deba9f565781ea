"""The virtual GPU that stands for a measured card."""

from dataclasses import dataclass

import virtual_gpu
from harness import WHYOOM, ask, device

from calibration.runner import default_environment


def plain_environment():
    """Has none of the virtual GPU's variables, even if the check itself runs on it."""
    return {
        name: value
        for name, value in default_environment().items()
        if not name.startswith(("WHYOOM_GPU", "LD_PRELOAD"))
    }


@dataclass
class Twin:
    card: dict
    """An entry of `whyoom gpus`."""
    capacity: int

    @classmethod
    def of(cls, machine):
        """If the table lacks the machine's card, the twin is the most similar one."""

        def difference(card):
            return (
                card["model"] != machine["gpu"],
                abs(float(card["capability"]) - float(machine["capability"])),
                abs(card["multiprocessors"] - machine["multiprocessors"]),
                abs(card["capacity"] - machine["capacity"]),
            )

        return cls(min(ask("gpus"), key=difference), machine["capacity"])

    def environment(self):
        """Preloads the virtual GPU alone, with the context that a rehearsal would assume."""
        settings = {
            "WHYOOM_GPU": self.card["name"],
            "WHYOOM_GPU_CAPACITY": str(self.capacity),
            "WHYOOM_GPU_CONTEXT": str(self.card["context"]),
        }
        return plain_environment() | virtual_gpu.environment() | settings

    def rehearse(self, program, runner, folder, limit):
        """The report's figures for the GPU. `program` must be one of the check's own, which write
        no file, since it runs without a sandbox where the kernel offers none."""
        trace = folder / "virtual.whyoom"
        options = ["--gpu", self.card["name"], "--capacity", self.capacity, "--steps", "all"]

        def attempt(*isolation):
            command = [*WHYOOM, "rehearse", *options, *isolation, "-o", trace, *program]
            log = folder / "output.log"
            return runner.run(command, log, limit, plain_environment(), needs_gpu=False)

        ended = attempt()
        if not trace.exists() and "--no-sandbox" in ended.stderr:
            ended = attempt("--no-sandbox")
        if ended.status != 0:
            raise RuntimeError(f"the rehearsal ended with status {ended.status}")
        return device(ask("report", trace), "cuda:0")
