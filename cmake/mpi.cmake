# The module through which ranks on several hosts reach each other. It is built if there is an MPI,
# and works with that one alone. The program opens it only under mpirun, and needs no MPI otherwise.
if(NYBBLE_SANITIZE)
    return()
endif()
find_package(MPI QUIET COMPONENTS C)
if(NOT MPI_C_FOUND)
    return()
endif()

add_library(nybble_mpi MODULE src/kernels/group/mpi/module.c)
target_include_directories(nybble_mpi PRIVATE src)
target_link_libraries(nybble_mpi PRIVATE MPI::MPI_C)
# An MPI often lies outside the system's folders.
set_target_properties(nybble_mpi PROPERTIES
    PREFIX "" OUTPUT_NAME nybble-mpi INSTALL_RPATH_USE_LINK_PATH ON)
add_dependencies(product nybble_mpi)
install(TARGETS nybble_mpi DESTINATION lib/nybble)
