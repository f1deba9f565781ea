"""Leaks from a file, a function, a module and a variable whose names are markup."""

import linecache

import torch
import whyoom

NAME = "`</script><img src=x onerror=alert(1)>[a](b)\x1b[2J|```"
SOURCE = f"def step(model):\n    globals()[NAME].append(model(torch.ones(64, 8)))  # {NAME}\n"

linecache.cache[f"x{NAME}.py"] = (len(SOURCE), None, SOURCE.splitlines(True), f"x{NAME}.py")
exec(compile(SOURCE, f"x{NAME}.py", "exec"))
step = globals()["step"]
step.__code__ = step.__code__.replace(co_name=NAME)
model = torch.nn.Sequential()
model.add_module(NAME, type(NAME, (torch.nn.Linear,), {})(8, 4096))
globals()[NAME] = []
whyoom.mark(NAME)
for _ in range(20):
    step(model)
