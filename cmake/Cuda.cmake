# The CUDA back ends, for the architectures that Architectures.cmake has chosen.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_LIST_DIR}/keep_log.sh)

target_compile_options(tilewright_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--compress-mode=size>")

set(cuda_sources ${sources})
list(FILTER cuda_sources INCLUDE REGEX "${needs_cuda}")
set(spare_sources "")

# A generation's kernels use instructions that only its own architecture has, such as sm_90a. A
# build for other cards leaves them out, except for the self-test's, which are small.
macro(tilewright_add_generation name sm)
  set(${name}_sources ${cuda_sources})
  list(FILTER ${name}_sources INCLUDE REGEX "/${name}/.*\\.cu$")
  list(REMOVE_ITEM cuda_sources ${${name}_sources})
  if(NOT ${sm} IN_LIST architectures)
    list(FILTER ${name}_sources INCLUDE REGEX "^src/selftest/")
    set(host_code ${cuda_sources})
    list(FILTER host_code INCLUDE REGEX "^src/ops/.*/${name}/")
    list(REMOVE_ITEM cuda_sources ${host_code})
    list(APPEND spare_sources ${host_code})
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${sm}a-real)
  tilewright_add_part(tilewright_${name} ${${name}_sources})
  set(CMAKE_CUDA_ARCHITECTURES OFF)
endmacro()

tilewright_add_generation(hopper 90)
tilewright_add_generation(blackwell 100)

tilewright_add_part(tilewright_cuda ${cuda_sources})
target_link_libraries(tilewright_cuda PUBLIC CUDA::toolkit)

# The portable kernels use nothing newer than sm_90, so later cards' machine code is assembled from
# its PTX. That is the PTX that has been tested, and it is compiled only once.
set(from_sm_90 "")
foreach(sm IN LISTS architectures)
  if(sm LESS 90)
    target_compile_options(tilewright_cuda PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_${sm},code=sm_${sm}>")
  else()
    list(APPEND from_sm_90 sm_${sm})
  endif()
endforeach()
if(ptx_architecture)
  list(APPEND from_sm_90 compute_${ptx_architecture})
endif()
foreach(code IN LISTS from_sm_90)
  target_compile_options(tilewright_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_90,code=${code}>")
endforeach()

# One generation may borrow another's host code. From an archive, the linker takes only that, and
# not the operators whose kernels are missing.
if(spare_sources)
  add_library(tilewright_spare STATIC ${spare_sources})
  target_link_libraries(tilewright_spare PUBLIC tilewright_settings CUDA::toolkit)
  list(APPEND parts tilewright_spare)
endif()
