cmake_minimum_required(VERSION 3.22)
project(nybble VERSION 0.1.0 LANGUAGES C)

set(NYBBLE_CUDA "auto" CACHE STRING "Build the CUDA back end: auto, on or off")
set(NYBBLE_CUDA_ARCHS "local" CACHE STRING "local, release, or a list such as 89;120a")
set(NYBBLE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(NYBBLE_STATIC "Link third-party libraries statically" OFF)
option(NYBBLE_TESTS "Build the unit tests" OFF)
option(NYBBLE_FUZZ "Build the libFuzzer targets (needs clang)" OFF)

set(CMAKE_C_STANDARD 17)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Asserts stay on in every build. Contraction is off so that a result never depends on where the
# compiler chose to fuse a multiply with an add; kernels ask for FMA by name.
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-O2;-g;-Wall;-Wextra;-Wshadow;-ffp-contract=off>")
# The code is position-independent for the shared library's sake; this keeps it as fast as if not.
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-fno-semantic-interposition>")
add_compile_definitions(_GNU_SOURCE)
if(NYBBLE_SANITIZE)
    add_compile_options("$<$<COMPILE_LANGUAGE:C>:-O1;-fsanitize=${NYBBLE_SANITIZE};-fno-sanitize-recover=all>")
    add_link_options(-fsanitize=${NYBBLE_SANITIZE})
endif()
if(NYBBLE_FUZZ)
    add_compile_options(-fsanitize=fuzzer-no-link)
endif()

include(cmake/dependencies.cmake)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/cli/(manual/)?[^/]*$")
list(FILTER library_sources EXCLUDE REGEX "/src/kernels/group/mpi/[^/]*$")
add_library(nybble_library STATIC ${library_sources})
target_include_directories(nybble_library PUBLIC include src)
target_link_libraries(nybble_library PUBLIC nybble_dependencies)
set_source_files_properties(src/base/version.c PROPERTIES
    COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")

# Only files named *_avx2.c or *_avx512.c may use those instructions; the CPU back end calls them
# after asking the processor.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    file(GLOB_RECURSE avx2_sources CONFIGURE_DEPENDS src/*_avx2.c)
    set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
    file(GLOB_RECURSE avx512_sources CONFIGURE_DEPENDS src/*_avx512.c)
    set_source_files_properties(${avx512_sources} PROPERTIES
        COMPILE_OPTIONS "-mavx512bw;-mavx512vl;-mavx512vnni")
endif()

include(cmake/cuda.cmake)
include(cmake/embed.cmake)
include(cmake/page.cmake)
embed_file(DEEPSEEK_V4_TEMPLATE text/chat/builtin/builtin.h text/chat/builtin/deepseek_v4.jinja)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
list(FILTER cli_sources EXCLUDE REGEX "/main\\.c$")
add_library(nybble_cli STATIC ${cli_sources})
target_link_libraries(nybble_cli PUBLIC nybble_library nybble_cli_dependencies)
add_executable(nybble src/cli/main.c)
target_link_libraries(nybble PRIVATE nybble_cli)

include(cmake/install.cmake)
include(cmake/mpi.cmake)

file(GLOB examples CONFIGURE_DEPENDS examples/*.c)
foreach(source ${examples})
    get_filename_component(name ${source} NAME_WE)
    add_executable(example_${name} ${source})
    target_link_libraries(example_${name} PRIVATE nybble_shared)
endforeach()

# For bench/compare_pytorch.py. Built when it is named, and with the tests.
add_executable(time_ops bench/time_ops.c)
target_link_libraries(time_ops PRIVATE nybble_library)
if(NOT NYBBLE_TESTS)
    set_target_properties(time_ops PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

include(cmake/tests.cmake)
