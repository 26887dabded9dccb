# Installs the library, its headers and what find_package(tilewright) needs. A wheel holds the same
# tree inside its package, so the folders do not follow the distribution's conventions.
include(CMakePackageConfigHelpers)

install(TARGETS tilewright EXPORT tilewright LIBRARY DESTINATION lib)
install(DIRECTORY include/tilewright DESTINATION include)
install(EXPORT tilewright NAMESPACE tilewright:: FILE tilewright-config.cmake
  DESTINATION lib/cmake/tilewright)
write_basic_package_version_file(tilewright-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilewright-config-version.cmake
  DESTINATION lib/cmake/tilewright)
