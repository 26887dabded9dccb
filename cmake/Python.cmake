# The Python binding: an extension module on Python's stable ABI, which links to no part of torch.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)
# tvm-ffi is a build requirement only for its copy of DLPack's header.
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --dlpack-includedir
  OUTPUT_VARIABLE dlpack_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB binding_sources CONFIGURE_DEPENDS src/python/*.cpp)
add_library(tilewright_python MODULE ${binding_sources})
target_compile_definitions(tilewright_python PRIVATE Py_LIMITED_API=0x030A0000)
target_include_directories(tilewright_python SYSTEM PRIVATE ${dlpack_folder})
target_link_libraries(tilewright_python PRIVATE tilewright tilewright_settings Python::SABIModule)
set_target_properties(tilewright_python PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS tilewright_python LIBRARY DESTINATION lib)
