"""Each kernel check must fail on the fault that it looks for, and pass on its near misses."""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

import check_kernels
import sass

KEEP_LOG = Path(__file__).parents[2] / "cmake" / "keep_log.sh"
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")


def faults(program, name="portable", architecture="sm_90a"):
    """`program` is instructions split by semicolons. The first is at 0x0, the next at 0x10."""
    lines = [
        f"  /*{16 * i:04x}*/  {text} ;  /* 0x0 */" for i, text in enumerate(program.split(";"))
    ]
    (kernel,) = sass.parse(
        "\n".join([f"\tcode for {architecture}", f"\t\tFunction : {name}", *lines])
    )
    return list(check_kernels.kernel_faults(kernel))


@pytest.mark.parametrize("matrix", ["HGMMA.64x128x16.F32", "QGMMA.64x8x32", "HMMA.16816.F32"])
@pytest.mark.parametrize("spill", ["LDL.LU R1, [R1]", "@!P1 STL.64 [R1+0x8], R2"])
def test_a_spill_in_a_main_loop_is_a_fault(matrix, spill):
    found = faults(f"NOP; {matrix} R4; {spill}; @P0 BRA 0x10; EXIT")
    assert found == ["uses local memory in a main loop, at 0x20"]


@pytest.mark.parametrize(
    "program",
    [
        pytest.param("NOP; HMMA; BRA.U UP0, 0x40; LDL; BRA.U UP1, 0x10; EXIT", id="uniform-branch"),
        pytest.param(
            "NOP; HMMA; @P0 BRA 0x50; @P1 BRA 0x10; EXIT; LDL; BRA 0x30", id="out-of-line"
        ),
        pytest.param("NOP; HMMA; NOP; @P0 BRA 0x20; LDL; @P1 BRA 0x10; EXIT", id="after-a-wait"),
        pytest.param("NOP; HMMA; BRX R2 -0x30; LDL; BRA 0x50; @P0 BRA 0x10; EXIT", id="switch"),
    ],
)
def test_a_spill_is_found_on_any_path_of_the_loop(program):
    assert len(faults(program)) == 1


@pytest.mark.parametrize(
    "program",
    [
        pytest.param("STL; HMMA; @P0 BRA 0x10; LDL; EXIT", id="outside"),
        pytest.param("HMMA; LDL; @P0 BRA 0x10; EXIT", id="no-matrix-work"),
        pytest.param("NOP; LDL; HMMA; HMMA; @P0 BRA 0x30; @P1 BRA 0x10; EXIT", id="outer-loop"),
        pytest.param("NOP; @P0 BRA 0x60; HMMA; @P1 BRA 0x10; LDL; EXIT; BRA 0x20", id="retry"),
    ],
)
def test_other_uses_of_local_memory_pass(program):
    assert faults(program) == []


def test_only_hopper_kernels_need_wgmma_and_tma():
    assert faults("UTMALDG.4D; HGMMA.64x8x16; EXIT", "hopper") == []
    assert faults("UTMALDG.4D; HMMA; EXIT", "hopper") == ["has no wgmma (HGMMA)"]
    assert faults("HGMMA.64x8x16; EXIT", "hopper") == ["has no TMA load (UTMALDG)"]
    assert faults("EXIT", "planner<hopper::Plan>") == []


BLACKWELL = [
    "UTCATOMSWS.FIND_AND_SET.ALIGN UP0, UR4, UR4",
    "UTMALDG.4D [UR8], [UR16]",
    "UTCHMMA gdesc[UR12], gdesc[UR16], tmem[UR7]",
    "UTCBAR [UR4], URZ",
    "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR14], R2",
    "LDTM.x32 R4, tmem[UR4]",
    "UTCATOMSWS.AND URZ, UR4",
]


def blackwell_faults(steps, architecture="sm_100a"):
    return faults("; ".join(steps), "blackwell", architecture)


def test_a_blackwell_kernel_is_built_for_sm_100a():
    assert blackwell_faults(BLACKWELL) == []
    assert blackwell_faults(BLACKWELL, "sm_100") == ["is not built for sm_100a"]


@pytest.mark.parametrize("step", BLACKWELL)
def test_a_blackwell_kernel_needs_each_step(step):
    others = [each for each in BLACKWELL if each != step]
    (fault,) = blackwell_faults(others)
    assert step.startswith(fault.partition("(")[2].partition(")")[0])


def build_faults(folder, name, text, *compiler):
    source = folder / name
    source.parent.mkdir(parents=True, exist_ok=True)
    source.write_text(text)
    subprocess.run(["sh", KEEP_LOG, *compiler, "-c", source, "-o", folder / "it.o"], check=True)
    entry = {"file": str(source), "output": "it.o", "command": " ".join(compiler)}
    (folder / "compile_commands.json").write_text(json.dumps([entry]))
    return "\n".join(check_kernels.build_faults(folder))


@needs_nvcc
def test_faults_in_real_compiler_output_are_found(tmp_path):
    source = """
    #include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void spills(const half* in, float* out, int count) {
      fragment<matrix_a, 16, 16, 16, half, row_major> a;
      fragment<matrix_b, 16, 16, 16, half, col_major> b;
      fragment<accumulator, 16, 16, 16, float> sums[64] = {};
      for (int i = 0; i < count; ++i) {
        load_matrix_sync(a, in + 256 * i, 16);
        load_matrix_sync(b, in, 16);
        mma_sync(sums[i % 64], a, b, sums[i % 64]);
      }
      store_matrix_sync(out, sums[count % 64], 16, mem_row_major);
    }
    namespace hopper {
    struct Plan {};
    __global__ void empty() { asm volatile("setmaxnreg.inc.sync.aligned.u32 240;"); }
    }
    __global__ void planner(hopper::Plan) {}
    """
    found = build_faults(
        tmp_path, "bad.cu", source, "nvcc", "-gencode=arch=compute_90a,code=sm_90a"
    )
    assert "spills for sm_90a uses local memory in a main loop" in found
    assert "hopper::empty for sm_90a has no wgmma" in found
    assert "planner" not in found
    assert "(C75" in found
    assert "the build has no Blackwell kernel" in found

    assert "\n".join(check_kernels.build_faults(tmp_path)) == found  # From the kept findings.
    assert any("spills" in fault for fault in check_kernels.build_faults(tmp_path, tmp_path))
    assert not list(check_kernels.build_faults(tmp_path, tmp_path / "another operation"))
    assert "spills" not in build_faults(tmp_path, "bad.cu", "__global__ void mended() {}", "nvcc")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
@pytest.mark.parametrize(
    ("linkage", "flag", "is_fault"),
    [
        ("inline", "-mavx2", True),
        ("inline", "-mavx512f", True),
        ("static", "-mavx2", False),
        ("inline", "-msse2", False),
    ],
)
def test_wide_code_must_not_be_linkable_from_other_files(tmp_path, linkage, flag, is_fault):
    source = f"{linkage} int helper() {{ return 1; }} int entry() {{ return helper(); }}"
    found = build_faults(tmp_path, "simd.cpp", source, "c++", flag)
    assert ("helper()" in found) == is_fault


def test_keeping_a_log_keeps_the_compilers_failure(tmp_path):
    with pytest.raises(subprocess.CalledProcessError):
        build_faults(tmp_path, "broken.cpp", "not C++", "c++")
    assert "error" in (tmp_path / "it.o.log").read_text()
