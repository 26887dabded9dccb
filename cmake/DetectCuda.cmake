# Decides whether the build has CUDA back ends. Sets with_cuda and, if so, cuda_version and
# CMAKE_CUDA_COMPILER.
set(TILEWRIGHT_WITH_CUDA "" CACHE STRING
  "1 requires CUDA, 0 leaves it out, and an empty value uses nvcc if there is one")
set(oldest_cuda 12.9)
set(with_cuda OFF)

if(NOT TILEWRIGHT_WITH_CUDA MATCHES "^(|0|1|ON|OFF)$")
  message(FATAL_ERROR "TILEWRIGHT_WITH_CUDA is '${TILEWRIGHT_WITH_CUDA}', but must be 0 or 1.")
elseif(TILEWRIGHT_WITH_CUDA MATCHES "^(0|OFF)$")
  message(STATUS "tilewright: building for the CPU only, as TILEWRIGHT_WITH_CUDA asks")
  return()
endif()

if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc "$ENV{CUDACXX}")
else()
  find_program(nvcc nvcc NO_CACHE
    HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
endif()

if(NOT nvcc)
  set(finding "there is no nvcc in CUDA_HOME, CUDA_PATH, PATH, /usr/local/cuda or /opt/cuda")
  if(TILEWRIGHT_WITH_CUDA)
    message(FATAL_ERROR "TILEWRIGHT_WITH_CUDA asks for CUDA, but ${finding}.")
  endif()
  message(NOTICE "tilewright: building for the CPU only, as ${finding}")
  return()
endif()

execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
set(remedy "Point CUDA_HOME at CUDA ${oldest_cuda} or later, or set TILEWRIGHT_WITH_CUDA=0.")
if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
  message(FATAL_ERROR "${nvcc} does not report a CUDA version. ${remedy}")
endif()
set(cuda_version ${CMAKE_MATCH_1})
if(cuda_version VERSION_LESS oldest_cuda)
  message(FATAL_ERROR "${nvcc} is from CUDA ${cuda_version}, which is too old. ${remedy}")
endif()

message(STATUS "tilewright: building with CUDA ${cuda_version} (${nvcc})")
set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
set(with_cuda ON)
