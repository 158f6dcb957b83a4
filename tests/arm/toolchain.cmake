# Makes the project's own CMake files build the kernels' tests for aarch64, and run them under
# qemu-user. ONNXD_CACHE is the folder that `scripts/install-deps.sh arm` fills.

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ONNXD_CACHE)

set(arm_tools ${ONNXD_CACHE}/env-arm)
set(CMAKE_C_COMPILER ${arm_tools}/bin/aarch64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${arm_tools}/bin/aarch64-conda-linux-gnu-g++)
set(CMAKE_PREFIX_PATH ${ONNXD_CACHE}/env-arm-libraries)
set(CMAKE_CROSSCOMPILING_EMULATOR
    ${arm_tools}/bin/qemu-execve-aarch64 -L ${arm_tools}/aarch64-conda-linux-gnu/sysroot)
# The cross-compiler does not find the host's mold.
set(MOLD OFF CACHE FILEPATH "")

set(CMAKE_PROJECT_onnxd_INCLUDE ${CMAKE_CURRENT_LIST_DIR}/packages.cmake)
