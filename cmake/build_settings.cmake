# Compiler settings, and the function that declares one layer of the code.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

# Prebuilt Abseil links only with NDEBUG, in every build type.
add_compile_definitions(NDEBUG)
# Designated initializers leave fields at their defaults on purpose. The warnings that GCC's
# optimizer guesses at fire inside absl::InlinedVector; the sanitizers cover the same faults.
add_compile_options(-Wall -Wextra -Werror -Wno-missing-field-initializers
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-array-bounds;-Wno-stringop-overflow>"
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overread;-Wno-free-nonheap-object>")
# Programs and libraries get the same flag, so that they can share precompiled headers.
add_compile_options(-fPIC -fno-math-errno)

if(ONNXD_SANITIZE)
  include(${CMAKE_CURRENT_LIST_DIR}/sanitizers.cmake)
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # Relative paths let every checkout share one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE} base_dir=${PROJECT_SOURCE_DIR} hash_dir=false
      depend_mode=true sloppiness=pch_defines,time_macros,include_file_mtime,include_file_ctime)
endif()
find_program(MOLD mold)
if(MOLD)
  add_link_options(-fuse-ld=mold)
endif()

# onnxd_header_set(<name> HEADERS <headers>... [LIBRARIES <libraries>...]) precompiles the standard
# and Abseil headers that most files use, and the given ones. Parsing those is over half the cost of
# a typical file. A target takes the set up with target_precompile_headers(... REUSE_FROM <name>).
function(onnxd_header_set name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;LIBRARIES")
  set(headers algorithm array atomic chrono cmath cstring deque filesystem functional map memory
      mutex numeric optional span string variant vector absl/container/flat_hash_map.h
      absl/container/flat_hash_set.h absl/container/inlined_vector.h absl/functional/function_ref.h
      absl/status/statusor.h absl/strings/str_cat.h absl/strings/str_format.h
      absl/strings/str_join.h ${arg_HEADERS})
  list(TRANSFORM headers REPLACE "(.+)" "<\\1>")
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  target_link_libraries(${name} PRIVATE absl::statusor ${arg_LIBRARIES})
  target_precompile_headers(${name} PRIVATE ${headers})
endfunction()

# onnxd_compile_by_folder(<target>) compiles the target's sources in each folder as one unit. They
# then share their template instantiations, which makes a full build about three times as fast.
function(onnxd_compile_by_folder target)
  if(NOT ONNXD_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                        UNITY_BUILD_RELOCATABLE ON)
  # GCC takes an included source file for a header, in which file-local member types are a fault.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# onnxd_layer(<folder> <libraries>...) makes the static library onnxd_<folder> of every source file
# in that folder, linked to the layers below it. It uses the header set named by HEADER_SET.
function(onnxd_layer folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc ${folder}/*.h)
  add_library(onnxd_${folder} STATIC ${sources})
  set_target_properties(onnxd_${folder} PROPERTIES LINKER_LANGUAGE CXX)
  target_include_directories(onnxd_${folder} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(onnxd_${folder} PUBLIC ${ARGN})
  target_precompile_headers(onnxd_${folder} REUSE_FROM ${HEADER_SET})
  onnxd_compile_by_folder(onnxd_${folder})
endfunction()
