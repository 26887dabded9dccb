# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH="$(tilewright info --cmake-prefix)"
# cmake --build build/example && build/example/attention
cmake_minimum_required(VERSION 3.20)
project(tilewright_example LANGUAGES CXX)

find_package(tilewright 0.1 REQUIRED)

foreach(example attention tuning)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE tilewright::tilewright)
endforeach()
