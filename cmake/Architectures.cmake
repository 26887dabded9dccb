# Decides which GPUs the build is for. Sets architectures, such as "80;90", and ptx_architecture,
# which is 0 unless the build also keeps PTX for other cards.
set(TILEWRIGHT_CUDA_ARCHITECTURES "$ENV{TILEWRIGHT_CUDA_ARCHITECTURES}" CACHE STRING
  "'all', a list such as '80,90', or an empty value for this machine's cards (all if it has none)")

execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE listing)
string(REGEX MATCHALL "[0-9]+" known "${listing}")
list(FILTER known EXCLUDE REGEX "^[0-7][0-9]$")
list(SORT known COMPARE NATURAL)

# The cards of this machine that are new enough for our kernels. One that is too new for nvcc can
# only be served by PTX.
function(find_cards result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listing RESULT_VARIABLE status ERROR_QUIET TIMEOUT 60)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${listing}")
  list(TRANSFORM cards REPLACE "\\." "")
  list(FILTER cards EXCLUDE REGEX "^[0-7][0-9]$")
  set(unknown ${cards})
  list(REMOVE_ITEM unknown ${known})
  if(NOT status EQUAL 0 OR NOT cards OR unknown)
    set(cards all)
  endif()
  set(${result} ${cards} PARENT_SCOPE)
endfunction()

string(REGEX MATCHALL "[^ ,;]+" architectures "${TILEWRIGHT_CUDA_ARCHITECTURES}")
if(architectures STREQUAL "")
  find_cards(architectures)
endif()

set(ptx_architecture 0)
if(architectures STREQUAL "all")
  # Machine code also runs on later cards of its major version: 86 and 89, 103, and 121.
  set(architectures 80 90 100 120)
  # No older: from sm_90 on, kernels are launched with PDL, and sm_80's PTX would not wait.
  set(ptx_architecture 90)
endif()

list(TRANSFORM architectures REPLACE "^(90|100)a$" "\\1")
foreach(architecture IN LISTS architectures)
  if(NOT architecture IN_LIST known)
    list(JOIN known ", " choices)
    message(FATAL_ERROR "TILEWRIGHT_CUDA_ARCHITECTURES is '${TILEWRIGHT_CUDA_ARCHITECTURES}', but "
      "must be 'all', or a list such as '80,90' of what this nvcc can build: ${choices}.")
  endif()
endforeach()
list(REMOVE_DUPLICATES architectures)
list(SORT architectures COMPARE NATURAL)

list(JOIN architectures ", " listed)
message(STATUS "tilewright: building for sm ${listed}")
