# The Python binding: a tvm-ffi module, which depends on neither Python's nor torch's ABI.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS src/python/*.cpp)
add_library(tilewright_python MODULE ${binding_sources})
target_link_libraries(tilewright_python PRIVATE
  tilewright tilewright_settings tvm_ffi::header tvm_ffi::shared)
# libtvm_ffi needs no path: importing tvm_ffi has loaded it by the time this module is opened.
set_target_properties(tilewright_python PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS tilewright_python LIBRARY DESTINATION lib)
