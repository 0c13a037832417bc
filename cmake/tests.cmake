# tests/unit/test_NAME.c is one cmocka program. tests/drivers/NAME.c is a program through which
# pytest reaches a module. tests/fuzz/fuzz_NAME.c is a libFuzzer target. All may use tests/support.
if(NOT NYBBLE_TESTS AND NOT NYBBLE_FUZZ)
    return()
endif()

file(GLOB support_sources CONFIGURE_DEPENDS tests/support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC tests)
target_link_libraries(test_support PUBLIC nybble_library)

# Adds a program for each file, and a target `group` that builds them all.
function(add_test_programs group pattern)
    add_custom_target(${group})
    file(GLOB sources CONFIGURE_DEPENDS ${pattern})
    foreach(source ${sources})
        get_filename_component(name ${source} NAME_WE)
        add_executable(${name} ${source})
        set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
        target_link_libraries(${name} PRIVATE test_support ${ARGN})
        add_dependencies(${group} ${name})
        if(group STREQUAL "unit_tests")
            register_unit_test(${name} ${source})
        endif()
    endforeach()
endfunction()

# A test that includes one of these headers starts threads, so it runs under ThreadSanitizer too.
set(threaded_headers "pthread|thread_pool|engine/engine|nybble|workers|kernels/device|disk/disk")

function(register_unit_test name source)
    add_test(NAME ${name} COMMAND ${name})
    file(STRINGS ${source} matches REGEX "^#include .*(${threaded_headers})\\.h")
    if(matches)
        set_tests_properties(${name} PROPERTIES LABELS threaded)
        add_dependencies(threaded_tests ${name})
    endif()
endfunction()

if(NYBBLE_TESTS)
    enable_testing()
    add_custom_target(threaded_tests)
    add_test_programs(unit_tests tests/unit/test_*.c cmocka)
    add_test_programs(drivers tests/drivers/*.c)
    target_link_options(count_gpu_memory PRIVATE
        -Wl,--wrap=cudaMalloc,--wrap=cudaMallocAsync,--wrap=cudaFree)
    # It lies beside nybble-mpi.so, as the real program does.
    set_target_properties(failing_rank PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
    target_link_libraries(failing_rank PRIVATE nybble_cli -Wl,--wrap=cpu_open)
    if(CMAKE_CUDA_COMPILER_LOADED)
        target_compile_definitions(failing_rank PRIVATE NYBBLE_HAS_CUDA)
        target_link_options(failing_rank PRIVATE -Wl,--wrap=cuda_open,--wrap=cudaLaunchKernelExC)
    endif()
endif()
if(NYBBLE_FUZZ)
    add_test_programs(fuzzers tests/fuzz/fuzz_*.c nybble_cli -fsanitize=fuzzer)
endif()
