# `cmake --install` installs the program, and the engine for find_package(onnxd).
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(TARGET onnxd)
  set_target_properties(onnxd PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS onnxd)
endif()

# Programs link onnxd::engine, which brings the layers below it.
foreach(layer base tensor graph codecs weights kernels ops rewrite runtime import engine)
  set_target_properties(onnxd_${layer} PROPERTIES EXPORT_NAME ${layer})
  install(TARGETS onnxd_${layer} EXPORT onnxd INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/onnxd)
endforeach()
install(DIRECTORY engine DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/onnxd FILES_MATCHING PATTERN "*.h")

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/onnxd)
install(EXPORT onnxd NAMESPACE onnxd:: FILE onnxd-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(onnxd-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/onnxd-config.cmake cmake/FindWebPDecoder.cmake
        ${PROJECT_BINARY_DIR}/onnxd-config-version.cmake DESTINATION ${package_folder})
