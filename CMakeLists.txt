# Builds libtilewright, and on request its Python binding and C++ tests. docs/install.md lists the
# options. Sources are found by folder, so a new file needs no change here.
cmake_minimum_required(VERSION 3.26)

file(STRINGS python/tilewright/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(tilewright VERSION ${version} LANGUAGES CXX)

option(TILEWRIGHT_BUILD_PYTHON "Build the Python binding" OFF)
option(TILEWRIGHT_BUILD_TESTS "Define the target tilewright_tests, which needs GoogleTest" OFF)
option(TILEWRIGHT_SANITIZE "Stop at bad memory accesses and undefined behaviour in host code" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/DetectCuda.cmake)
set(architectures "")
set(ptx_architecture 0)
if(with_cuda)
  include(cmake/Architectures.cmake)
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

# What every source of ours is compiled with.
add_library(tilewright_settings INTERFACE)
target_include_directories(tilewright_settings INTERFACE include src)
target_compile_definitions(tilewright_settings INTERFACE TILEWRIGHT_WITH_CUDA=$<BOOL:${with_cuda}>
  "TILEWRIGHT_WITH_HOPPER=$<IN_LIST:90,${architectures}>"
  "TILEWRIGHT_WITH_BLACKWELL=$<IN_LIST:100,${architectures}>")
# The API is used with designated initialisers, which leave fields out on purpose.
target_compile_options(tilewright_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(TILEWRIGHT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-g1;-D_GLIBCXX_ASSERTIONS>")
  add_link_options(${sanitizers})
endif()

# The library is made of object libraries, so that the tests can link its hidden symbols.
set(parts "")
function(tilewright_add_part name)
  if(ARGN)
    add_library(${name} OBJECT ${ARGN})
    target_link_libraries(${name} PUBLIC tilewright_settings)
    set(parts ${parts} ${name} PARENT_SCOPE)
  endif()
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.cpp src/*.cu)
list(FILTER sources EXCLUDE REGEX "^src/python/")
set(needs_cuda "\\.cu$|/(cuda|portable|hopper|blackwell)/")

include(cmake/Cpu.cmake)
if(with_cuda)
  include(cmake/Cuda.cmake)
endif()

set_property(SOURCE src/api/info.cpp PROPERTY COMPILE_DEFINITIONS
  TILEWRIGHT_VERSION="${PROJECT_VERSION}"
  TILEWRIGHT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  TILEWRIGHT_CUDA_VERSION="${cuda_version}")
list(JOIN architectures , machine_code)
set_property(SOURCE src/core/architectures.cpp PROPERTY COMPILE_DEFINITIONS
  TILEWRIGHT_MACHINE_CODE=${machine_code} TILEWRIGHT_PTX=${ptx_architecture})

add_library(tilewright SHARED)
add_library(tilewright::tilewright ALIAS tilewright)
target_link_libraries(tilewright PRIVATE ${parts})
target_compile_features(tilewright PUBLIC cxx_std_20)
target_include_directories(tilewright PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
# Our copy of the CUDA runtime must not stand in for another in the same process.
target_link_options(tilewright PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

include(cmake/Install.cmake)
if(TILEWRIGHT_BUILD_PYTHON)
  include(cmake/Python.cmake)
endif()
if(TILEWRIGHT_BUILD_TESTS)
  include(cmake/Tests.cmake)
endif()
