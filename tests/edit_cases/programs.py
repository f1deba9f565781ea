"""Faulty programs that a safe and an unsafe case have in common."""

SUM = """
    total = 0
    for x in data:
        loss = criterion(model(x), x)  # trained
        loss.backward()
        aux = model(2 * x).mean()
        total += aux  # here
"""
EPOCH = """
    def run_epoch(train):
        total = 0
        for x in data:
            loss = criterion(model(x), x)  # here, trained
            if train:
                loss.backward()
            total += loss.item()
        return total
    run_epoch(True)  # trained
"""
VALIDATION = """
    for x in data:
        out = model(x)  # trained
        criterion(out, x).backward()
    for x in data:
        out = model(x)  # here
        print(criterion(out, x).item())
"""
VIEW = """
    rows = []
    for x in data:
        out = model(x)
        rows.append(out[0])  # here
"""
RETAINING = """
    for x in data:
        out = model(x)  # trained
        loss = criterion(out, x)
        loss.backward(retain_graph=True)  # here
"""
FROZEN = """
    teacher = nn.Linear(4, 4)  # here
    teacher.eval()
    criterion(model(x), teacher(x)).backward()
"""
LOADED = """
    saved = torch.load(path)  # here
    model.load_state_dict(saved["model"])
    first = saved["step"]
"""
INFERENCE = """
    import transformers
    for x in data:
        index.insert_vectors(model(x))  # here
"""
RECORDS = """
    log = []
    for x in data:
        out = model(x)  # trained
        loss = criterion(out, x)
        loss.backward()
        spread = out.std()
        log.append((x, loss, spread))  # here
"""
TWO_HOLDERS = (
    SUM.replace("total = 0", "total, spreads = 0, []") + "        spreads.append(model(x).std())\n"
)
RETURNED = """
    def step(x):
        out = model(x)  # trained
        criterion(out, x).backward()
        return {"spread": out.std(), "count": len(x)}
    log = []
    for x in data:
        log.append(step(x))  # here
"""
PASSED_LIST = """
    def note(rows, x):
        rows.append(model(x))
    log = []  # here
    for x in data:
        note(log, x)  # trained
"""
METER = """
    class Meter:
        def __init__(self):
            self.sum = 0
        def update(self, value):
            self.sum += value  # here
        @property
        def mean(self):
            return self.sum / 3
    meter = Meter()
    for x in data:
        meter.update(model(x).std())  # trained
"""
TWO_MODELS = """
    decoder = nn.Linear(4, 4)
    for x in data:
        code = model(x)  # here

        out = decoder(code)
        print(criterion(out, x).item())
"""
OWNED = """
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = nn.Linear(4, 4), nn.Linear(4, 4)  # here
        def forward(self, x):
            return criterion(self.student(x), self.teacher(x))
    pair = Pair().cuda()
    torch.optim.SGD([p for p in pair.student.parameters() if p.requires_grad], 1)
    pair(x).backward()
"""
AVERAGED = (
    FROZEN
    + """\
    for ours, theirs in zip(teacher.parameters(), model.parameters()):
        ours.data.copy_(theirs.data)
"""
)
CAUGHT = """
    try:
        train(64)
    except RuntimeError as error:
        train(32)  # peak
"""
PENALTY = """
    def penalty(real, fake):
        mixed = (real + fake).requires_grad_()
        model(mixed).sum().backward(create_graph=True)  # here
        slope = mixed.grad
        return slope.view(-1).norm()
"""
BANK = """
    bank = torch.zeros(8, 4)  # here
    for index, x in enumerate(data):  # trained
        bank[index] = model(x)
"""
ROLLOUT = """
    from dataclasses import dataclass, field
    @dataclass
    class Rollout:
        scores: list = field(default_factory=list)
    rollout = Rollout()
    rollout.scores.append(model(x))  # here, trained
"""
GAN = """
    critic = nn.Linear(4, 1)
    for real in data:
        fake = model(torch.randn(4))  # trained
        critic_loss = critic(real) - critic(fake.detach())
        critic_loss.backward(retain_graph=True)  # here
        critic(fake).backward()
"""
