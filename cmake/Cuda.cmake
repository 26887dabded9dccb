# The CUDA back ends. Hopper kernels use instructions that only sm_90a has, and Blackwell ones
# those of sm_100a. The others are built for sm_80 and sm_90, with PTX for later cards.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
set(cuda_architectures "80 90 90a")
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
set(hopper_sources ${cuda_sources})
list(FILTER hopper_sources INCLUDE REGEX "/hopper/.*\\.cu$")
set(blackwell_sources ${cuda_sources})
list(FILTER blackwell_sources INCLUDE REGEX "/blackwell/.*\\.cu$")
list(REMOVE_ITEM cuda_sources ${hopper_sources} ${blackwell_sources})

tilewright_add_part(tilewright_cuda ${cuda_sources})
target_link_libraries(tilewright_cuda PUBLIC CUDA::toolkit)

set(CMAKE_CUDA_ARCHITECTURES 90a-real)
tilewright_add_part(tilewright_hopper ${hopper_sources})

set(CMAKE_CUDA_ARCHITECTURES 100a-real)
tilewright_add_part(tilewright_blackwell ${blackwell_sources})
