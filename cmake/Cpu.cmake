# Everything that needs no CUDA. A file named simd.cpp is built once for each instruction set, and the
# library picks one at run time.
set(host_sources ${sources})
list(FILTER host_sources EXCLUDE REGEX "${needs_cuda}|/simd\\.cpp$")
tilewright_add_part(tilewright_host ${host_sources})
# torch's libgomp has the same soname as the system's, so a process loads one and shares its pool.
target_link_libraries(tilewright_host PUBLIC OpenMP::OpenMP_CXX)

# The self-test's own loops take milliseconds, and are not worth the optimiser's seconds.
file(GLOB selftest_sources src/selftest/*.cpp)
set_property(SOURCE ${selftest_sources} PROPERTY COMPILE_OPTIONS -O1)

set(simd_sources ${sources})
list(FILTER simd_sources INCLUDE REGEX "/simd\\.cpp$")
set(optimisation -O3)
if(TILEWRIGHT_SANITIZE) # Instrumenting every unrolled vector temporary takes minutes.
  set(optimisation -O1 -fexpensive-optimizations -fno-sanitize-address-use-after-scope)
endif()

macro(tilewright_add_instruction_set name isa)
  tilewright_add_part(${name} ${simd_sources})
  target_compile_definitions(${name} PRIVATE TILEWRIGHT_ISA=${isa})
  target_compile_options(${name} PRIVATE ${optimisation} -ffp-contract=fast -fno-lto ${ARGN})
  target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
endmacro()

tilewright_add_instruction_set(tilewright_baseline kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  tilewright_add_instruction_set(tilewright_avx2 kAvx2 ${avx2_flags})
  tilewright_add_instruction_set(tilewright_avx512 kAvx512 ${avx2_flags}
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512
    # GCC 12 warns about the undefined lanes in its own intrinsics.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
endif()
