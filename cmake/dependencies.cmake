# Third-party libraries. libcurl is opened at run time, so only its header is needed here.
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(CORE REQUIRED
    json-c libevent_extra libevent_pthreads libevent_core libpcre2-8 libutf8proc libcrypto
    sqlite3 libxxhash libpng zlib libjpeg libwebpdemux libwebp)
pkg_check_modules(CLI REQUIRED libedit yaml-0.1)

set(core_libraries ${CORE_LIBRARIES})
set(cli_libraries ${CLI_LIBRARIES})
if(NYBBLE_STATIC)
    # From version 1.3 on, libwebp has a part of itself in another archive.
    pkg_check_modules(SHARPYUV QUIET libsharpyuv)
    list(APPEND core_libraries ${SHARPYUV_LIBRARIES})
    # glibc stays dynamic, for dlopen and name look-up.
    list(APPEND cli_libraries tinfo bsd md)
    # Distributions do not build their archives to go into a shared library.
    set(is_program "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>")
    list(TRANSFORM core_libraries REPLACE "(.+)" "$<IF:${is_program},-l:lib\\1.a,\\1>")
    list(TRANSFORM cli_libraries REPLACE "(.+)" "-l:lib\\1.a")
    add_link_options(-static-libgcc)
endif()

add_library(nybble_dependencies INTERFACE)
target_link_directories(nybble_dependencies INTERFACE ${CORE_LIBRARY_DIRS})
target_link_libraries(nybble_dependencies INTERFACE
    ${core_libraries} Threads::Threads m ${CMAKE_DL_LIBS})

add_library(nybble_cli_dependencies INTERFACE)
target_link_libraries(nybble_cli_dependencies INTERFACE ${cli_libraries})
