# The module onnxd._engine. With build/python on PYTHONPATH, the package imports from the checkout.
#
# One binary (cp310-abi3) serves Python 3.10 and later. nanobind offers that only in its split mode,
# since its linked mode has a stable ABI from 3.12 on. So the package depends on nanobind-backend,
# from PyPI, as well as on NumPy. It uses none of NumPy's C API, and works with NumPy 1 and 2.

# Without nanobind_DIR, nanobind comes from the tests' environment, and the build is configured again
# when it has been installed there.
if(NOT nanobind_DIR)
  set(cache "$ENV{XDG_CACHE_HOME}")
  if(NOT cache)
    set(cache "$ENV{HOME}/.cache")
  endif()
  file(GLOB nanobind_ROOT CONFIGURE_DEPENDS
       "${cache}/onnxd/venv-test/lib/python3.??/site-packages/nanobind/cmake")
  if(NOT nanobind_ROOT)
    return()
  endif()
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module GLOBAL)
find_package(nanobind 3.1 CONFIG REQUIRED)

# onnxd_python_module(<target> <sources>...)
function(onnxd_python_module target)
  nanobind_add_module(${target} BACKEND_MODULE nanobind_backend NB_DOMAIN ${target}
                      NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP PROTECT_STACK ${ARGN})
  set_target_properties(${target} PROPERTIES SUFFIX .abi3.so)
  # Other modules in the process have their own ONNX, which must not be mixed with this one.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

set(package ${PROJECT_BINARY_DIR}/python/onnxd)
file(GLOB sources CONFIGURE_DEPENDS binding/*.cc)
onnxd_python_module(onnxd_python ${sources})
target_link_libraries(onnxd_python PRIVATE onnxd_engine)
target_compile_definitions(onnxd_python PRIVATE ONNXD_VERSION="${PROJECT_VERSION}")
set_target_properties(onnxd_python PROPERTIES OUTPUT_NAME _engine LIBRARY_OUTPUT_DIRECTORY ${package})

file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS onnxd/*.py)
foreach(file ${files})
  get_filename_component(name ${file} NAME)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/_onnxd_command.py ${package}/../_onnxd_command.py SYMBOLIC)
