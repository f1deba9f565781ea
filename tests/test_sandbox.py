"""The sandbox, by both routes, as root and as an ordinary user. Few of these need to import torch."""

import http.server
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import CPU, TESTS, WHYOOM, ask, call
from machines import USER

pytestmark = pytest.mark.cuda
PLANTED = [
    *("net/out/best.pt", "net/out/deep/a.pt", "net/results.json", "net/data/x.bin"),
    *("home/.cache/torch/kept.npy", "other/model.pt"),
]


@dataclass
class Machine:
    traits: str
    root: Path

    @property
    def has_overlays(self):
        return "no-namespaces" not in self.traits

    def command(self, *words):
        return [sys.executable, str(TESTS / "machines.py"), self.traits, *WHYOOM, *words]

    def options(self, **variables):
        places = {"HOME": "home", "OTHER": "other", "TMPDIR": "tmp"}
        places = {name: str(self.root / folder) for name, folder in places.items()}
        return {"cwd": self.root / "net", "env": os.environ | CPU | places | variables}

    def rehearse(self, *words, status=0, **variables):
        done = call(*self.command("rehearse", "--gpu", "T4", *words), **self.options(**variables))
        assert done.returncode == status, done.stderr
        return done

    def shell(self, script, *flags, **more):
        return self.rehearse(*flags, "bash", "-ec", textwrap.dedent(script), **more)

    def python(self, source, *flags, **more):
        return self.rehearse(*flags, sys.executable, "-c", textwrap.dedent(source), **more)

    def files(self):
        def describe(path):
            status = path.lstat()
            content = path.is_file() and (path.read_bytes(), status.st_mtime_ns, os.listxattr(path))
            return (
                status.st_mode,
                status.st_uid,
                content,
                path.name == "other" and status.st_mtime_ns,
            )

        return {path: describe(path) for path in self.root.rglob("*") if path.suffix != ".whyoom"}


def prepared(traits):
    if "root" in traits and os.getuid() != 0:
        pytest.skip("this needs root")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        root = Path(folder)
        for name in PLANTED:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("real")
        (root / "tmp").mkdir()
        (root / "net/linked").symlink_to(root / "other")
        # The folder above is root's, as /home or /data is.
        root.chmod(0o755)
        for path in root.rglob("*") if "user" in traits and os.getuid() == 0 else ():
            os.lchown(path, USER, USER)
        machine = Machine(traits, root)
        before = machine.files()
        yield machine
        assert machine.files() == before, "a file changed, or the sandbox's folder is left"


@pytest.fixture(params=["root", "user", "root,no-namespaces", "user,no-namespaces"])
def machine(request):
    yield from prepared(request.param)


@pytest.fixture
def bare_machine():
    yield from prepared("user,no-namespaces,no-landlock")


def test_doctor_names_the_route(machine):
    if "user" not in machine.traits:
        pytest.skip("importing torch twice is enough")
    said = call(*machine.command("doctor"), **machine.options()).stdout
    assert ("Sandbox   namespaces" if machine.has_overlays else "Sandbox   Landlock") in said


def test_a_program_sees_its_own_writes_and_nobody_else_does(machine):
    machine.python("""
        import os, shutil, sqlite3, subprocess, tempfile
        from pathlib import Path
        Path("out/best.pt").resolve().write_text("made up")
        os.rename("out", "old")
        assert sorted(os.listdir("old")) == ["best.pt", "deep"] and not os.path.exists("out")
        assert Path("old/deep/a.pt").read_text() == "real"
        shutil.rmtree("old")
        with open("results.json", "a") as file:
            file.write("ly")
        assert Path("results.json").resolve().read_text() == "really"
        os.chmod("data/x.bin", 0o400)
        os.utime("data/x.bin", (1, 1))
        os.link("data/x.bin", "hard")
        sqlite3.connect("log.db").execute("create table losses (value)")
        with tempfile.NamedTemporaryFile(delete=False) as file:
            pass
        os.replace(file.name, "data/moved")
        for path in (Path.home() / ".cache/torch/kept.npy", Path("linked/model.pt"), Path("../other/new")):
            path.write_text("made up")
            assert path.read_text() == "made up"
        subprocess.run("cd data && rm * && echo 1 > y && echo > /dev/null", shell=True, check=True)
        assert os.listdir("data") == ["y"]
    """)


@pytest.mark.parametrize(
    "attempt", ["echo 1 >", "rm", "chmod 0", "touch", "truncate -s0", "mv results.json"]
)
def test_a_write_by_a_full_path_is_diverted_or_else_denied_and_named(machine, attempt):
    done = machine.shell(f'{attempt} "$OTHER/model.pt"', status=int(not machine.has_overlays))
    assert (
        machine.has_overlays or f"denied writing to `{machine.root}/other/model.pt`" in done.stderr
    )


def test_a_slash_or_a_descriptor_that_only_reads_changes_nothing_real(machine):
    machine.shell("chmod 700 linked/; touch -h -d 2011-01-01 ../other/ linked/.")
    script = (
        "read -n4 line; echo $line; echo 1 > /dev/stdin; chmod 0 /dev/stdin; chmod 666 /dev/null"
    )
    with open(machine.root / "other/model.pt") as given:
        done = call(
            *machine.command("rehearse", "--gpu", "T4", "bash", "-c", script),
            **machine.options(),
            stdin=given,
        )
    assert done.stdout == "real\n" and "`/dev/null`" in done.stderr


def test_a_name_in_shared_memory_that_another_process_takes_is_left_alone(machine):
    name = Path(f"/dev/shm/whyoom-test-{os.getpid()}")
    command = machine.command("rehearse", "--gpu", "T4", "bash", "-c", f"rm -f {name}; echo; read")
    with subprocess.Popen(
        command, **machine.options(), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as whyoom:
        whyoom.stdout.readline()
        name.write_text("real")
    assert name.read_text() == "real"
    name.unlink()


def test_no_way_round_reaches_a_real_file(machine):
    with open(machine.root / "other/model.pt", "r+") as inherited:
        source = f"""
            import contextlib, os
            real = os.environ["OTHER"] + "/model.pt"
            def write(path):
                with open(path, "w") as file:
                    file.write("made up")
            for attempt in (
                lambda: os.write({inherited.fileno()}, b"made up"),
                lambda: os.fchmod(os.open(real, os.O_RDONLY), 0),
                lambda: os.utime(os.open(real, os.O_RDONLY)),
                lambda: os.setxattr(real, "user.a", b"1"),
                lambda: os.close(os.open(real, os.O_RDONLY | os.O_TRUNC)),
                lambda: (os.link(real, "hard"), write("hard")),
                lambda: write(f"/proc/{os.getpid()}/root" + real),
                lambda: os.unlink("model.pt", dir_fd=os.open(os.environ["OTHER"], os.O_RDONLY)),
            ):
                with contextlib.suppress(OSError):
                    attempt()
        """
        command = machine.command(
            "rehearse", "--gpu", "T4", sys.executable, "-c", textwrap.dedent(source)
        )
        assert call(*command, **machine.options(), pass_fds=[inherited.fileno()]).returncode == 0


def test_shared_memory_works_and_that_of_others_is_kept(machine):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as theirs:
        os.chmod(theirs.name, 0o666)
        machine.shell(
            f"echo 1 > {theirs.name} || true; echo 1 > {theirs.name}.own; cat {theirs.name}.own"
        )
        sizes = machine.python("import shutil; print(shutil.disk_usage('/dev/shm').total)").stdout
        assert int(sizes) == shutil.disk_usage("/dev/shm").total
        assert theirs.read() == b"" and not os.path.exists(f"{theirs.name}.own")


def test_only_harmless_devices_open(machine):
    """A GPU is a device file like any other. This one is the machine's random numbers."""
    if "root" not in machine.traits:
        pytest.skip("making a device needs root")
    gpu = Path(f"/dev/nvidia-test-{os.getpid()}")
    os.mknod(gpu, 0o20666, os.makedev(1, 9))
    try:
        machine.shell(f"exec 3<>/dev/urandom; ! (exec 3<{gpu})")
    finally:
        gpu.unlink()


def test_processes_talk_among_themselves_and_to_nothing_outside(machine):
    name = f"\0whyoom-test-{os.getpid()}"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(name, family=socket.AF_UNIX) as unix,
    ):
        udp.bind(("127.0.0.1", 0))
        source = f"""
            import contextlib, multiprocessing, socket
            own = socket.create_server(("127.0.0.1", 0))
            socket.create_connection(own.getsockname()).sendall(b"hello")
            assert own.accept()[0].recv(9) == b"hello"
            with socket.create_server("\\0own{os.getpid()}", family=socket.AF_UNIX) as named:
                socket.socket(socket.AF_UNIX).connect(named.getsockname())
            assert multiprocessing.Manager().list([1])[0] == 1
            datagrams = socket.socket(type=socket.SOCK_DGRAM)
            for attempt in (
                lambda: datagrams.sendto(b"loss", {udp.getsockname()}),
                lambda: datagrams.sendmsg([b"loss"], [], 0, {udp.getsockname()}),
                lambda: socket.socket(socket.AF_UNIX).bind({name!r}),
                lambda: socket.socket(socket.AF_UNIX).connect({name!r}),
            ):
                with contextlib.suppress(OSError):
                    attempt()
            socket.create_connection({tcp.getsockname()})
        """
        said = machine.python(source, status=1).stderr
        assert select.select([tcp, udp, unix], [], [], 0)[0] == []
        assert f"`127.0.0.1:{tcp.getsockname()[1]}`" in said and "--network" in said
        machine.python(source, "--network")
        assert select.select([tcp, udp, unix], [], [], 0)[0] == [tcp, udp]


class Hub(http.server.BaseHTTPRequestHandler):
    """Like the real one, it redirects to a file's storage on another host."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append((self.command, self.path, self.headers["Authorization"]))
        is_stored = self.path == "/storage"
        self.send_response(200 if is_stored else 302)
        facts = {"X-Repo-Commit": "c" * 40, "X-Linked-Etag": '"abc"', "X-Linked-Size": "7"}
        facts["Location"] = f"http://localhost:{self.server.server_port}/storage"
        for name, value in ({"Content-Length": "7"} if is_stored else facts).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"weights" * (is_stored and self.command == "GET"))

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


def test_the_hub_can_be_read_and_not_changed(machine):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.seen = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        source = """
            import huggingface_hub as hub
            assert open(hub.hf_hub_download("me/net", "model.bin")).read() == "weights"
            for change in (
                lambda: hub.upload_folder(folder_path="data", repo_id="me/net"),
                lambda: hub.delete_repo("me/net"),
                lambda: hub.create_tag("me/net", tag="v1"),
            ):
                try:
                    change()
                except hub.errors.HfHubHTTPError as error:
                    print(error.response.status_code)
        """
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_TOKEN": "hf_x",
            "no_proxy": "*",
        }
        done = machine.python(source, **variables)
        hub.shutdown()
    assert (
        done.stdout.split() == ["403"] * 3
        and "change something on the Hugging Face Hub" in done.stderr
    )
    assert {method for method, _, _ in hub.seen} == {"GET", "HEAD"}
    assert {token for _, path, token in hub.seen if path == "/storage"} == {None}
    assert {token for _, path, token in hub.seen if "resolve" in path} == {"Bearer hf_x"}


def test_a_process_outside_gets_no_signal(machine):
    user = USER if "user" in machine.traits and os.getuid() == 0 else None
    with subprocess.Popen(["sleep", "60"], user=user) as other:
        machine.shell(f"kill {other.pid} || true; sleep 60 & kill $!; trap '' TERM; kill 0")
        assert other.poll() is None
        other.kill()


def wait_until(is_so):
    deadline = time.monotonic() + 30
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_is_left_after_a_kill(machine, send, number):
    shared = f"/dev/shm/whyoom-test-{os.getpid()}"
    script = f"echo 1 > {shared}; mkdir -m 0 closed; setsid sleep 600 & echo $!; exec sleep 600"
    command = machine.command("rehearse", "--gpu", "T4", "bash", "-c", script)
    with subprocess.Popen(
        command, **machine.options(), stdout=subprocess.PIPE, start_new_session=True
    ) as whyoom:
        daemon = int(whyoom.stdout.readline())
        assert list((machine.root / "tmp").iterdir())
        send(whyoom.pid, number)
    assert whyoom.returncode == -number
    wait_until(lambda: not list((machine.root / "tmp").iterdir()))
    assert not os.path.exists(f"/proc/{daemon}") and not os.path.exists(shared)


def test_the_next_run_removes_what_a_killed_keeper_left(machine):
    command = machine.command("rehearse", "--gpu", "T4", "bash", "-c", "echo $PPID; exec sleep 600")
    with subprocess.Popen(command, **machine.options(), stdout=subprocess.PIPE) as whyoom:
        keeper = int(whyoom.stdout.readline())
        os.kill(whyoom.pid, signal.SIGSTOP)
        for process in (keeper, whyoom.pid):
            os.kill(process, signal.SIGKILL)
        whyoom.stdout.read()
    assert list((machine.root / "tmp").iterdir())
    machine.shell("true")


def test_zeros_take_no_room(machine):
    done = machine.python("""
        import os
        with open("weights", "wb") as file:
            for _ in range(32):
                file.write(b"head" + bytes(8 << 20) + b"tail")
        open("next", "w")
        data = open("weights", "rb").read()
        assert data.count(b"tailhead") == 31 and data.count(0) == 256 << 20
        print(os.stat("weights").st_blocks * 512 >> 20)
    """)
    assert int(done.stdout) < 8


def test_the_report_lists_the_writes_and_names_the_real_files(machine):
    script = machine.root / "net/train.py"
    script.write_text(
        textwrap.dedent("""
        import os, pathlib, shutil, torch
        here = pathlib.Path(__file__).resolve().parent
        shutil.rmtree(here / "out")
        kept = [torch.ones(1 << 20, device="cuda") for _ in range(20)]
        torch.save(kept[0], here / "results.json")
    """)
    )
    # Launch scripts set this for tcmalloc. The virtual GPU must still be there.
    done = machine.shell(f"LD_PRELOAD=libm.so.6 {sys.executable} train.py", "-o", "t.whyoom")
    script.unlink()
    assert "wrote `results.json`, and removed `out`, but only in the sandbox" in " ".join(
        done.stderr.split()
    )
    report = ask("report", machine.root / "net/t.whyoom")
    assert report["ending"] == "finished"
    assert report["rehearsal"]["sandbox"]["route"] == (
        "overlay" if machine.has_overlays else "landlock"
    )
    assert [one["file"] for one in report["rehearsal"]["diverted"]] == ["results.json", "out"]
    assert (
        b"whyoom-sandbox"
        not in call(
            *WHYOOM, "report", "t.whyoom", "--format=json", cwd=script.parent, text=False
        ).stdout
    )


def test_with_no_route_nothing_runs_unless_the_user_says_so(bare_machine):
    done = bare_machine.shell("echo ran; rm results.json", status=2)
    assert done.stdout == "" and "--no-sandbox" in done.stderr and "Landlock" in done.stderr
    bare_machine.shell("mkdir made", "--no-sandbox")
    shutil.rmtree(bare_machine.root / "net/made")
