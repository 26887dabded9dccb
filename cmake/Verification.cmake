# What tests/blackwell gives the verifier: the kernels' PTX, and a program that records how the
# library launches them. They are built only by the target blackwell_verification.
add_library(blackwell_ptx OBJECT EXCLUDE_FROM_ALL ${blackwell_sources}
  tests/blackwell/plain_softmax.cu)
target_link_libraries(blackwell_ptx PRIVATE tilewright_settings)
set_target_properties(blackwell_ptx PROPERTIES CUDA_PTX_COMPILATION ON CUDA_ARCHITECTURES 100a-virtual)

add_executable(record_launch EXCLUDE_FROM_ALL tests/blackwell/record_launch.cpp)
target_link_libraries(record_launch PRIVATE ${parts})
foreach(function __cudaRegisterFunction cudaGetKernel cudaFuncGetAttributes
                 cudaKernelSetAttributeForDevice cudaGetDriverEntryPointByVersion)
  target_link_options(record_launch PRIVATE LINKER:--wrap=${function})
endforeach()

add_custom_target(blackwell_verification DEPENDS blackwell_ptx record_launch)
