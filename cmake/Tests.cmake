# A GoogleTest program for each folder of tests/ that has files named *_test.cpp: tests/ops/gemm makes
# tests_ops_gemm. They are built only by name, or by tilewright_tests, so installing does not wait.
enable_testing()
find_package(GTest)
add_custom_target(tilewright_tests)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} tests/*_test.cpp)
list(TRANSFORM test_sources REPLACE "/[^/]+$" "" OUTPUT_VARIABLE test_folders)
list(REMOVE_DUPLICATES test_folders)

# Its vectors are wider than the registers, but are passed to no other file.
set_property(SOURCE tests/ops/weights/sixteen_lanes_test.cpp PROPERTY COMPILE_OPTIONS -Wno-psabi)

foreach(folder IN LISTS test_folders)
  string(REPLACE / _ program ${folder})
  if(GTest_FOUND)
    file(GLOB folder_sources ${folder}/*_test.cpp)
    add_executable(${program} EXCLUDE_FROM_ALL ${folder_sources})
    target_include_directories(${program} PRIVATE tests/support)
    target_link_libraries(${program} PRIVATE ${parts} GTest::gtest_main)
    # Optimising GoogleTest's macros takes longer than running the tests.
    target_compile_options(${program} PRIVATE $<$<CONFIG:Release>:-O1>)
    add_test(NAME ${folder} COMMAND ${program} --gtest_brief=1)
  else()
    add_custom_target(${program})
    add_test(NAME ${folder}/needs_googletest COMMAND sh -c "exit 77")
    set_tests_properties(${folder}/needs_googletest PROPERTIES SKIP_RETURN_CODE 77)
  endif()
  add_dependencies(tilewright_tests ${program})
endforeach()

if(100 IN_LIST architectures)
  include(${CMAKE_CURRENT_LIST_DIR}/Verification.cmake)
endif()
