"""tilewright works outside the checkout: from a wheel, from a git URL, and as a CMake package."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import check_kernels

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "release"  # Where ./run builds, so nothing compiles twice.
VARIABLE = "TILEWRIGHT_CUDA_ARCHITECTURES"

pytestmark = pytest.mark.slow
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")

KNOWN_VALUES = """
import torch, tilewright
q = torch.zeros(1, 1, 4, 8)
v = torch.arange(4.0).view(1, 1, 4, 1)
out = tilewright.attention(q, q, v, causal=True)
torch.testing.assert_close(out.flatten(), torch.tensor([0, 0.5, 1, 1.5]))
assert tilewright.gemm(v[0, 0].T, v[0, 0]).item() == 14
print(tilewright.__file__)
"""


def run(*command, cwd=None, succeeds=True, **variables):
    """The command's output and messages together."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


def run_in_build(*command):
    """pytest-xdist's workers take turns in the build folder."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run(*command)


def install(requirement, folder, **variables):
    """Installs into a new environment, which borrows torch and the rest from this one."""
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib")
    own_packages = folder / Path(packages).relative_to(sys.prefix)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin" / "python")
    log = run(*pip, "install", "--verbose", "--no-deps", requirement, **variables)
    (own_packages / "borrowed.pth").write_text(packages)
    return log


def check_readme_example(folder, **variables):
    """The README's example of the plain calls, and then some results that are known."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = re.search(r"^```python\n(import torch.*?)^```", readme, re.DOTALL | re.MULTILINE)[1]
    assert "tilewright" in example
    command = (folder / "bin" / "python", "-c", example + KNOWN_VALUES)
    assert str(folder) in run(*command, cwd=folder, **variables)


def check_cpp_example(prefix, folder):
    run("cmake", "-S", ROOT / "examples" / "cpp", "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder)
    assert run(folder / "attention").split() == ["10", "15", "20", "25"]
    winner, _, used, _, value = run(folder / "tuning").split()
    assert (used, value) == (winner, "512")


def hide_nvcc():
    """A CMake option that makes this machine look like one with no toolkit."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [f"{toolkit}/bin" for toolkit in [*toolkits, "/opt/cuda"] if toolkit]
    folders += [folder for folder in os.get_exec_path() if Path(folder, "nvcc").exists()]
    if "/usr/bin" in folders or "CUDACXX" in os.environ:
        pytest.skip("this machine's nvcc cannot be hidden")
    return "-DCMAKE_IGNORE_PATH=" + ";".join(folders)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = (sys.executable, "-m", "build", ROOT, "--wheel", "--no-isolation")
    run_in_build(*build, "--outdir", folder, f"-Cbuild-dir={BUILD}")
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("from wheel")
    install(wheel, folder)
    return folder


@pytest.fixture(scope="module")
def prefix(installed):
    return Path(run(installed / "bin" / "tilewright", "info", "--cmake-prefix").splitlines()[-1])


def test_the_wheel_is_small_and_serves_every_python(wheel):
    assert wheel.stat().st_size < 40_000_000
    assert "-cp310-abi3-" in wheel.name


def test_the_wheel_runs_the_readmes_example(installed):
    check_readme_example(installed)


@needs_nvcc
@pytest.mark.skipif(os.environ.get("TILEWRIGHT_WITH_CUDA") == "0", reason="CUDA is turned off")
def test_the_wheel_holds_the_code_that_info_lists(installed, prefix):
    """With no card and no variable, as in CI, it is a release wheel."""
    info = run(installed / "bin" / "tilewright", "info")
    listed = re.search(r"for sm ([\w ]+)", info)[1].split()
    if not shutil.which("nvidia-smi") and not os.environ.get(VARIABLE):
        assert listed == ["80", "90", "90a", "100", "100a", "120"]

    def held(kind):
        library = prefix / "lib" / "libtilewright.so"
        listing = check_kernels._output("cuobjdump", f"--list-{kind}", library)
        return set(re.findall(r"\.sm_(\w+)\.(?:cubin|ptx)", listing))

    assert held("elf") == {*listed, "90a", "100a"}  # The self-test always has those two.
    assert held("ptx") == set(re.findall(r"PTX of sm (\d+)", info))


@pytest.mark.parametrize("name", ["libtilewright.so", "libtilewright_python.so"])
def test_libraries_need_no_driver_toolkit_torch_or_python(prefix, name):
    lines = run("readelf", "--dynamic", prefix / "lib" / name).splitlines()
    needed = " ".join(line for line in lines if "(NEEDED)" in line)
    assert "libc.so" in needed
    for library in ("libcuda", "libtorch", "libc10", "libpython"):
        assert library not in needed


def test_the_library_hides_its_cuda_runtime_and_internals(prefix):
    symbols = run(
        "nm", "--dynamic", "--defined-only", "--demangle", prefix / "lib/libtilewright.so"
    )
    assert " T tilewright::attention(" in symbols
    assert " T cuda" not in symbols
    assert " T tilewright::cuda::" not in symbols


def test_cmake_finds_the_installed_wheel(prefix, tmp_path):
    check_cpp_example(prefix, tmp_path)


@pytest.mark.usefixtures("wheel")
def test_cmake_finds_its_own_installation(tmp_path):
    run_in_build("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix")
    check_cpp_example(tmp_path / "prefix", tmp_path / "example")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs_without_nvcc(tmp_path):
    url = f"git+{ROOT.as_uri()}"
    # This is the one build from nothing, and it need not make fast code.
    options = f"{hide_nvcc()} -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG"
    log = install(url, tmp_path, CMAKE_ARGS=options, TILEWRIGHT_WITH_CUDA="")
    assert "building for the CPU only, as there is no nvcc" in log
    check_readme_example(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "CPU only" in run(tmp_path / "bin" / "tilewright", "info")


def refused_configuration(folder, *options, **variables):
    message = run("cmake", "-S", ROOT, "-B", folder, *options, succeeds=False, **variables)
    return " ".join(message.split())


def test_asking_for_cuda_without_nvcc_fails(tmp_path):
    message = refused_configuration(tmp_path, hide_nvcc(), "-DTILEWRIGHT_WITH_CUDA=1")
    assert "asks for CUDA, but there is no nvcc" in message


def test_an_old_nvcc_is_named(tmp_path):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.8, V12.8.93'\n")
    nvcc.chmod(0o755)
    message = refused_configuration(tmp_path / "build", CUDA_HOME=str(tmp_path), CUDACXX="")
    assert f"{nvcc} is from CUDA 12.8, which is too old" in message
    assert "CUDA 12.9 or later" in message


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    """Configures a build on a machine with these cards. Gives the code that each folder gets."""
    folder = tmp_path_factory.mktemp("architectures")
    (folder / "nvidia-smi").write_text('#!/bin/sh\n[ -n "$CARDS" ] && printf "%s\\n" $CARDS\n')
    (folder / "nvidia-smi").chmod(0o755)
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"

    def configure(cards, asked):
        options = ("-S", ROOT, "-B", folder, f"-U{VARIABLE}")
        run("cmake", *options, PATH=path, CARDS=cards, **{VARIABLE: asked})
        code = {"portable": set(), "hopper": set(), "blackwell": set()}
        for entry in json.loads((folder / "compile_commands.json").read_text()):
            if kind := re.search(rf"/src/ops/.*({'|'.join(code)}).*\.cu$", entry["file"]):
                code[kind[1]] |= set(re.findall(r"code=\[?(\w+)", entry["command"])) - {"arch"}
        return code

    return configure


RELEASE = {"sm_80", "sm_90", "sm_100", "sm_120", "compute_90"}


@needs_nvcc
@pytest.mark.parametrize(
    ("cards", "asked", "portable"),
    [
        ("", "", RELEASE),
        ("9.0 7.5 8.9 9.0", "", {"sm_89", "sm_90"}),
        ("10.3", "", {"sm_103"}),
        ("99.0", "", RELEASE),  # A card that is newer than nvcc.
        ("9.0", "all", RELEASE),
        ("9.0", "100a, 80", {"sm_80", "sm_100"}),
    ],
)
def test_a_build_is_for_the_cards_that_it_finds_or_is_told(configure, cards, asked, portable):
    code = configure(cards, asked)
    assert code["portable"] == portable
    assert code["hopper"] == ({"sm_90a"} if "sm_90" in portable else set())
    assert code["blackwell"] <= ({"sm_100a"} if "sm_100" in portable else set())


@needs_nvcc
@pytest.mark.parametrize("asked", ["75", "9.0", "80,hopper", "all,90", "OFF"])
def test_a_bad_architecture_is_named(asked, tmp_path):
    message = refused_configuration(tmp_path, f"-D{VARIABLE}={asked}")
    assert f"{VARIABLE} is '{asked}', but must be 'all', or a list" in message
