# Everything that needs no CUDA. Each file of src/cpu/simd builds the same kernels for one
# instruction set, and the library picks one at run time.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS
  src/core/*.cpp src/api/*.cpp src/reference/*.cpp src/cpu/*.cpp src/selftest/*.cpp src/tune/*.cpp
  src/ops/*/op.cpp)

set(simd src/cpu/simd)
set(avx2_flags -mavx2 -mfma -mf16c)
set(optimisation -O3)
if(TILEWRIGHT_SANITIZE) # Instrumenting every unrolled vector temporary takes minutes.
  set(optimisation -O1 -fexpensive-optimizations -fno-sanitize-address-use-after-scope)
endif()
set_property(SOURCE ${simd}/baseline.cpp ${simd}/avx2.cpp ${simd}/avx512.cpp
  PROPERTY COMPILE_OPTIONS ${optimisation} -ffp-contract=fast -fno-lto)
set_property(SOURCE ${simd}/avx2.cpp APPEND PROPERTY COMPILE_OPTIONS ${avx2_flags})
set_property(SOURCE ${simd}/avx512.cpp APPEND PROPERTY COMPILE_OPTIONS ${avx2_flags}
  -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(FILTER host_sources EXCLUDE REGEX "/${simd}/avx[0-9]+\\.cpp$")
endif()

# The self-test's own loops take milliseconds, and are not worth the optimiser's seconds.
file(GLOB selftest_sources src/selftest/*.cpp)
set_property(SOURCE ${selftest_sources} PROPERTY COMPILE_OPTIONS -O1)

tilewright_add_part(tilewright_host ${host_sources})
# torch's libgomp has the same soname as the system's, so a process loads one and shares its pool.
target_link_libraries(tilewright_host PUBLIC OpenMP::OpenMP_CXX)
